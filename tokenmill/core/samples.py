"""Built-in texts, which calibrate `fast` and check its accuracy whatever the user's corpus."""

from importlib import resources

import numpy as np

from tokenmill.core.batch import Tokens
from tokenmill.core.model_file import ModelFile
from tokenmill.core.text.special import special_from_gguf
from tokenmill.errors import RequestError

_LONGEST = 512


def sample_texts(name: str = "sample") -> list[str]:
    return resources.files("tokenmill").joinpath(f"data/{name}.txt").read_text("utf-8").splitlines()


def sample_tokens(model: ModelFile, held_out: bool) -> list[Tokens]:
    """Accuracy is never checked on the texts that calibrated. One long text joins the others."""
    texts, size = sample_texts("sample" if held_out else "calibration"), model.vocabulary_size
    texts.insert(0, " ".join(texts[::-3]))
    try:
        bodies = [ids % size for ids in model.splitter.split(texts)]
    except RequestError:  # no usable vocabulary
        bodies = [
            np.cumsum(list(text.encode()[::4]), dtype=np.int32) * 7919 % size for text in texts
        ]
    special, limit = special_from_gguf(model.file), min(_LONGEST, model.transformer.context_length)
    rows = [special.frame(body).ids(limit) % size for body in bodies if len(body)]
    return [Tokens(ids, 0, len(ids)) for ids in rows]
