"""Built-in texts, which calibrate `fast` and check its accuracy whatever the user's corpus."""

from importlib import resources

import numpy as np

from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.models.batch import Sequences
from tokenmill.core.text.special import special_from_gguf
from tokenmill.errors import RequestError

_LONGEST = 512


def sample_texts(name: str = "sample") -> list[str]:
    path = resources.files("tokenmill").joinpath(f"data/{name}.txt")
    return path.read_text("utf-8").splitlines()


def sample_tokens(model: ModelFile, held_out: bool, max_tokens: int = _LONGEST) -> Sequences:
    """Accuracy is never checked on the texts that calibrated. One long text joins the others."""
    texts = sample_texts("sample" if held_out else "calibration")
    texts.insert(0, " ".join(texts[::-3]))
    limit = min(max_tokens, _LONGEST, model.transformer.context_length)
    rows = [_framed(model, body, limit) for body in _bodies(model, texts) if len(body)]
    return Sequences.of(rows)


def long_sample(model: ModelFile, length: int) -> np.ndarray:
    """The ids of a row of that many tokens: the held-out texts, over and over."""
    (body,) = _bodies(model, [" ".join(sample_texts())])
    return _framed(model, np.resize(body, length), length)


def _bodies(model: ModelFile, texts: list[str]) -> list[np.ndarray]:
    size = model.vocabulary_size
    try:
        return [ids % size for ids in model.splitter.split(texts).rows()]
    except RequestError:  # no usable vocabulary
        return [_made_up_ids(text, size) for text in texts]


def _made_up_ids(text: str, vocabulary_size: int) -> np.ndarray:
    """An id for every four bytes. The prime scatters them over the vocabulary."""
    sums = np.cumsum(list(text.encode()[::4]), dtype=np.int32)
    return sums * 7919 % vocabulary_size


def _framed(model: ModelFile, body: np.ndarray, limit: int) -> np.ndarray:
    framed = special_from_gguf(model.file).frame(body)
    return framed.ids(limit) % model.vocabulary_size
