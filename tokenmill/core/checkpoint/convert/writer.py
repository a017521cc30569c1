"""Write a GGUF, one tensor at a time."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType

from tokenmill.core.models.conversion.tensors import PlannedTensor, StoredTensor
from tokenmill.errors import RequestError

# llama.cpp computes with these only as float32.
_ALWAYS_FLOAT32 = re.compile(r"position_embd|token_types|ffn_gate_inp|attn_rel_b|^cls|^dense|bias")
_Q8_BLOCK = 32  # weights


class Contents(NamedTuple):
    architecture: str
    metadata: dict[str, Any]  # None is left out of the file
    tensors: list[PlannedTensor]


def write_gguf(contents: Contents, output: Path, tensor_type: str | None) -> None:
    """Without a `tensor_type`, each matrix keeps the type that it has."""
    writer = gguf.GGUFWriter(output, contents.architecture)
    for key, value in contents.metadata.items():
        if value is not None:
            _add_metadata(writer, key, value)
    for tensor in contents.tensors:
        _add_tensor_info(writer, tensor, _type_for(tensor, tensor_type))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in contents.tensors:
            _write_tensor(writer, tensor, _type_for(tensor, tensor_type))
    finally:
        writer.close()


def _add_metadata(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    if type(value) is int:
        if 0 <= value < 2**32:
            writer.add_uint32(key, value)
    elif isinstance(value, list | bytes):
        writer.add_array(key, value)
    else:
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def _type_for(tensor: PlannedTensor, requested: str | None) -> TensorType:
    if tensor.dtype == "MXFP4":
        return TensorType.MXFP4
    if len(tensor.shape) == 1 or _ALWAYS_FLOAT32.search(tensor.name):
        return TensorType.F32
    if requested == "q8_0" and tensor.shape[-1] % _Q8_BLOCK != 0:
        return TensorType.F16
    if requested:
        return TensorType[requested.upper()]
    if tensor.dtype == "F64":
        return TensorType.F32
    return TensorType[tensor.dtype]


def _add_tensor_info(writer: gguf.GGUFWriter, tensor: PlannedTensor, kind: TensorType) -> None:
    if tensor.dtype == "MXFP4":
        byte_shape = tensor.shape
    else:
        byte_shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
    writer.add_tensor_info(tensor.name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), kind)


def _write_tensor(writer: gguf.GGUFWriter, tensor: PlannedTensor, kind: TensorType) -> None:
    values = tensor.read()
    if kind.name != tensor.dtype:
        values = StoredTensor(values, tensor.dtype).floats()
        if kind == TensorType.F16 and np.abs(values).max() > np.finfo(np.float16).max:
            raise RequestError(f"Tensor {tensor.name} overflows f16; convert to bf16 or f32.")
        values = gguf.quants.quantize(values, kind)
    writer.write_tensor_data(np.ascontiguousarray(values))
