"""Recognise the model of an output whose manifest has no `source_sha256`.

Such a manifest knows a folder only by the file that the converter's first version made of it.
"""

import hashlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenmill.core.checkpoint.convert.config import read_conversion
from tokenmill.core.checkpoint.convert.contents import plan_contents
from tokenmill.core.checkpoint.convert.pipeline import Pipeline
from tokenmill.core.checkpoint.convert.tokenizer import FolderTokenizer, read_saved
from tokenmill.core.checkpoint.convert.writer import write_gguf
from tokenmill.core.checkpoint.folder import read_json
from tokenmill.core.checkpoint.source import Source, model_files, stamp
from tokenmill.system import cache

# Keys that the converter has gained since. A test fails for one that is not listed.
_LATER_KEYS = (
    "tokenizer.chat_template.tool_use",
    "tokenmill.pair_favours_first",
    "tokenmill.special_tokens",
    "tokenmill.score_tokens",
    "tokenmill.truncation_side",
    "tokenmill.unimplemented_pairs",
    "tokenmill.unimplemented_tokenizer",
)


def was_converted_from(source: Source, stored: Mapping[str, Any]) -> bool:
    """`stored` is the manifest's record of its model."""
    # That file's name in the cache came from the stamps of the folder's files.
    stamps = [tuple(stamp(path)) for path in model_files(source.path)]
    if Path(stored["paths"][0]).name == cache.entry_name("model", (stamps, 1)):
        return True

    # The files were touched, copied or downloaded again, so their contents must tell.
    def digest() -> bytes:
        return first_sha256(source, stored["label"]).encode()

    found = cache.fetch_bytes("hash", (stamps, stored["label"]), source.label, digest)
    return bool(found.decode() == stored["sha256"])


def first_sha256(source: Source, label: str) -> str:
    """That version ignored the tokenizer's class, and knew a prompted reranker by its name."""
    pipeline = Pipeline(source.path)
    folder = pipeline.transformer_folder
    conversion = read_conversion(folder)
    options = read_json(folder / "special_tokens_map.json", {})
    options |= read_json(folder / "tokenizer_config.json", {})
    tokenizer = FolderTokenizer(options, read_saved(folder, options))
    reranks = conversion.classifies or pipeline.score_tokens or "rerank" in label.lower()
    reranker = conversion.reranker if reranks else None
    contents = plan_contents(pipeline, conversion, tokenizer, reranker, keep_vocabulary=True)
    for key in _LATER_KEYS:
        contents.metadata.pop(key, None)
    with tempfile.TemporaryDirectory(dir=cache.directory()) as scratch:
        path = Path(scratch, "model")
        write_gguf(contents, path, tensor_type=None)
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
