"""Convert a transformers or sentence-transformers folder to a GGUF, one tensor at a time."""

import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType

from tokenmill.core.checkpoint.convert.config import read_config
from tokenmill.core.checkpoint.convert.pipeline import Pipeline
from tokenmill.core.checkpoint.convert.settings import Settings
from tokenmill.core.checkpoint.convert.tensors import Planned, plan_tensors, planned
from tokenmill.core.checkpoint.convert.tokenizer import (
    FolderTokenizer,
    read_chat_templates,
    read_tokenizer,
)
from tokenmill.core.checkpoint.convert.vocabulary import vocabulary_metadata
from tokenmill.core.checkpoint.damage import refuse_zeroed
from tokenmill.core.checkpoint.folder import Stored, read_tensors
from tokenmill.core.checkpoint.source import Source, find_source, sha256_of
from tokenmill.core.gguf_file import GGUFFile
from tokenmill.core.models import qwen3_reranker, read_transformer
from tokenmill.errors import RequestError

# llama.cpp computes with these only as float32.
_ALWAYS_FLOAT32 = re.compile(r"position_embd|token_types|ffn_gate_inp|attn_rel_b|^cls|^dense|bias")
_POOLING_TYPES = {"mean": 1, "cls": 2, "last": 3}
_RANK = 4
_BAD_VALUES = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)
_NO_LIMIT = 10**6  # tokens; a tokenizer without a limit records a huge one


class Converted(NamedTuple):
    architecture: str
    metadata: dict[str, Any]  # None is left out of the file
    tensors: list[Planned]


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
    try:
        with tempfile.TemporaryDirectory(
            prefix=".converting-", dir=output.absolute().parent
        ) as scratch:
            convert_folder(source, Path(scratch, "model"), tensor_type, vocabulary)
            return Path(scratch, "model").replace(output)
    except OSError as error:
        raise RequestError(f"Cannot write {output}: {error.strerror}.") from None


def convert_folder(
    source: Source, output: Path, tensor_type: str | None = None, vocabulary: bool = True
) -> None:
    """Without a `tensor_type`, each matrix keeps the type that it has."""
    try:
        pipeline = Pipeline(source.path)
        settings = Settings(read_config(pipeline.transformer_folder))
        tokenizer = read_tokenizer(pipeline.transformer_folder, settings.config)
        is_qwen3_reranker = settings.architecture == "qwen3" and _is_published_reranker(source)
        model = describe(pipeline, settings, tokenizer, is_qwen3_reranker, vocabulary)
        write_gguf(model, output, tensor_type)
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


def _is_published_reranker(source: Source) -> bool:
    if source.repo and source.repo.lower() in qwen3_reranker.HUB_IDS:
        return True
    by_size = {path.stat().st_size: path for path in source.path.glob("*.safetensors")}
    for published in qwen3_reranker.WEIGHTS:
        if by_size.keys() == published.keys():  # only then are they worth hashing
            hashes = {size: sha256_of([path], source.label) for size, path in by_size.items()}
            return hashes == published
    return False


def write_gguf(model: Converted, output: Path, tensor_type: str | None) -> None:
    architecture, metadata, tensors = model
    writer = gguf.GGUFWriter(output, architecture)
    for key, value in metadata.items():
        if value is not None:
            _add_metadata(writer, key, value)
    types = [_type_for(tensor, tensor_type) for tensor in tensors]
    for tensor, kind in zip(tensors, types, strict=True):
        shape = (
            tensor.shape
            if tensor.dtype == "MXFP4"
            else gguf.quant_shape_to_byte_shape(tensor.shape, kind)
        )
        writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor, kind in zip(tensors, types, strict=True):
            writer.write_tensor_data(np.ascontiguousarray(_encoded(tensor, kind)))
    finally:
        writer.close()


