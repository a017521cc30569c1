"""Convert a folder or hub model to a GGUF, and check the result."""

import tempfile
from pathlib import Path

from tokenmill.core.checkpoint.convert.config import read_conversion
from tokenmill.core.checkpoint.convert.contents import plan_contents
from tokenmill.core.checkpoint.convert.pipeline import Pipeline
from tokenmill.core.checkpoint.convert.tokenizer import read_tokenizer
from tokenmill.core.checkpoint.convert.writer import Contents, write_gguf
from tokenmill.core.checkpoint.damage import refuse_zeroed
from tokenmill.core.checkpoint.source import Source, find_source, sha256_of
from tokenmill.core.gguf_file import GGUFFile
from tokenmill.core.models import read_transformer
from tokenmill.core.models.conversion.base import PromptedReranker
from tokenmill.errors import RequestError

# What a missing key or a value of the wrong kind in a folder's JSON ends in.
_BAD_VALUES = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


def convert_to_file(
    name: str, output: Path, tensor_type: str | None, vocabulary: bool, overwrite: bool
) -> Path:
    """Convert a folder or hub model. The file appears only when it is whole."""
    if output.exists() and not (overwrite and output.is_file()):
        raise RequestError(f"{output} exists; choose another name, or pass --overwrite.")
    source = find_source(name)
    if not source.path.is_dir():
        raise RequestError(f"{name} is a file; convert takes a transformers folder or hub id.")
    source.refuse_unseen()
    parent = output.absolute().parent
    try:
        with tempfile.TemporaryDirectory(prefix=".converting-", dir=parent) as scratch:
            partial = Path(scratch, "model")
            convert_folder(source, partial, tensor_type, vocabulary)
            return partial.replace(output)
    except OSError as error:
        raise RequestError(f"Cannot write {output}: {error.strerror}.") from None


def convert_folder(
    source: Source, output: Path, tensor_type: str | None = None, vocabulary: bool = True
) -> None:
    """Without a `tensor_type`, each matrix keeps the type that it has."""
    try:
        write_gguf(_read_contents(source, vocabulary), output, tensor_type)
    except RequestError:
        raise
    except Exception as error:
        # The tokenizers library raises the bare class.
        if not isinstance(error, _BAD_VALUES) and type(error) is not Exception:
            raise
        raise RequestError(
            f"The files of {source.label} are incomplete or inconsistent ({error!r})."
        ) from None
    written = GGUFFile([output])
    read_transformer(written)
    refuse_zeroed(written, source.label)


def _read_contents(source: Source, keep_vocabulary: bool) -> Contents:
    pipeline = Pipeline(source.path)
    conversion = read_conversion(pipeline.transformer_folder)
    tokenizer = read_tokenizer(pipeline.transformer_folder, conversion)
    reranker = conversion.reranker
    if reranker and not _is_published(reranker, source):
        reranker = None
    return plan_contents(pipeline, conversion, tokenizer, reranker, keep_vocabulary)


def _is_published(reranker: PromptedReranker, source: Source) -> bool:
    """Whether the source is one of that reranker's own models, by its hub id or its weights."""
    if source.repo and source.repo.lower() in reranker.hub_ids:
        return True
    by_size = {path.stat().st_size: path for path in source.path.glob("*.safetensors")}
    for published in reranker.weights:
        if by_size.keys() == published.keys():  # only then are they worth hashing
            hashes = {size: sha256_of([path], source.label) for size, path in by_size.items()}
            return hashes == published
    return False
