"""Convert a transformers or sentence-transformers folder to a GGUF, one tensor at a time."""

import re
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType

from tokenmill.core.convert.folder import Stored, read_json, read_tensors
from tokenmill.core.convert.pipeline import Pipeline
from tokenmill.core.convert.settings import Settings
from tokenmill.core.convert.tensors import Planned, plan_tensors, planned
from tokenmill.core.convert.vocabulary import vocabulary_metadata
from tokenmill.core.gguf_file import GGUFFile
from tokenmill.core.model_file import find_source
from tokenmill.core.models import read_transformer
from tokenmill.errors import RequestError

# llama.cpp computes with these only as float32.
_ALWAYS_FLOAT32 = re.compile(r"position_embd|token_types|ffn_gate_inp|attn_rel_b|^cls|^dense|bias")
_POOLING_TYPES = {"mean": 1, "cls": 2, "last": 3}
_RANK = 4
# The prompt that Qwen3's rerankers were trained on.
_QWEN3_RERANK = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def convert_to_file(
    name: str, output: Path, tensor_type: str | None, vocabulary: bool, overwrite: bool
) -> Path:
    """Convert a folder or hub model. The file appears only when it is whole."""
    if output.exists() and not (overwrite and output.is_file()):
        raise RequestError(f"{output} exists; choose another name, or pass --overwrite.")
    if not (folder := find_source(name)).is_dir():
        raise RequestError(f"{name} is a file; convert takes a transformers folder or hub id.")
    try:
        with tempfile.TemporaryDirectory(
            prefix=".converting-", dir=output.absolute().parent
        ) as scratch:
            convert_folder(folder, Path(scratch, "model"), name, tensor_type, vocabulary)
            return Path(scratch, "model").replace(output)
    except OSError as error:
        raise RequestError(f"Cannot write {output}: {error.strerror}.") from None


def convert_folder(
    folder: Path, output: Path, label: str, tensor_type: str | None = None, vocabulary: bool = True
) -> None:
    """Without a `tensor_type`, each matrix keeps the type that it has."""
    try:
        architecture, metadata, tensors = _describe(folder, label, vocabulary)
    except RequestError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, ArithmeticError) as error:
        raise RequestError(
            f"The files of {label} are incomplete or inconsistent ({error!r})."
        ) from None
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
    read_transformer(GGUFFile([output]))


def _describe(
    folder: Path, label: str, vocabulary: bool
) -> tuple[str, dict[str, Any], list[Planned]]:
    pipeline = Pipeline(folder)
    folder = pipeline.transformer_folder
    settings = Settings(read_json(folder / "config.json"))
    values, config = settings.values, settings.config
    if not 0 < values["block_count"] <= 1024:
        raise ValueError("the number of layers is outside 1 to 1,024")
    tensors = {
        tensor.name: tensor
        for tensor in [*plan_tensors(settings, read_tensors(folder)), *pipeline.tensors]
    }
    config["vocab_size"] = values["vocab_size"] = tensors["token_embd.weight"].shape[0]
    metadata = vocabulary_metadata(folder, config, pipeline.lowercase, vocabulary)
    values["pooling_type"] = (
        _RANK if settings.classifies else _POOLING_TYPES.get(pipeline.pooling or "")
    )
    for name in ("dense_2", "dense_3"):
        if dense := tensors.get(f"{name}.weight"):
            values[f"{name}_feat_out"], values[f"{name}_feat_in"] = dense.shape

    reranker = settings.classifies or pipeline.scores_yes_or_no or "rerank" in label.lower()
    if settings.architecture == "qwen3" and reranker:
        metadata |= {
            "tokenizer.chat_template.rerank": _QWEN3_RERANK,
            "tokenizer.chat_templates": ["rerank"],
        }
        pipeline.max_tokens = min(pipeline.max_tokens or 8192, 8192)
        if not settings.classifies:
            words = tensors.get("output.weight", tensors["token_embd.weight"])
            ids = read_json(folder / "tokenizer.json")["model"]["vocab"]
            rows = words.read()[[ids["yes"], ids["no"]]]
            tensors["cls.output.weight"] = planned("cls.output.weight", rows, words.dtype)
            values |= {"pooling_type": _RANK, "classifier.output_labels": ["yes", "no"]}

    tied = config.get("tie_word_embeddings", settings.model_type in ("gpt2", "gemma3_text"))
    own = pipeline.metadata | {
        "max_tokens": min(int(pipeline.max_tokens), values["context_length"])
        if pipeline.max_tokens
        else None,
        "headless": not tied and "output.weight" not in tensors,
        "converted": True,
    }
    metadata |= {f"{settings.architecture}.{key}": value for key, value in values.items()}
    metadata |= {f"tokenmill.{key}": value for key, value in own.items()}
    return settings.architecture, metadata, list(tensors.values())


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