def describe(
    pipeline: Pipeline,
    settings: Settings,
    tokenizer: FolderTokenizer,
    is_qwen3_reranker: bool,
    vocabulary: bool,
) -> Converted:
    folder = pipeline.transformer_folder
    values, config = settings.values, settings.config
    if not 0 < values["block_count"] <= 1024:
        raise ValueError("the number of layers is outside 1 to 1,024")
    tensors = {
        tensor.name: tensor
        for tensor in [*plan_tensors(settings, read_tensors(folder)), *pipeline.tensors]
    }
    config["vocab_size"] = values["vocab_size"] = tensors["token_embd.weight"].shape[0]
    templates = read_chat_templates(folder, tokenizer.options)
    metadata = vocabulary_metadata(tokenizer, templates, config, pipeline.lowercase, vocabulary)
    if pipeline.uses_messages or (pipeline.uses_messages is None and templates):
        metadata["tokenmill.unimplemented_pairs"] = "by its chat template"
    values["pooling_type"] = (
        _RANK if settings.classifies else _POOLING_TYPES.get(pipeline.pooling or "")
    )
    for name in ("dense_2", "dense_3"):
        if dense := tensors.get(f"{name}.weight"):
            values[f"{name}_feat_out"], values[f"{name}_feat_in"] = dense.shape

    max_tokens = _max_tokens(pipeline, tokenizer)
    if settings.architecture == "t5encoder" and max_tokens and max_tokens < _NO_LIMIT:
        values["context_length"] = max(values["context_length"], max_tokens)
    if is_qwen3_reranker:  # as llama.cpp stores one
        metadata["tokenizer.chat_template.rerank"] = qwen3_reranker.TEMPLATE
        metadata["tokenizer.chat_templates"] = ["rerank"]
        max_tokens = min(max_tokens or _NO_LIMIT, qwen3_reranker.MAX_TOKENS)
        if not settings.classifies:
            tensors["cls.output.weight"] = _answer_rows(tensors, tokenizer)
            values["pooling_type"] = _RANK
            values["classifier.output_labels"] = list(qwen3_reranker.ANSWERS)

    own = pipeline.metadata | {
        "max_tokens": max_tokens and min(max_tokens, values["context_length"]),
        "headless": not config.get("tie_word_embeddings") and "output.weight" not in tensors,
        "converted": True,
        "score_tokens": pipeline.score_tokens,
    }
    metadata |= {f"{settings.architecture}.{key}": value for key, value in values.items()}
    metadata |= {f"tokenmill.{key}": value for key, value in own.items()}
    return Converted(settings.architecture, metadata, list(tensors.values()))


def _max_tokens(pipeline: Pipeline, tokenizer: FolderTokenizer) -> int | None:
    options = tokenizer.options
    limit = pipeline.max_tokens or options.get("model_max_length", options.get("max_len"))
    return int(limit) if limit else None


def _answer_rows(tensors: dict[str, Planned], tokenizer: FolderTokenizer) -> Planned:
    """The rows of the output matrix for yes and no, as a classifier head."""
    words = tensors.get("output.weight", tensors["token_embd.weight"])
    ids = [tokenizer.pipeline.token_to_id(answer) for answer in qwen3_reranker.ANSWERS]
    return planned("cls.output.weight", words.read()[ids], words.dtype)


def _add_metadata(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    if type(value) is int:
        if 0 <= value < 2**32:
            writer.add_uint32(key, value)
    elif isinstance(value, list | bytes):
        writer.add_array(key, value)
    else:
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def _type_for(tensor: Planned, requested: str | None) -> TensorType:
    if tensor.dtype == "MXFP4":
        return TensorType.MXFP4
    if len(tensor.shape) == 1 or _ALWAYS_FLOAT32.search(tensor.name):
        return TensorType.F32
    if requested == "q8_0" and tensor.shape[-1] % 32:
        return TensorType.F16
    return TensorType[requested.upper() if requested else tensor.dtype.replace("F64", "F32")]


def _encoded(tensor: Planned, kind: TensorType) -> np.ndarray:
    if kind.name == tensor.dtype:
        return tensor.read()
    floats = Stored(tensor.read(), tensor.dtype).floats()
    if kind == TensorType.F16 and np.abs(floats).max() > np.finfo(np.float16).max:
        raise RequestError(f"Tensor {tensor.name} overflows f16; convert to bf16 or f32.")
    return gguf.quants.quantize(floats, kind)
