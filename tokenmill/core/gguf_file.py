"""Read a GGUF's header without trusting it, and map its tensors.

`gguf.GGUFReader` builds objects for every token, which takes seconds on a large vocabulary.
"""

import math
import mmap
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from tokenmill.errors import RequestError

MAX_ENTRIES = 1 << 17  # metadata keys, and tensors
MAX_STRINGS = 1 << 23  # in one array
# The types of metadata values, by their numbers in the file. A scalar's is a `struct` code.
_SCALARS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_STRING = 8
_ARRAY = 9
_UINT32 = "I"
_UINT64 = "Q"
_MAX_DIMENSIONS = 4
_SPLIT_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf", re.DOTALL)


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # in NumPy's order: a weight is (outputs, inputs)
    type: GGMLQuantizationType
    data: np.ndarray  # uint8 [rows, bytes in a row], over all but the last dimension

    def part(self, index: int) -> "Tensor":
        """One matrix of a stack, such as one expert's."""
        rows = self.shape[1]
        data = self.data[index * rows : (index + 1) * rows]
        return replace(self, shape=self.shape[1:], data=data)

    def floats(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The chosen rows as float32 [rows, inputs]."""
        from gguf.quants import dequantize

        try:
            return dequantize(self.data[rows], self.type).astype(np.float32, copy=False)
        except NotImplementedError:
            raise RequestError(
                f"Tensor {self.name} has type {self.type.name}, which the gguf package cannot "
                "read; use another quantisation of this model."
            ) from None


class Strings:
    """An array of strings, decoded only when asked for."""

    def __init__(self, cursor: "_Cursor", count: int) -> None:
        self._buffer = cursor.buffer
        self._start = cursor.position
        self._count = count
        cursor.skip_strings(count)

    def __len__(self) -> int:
        return self._count

    def decode(self) -> list[str]:
        cursor = _Cursor(self._buffer, self._start)
        return [cursor.string() for _ in range(self._count)]


class _Cursor:
    """Reads the file's little-endian values in order, and never past its end."""

    def __init__(self, buffer: mmap.mmap, position: int) -> None:
        self.buffer = buffer
        self.position = position

    def take(self, size: int) -> int:
        """Move past that many bytes, and return where they start."""
        start = self.position
        self.position += size
        if self.position > len(self.buffer):
            raise EOFError
        return start

    def scalar(self, code: str) -> Any:
        layout = "<" + code
        start = self.take(struct.calcsize(layout))
        (value,) = struct.unpack_from(layout, self.buffer, start)
        return value

    def count(self, limit: int, code: str = _UINT64) -> int:
        count = int(self.scalar(code))
        if count > limit:
            raise ValueError(f"a count of {count:,} is past the limit of {limit:,}")
        return count

    def string(self) -> str:
        length = self.scalar(_UINT64)
        start = self.take(length)
        return self.buffer[start : self.position].decode(errors="replace")

    def skip_strings(self, count: int) -> None:
        # Every start of a job runs this loop over the vocabulary, so it uses only local names.
        read_length = struct.Struct("<Q").unpack_from
        buffer = self.buffer
        position = self.position
        for _ in range(count):
            position += 8 + read_length(buffer, position)[0]
        self.take(position - self.position)

    def array(self, dtype: np.dtype[Any], count: int) -> np.ndarray:
        start = self.take(count * dtype.itemsize)
        return np.frombuffer(self.buffer, dtype, count, start)

    def value(self) -> Any:
        value_type = self.scalar(_UINT32)
        if value_type == _STRING:
            return self.string()
        if value_type != _ARRAY:
            return self.scalar(_scalar_code(value_type))
        item_type = self.scalar(_UINT32)
        if item_type == _STRING:
            return Strings(self, self.count(MAX_STRINGS))
        dtype = np.dtype("<" + _scalar_code(item_type))
        return self.array(dtype, count=self.scalar(_UINT64))


def _scalar_code(kind: int) -> str:
    if kind not in _SCALARS:
        raise ValueError(f"its metadata has an unsupported value type, {kind}")
    return _SCALARS[kind]


class GGUFFile:
    """One model: a file, or all the parts of a split file."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = list(paths)
        self.metadata, self.tensors = _read(self.paths[0])
        for later in self.paths[1:]:
            _, tensors = _read(later)
            self.tensors |= tensors
        if self.get("split.count", int, 1) > len(self.paths):
            raise RequestError(
                f"{paths[0].name} is one part of a split model; give its parts their original "
                "names, which end like -00001-of-00003.gguf."
            )

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        """The value of `key`, which must be of the given kind."""
        value = self.metadata.get(key)
        if value is None:
            return default
        accepted = (int, float) if kind is float else kind
        is_infinite = isinstance(value, float) and not math.isfinite(value)
        if not isinstance(value, accepted) or is_infinite:
            raise RequestError(f"The model's setting {key} is not a valid {kind.__name__}.")
        return value


def split_paths(path: Path) -> list[Path]:
    """The names of all the parts that `path` belongs with."""
    split = _SPLIT_NAME.fullmatch(path.name)
    if not split or int(split["count"]) == 0:
        return [path]
    stem, count = split.groups()
    numbers = range(1, int(count) + 1)
    return [path.with_name(f"{stem}-{number:05}-of-{count}.gguf") for number in numbers]


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise RequestError(f"{path} is not a GGUF file; check that it downloaded whole.")
            # A private mapping, since numba types read-only arrays apart. It is never written.
            buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return _parse(_Cursor(buffer, 4))
    except RequestError:
        raise
    except OSError as error:
        raise RequestError(f"Cannot read the model file {path}: {error.strerror}.") from None
    except (EOFError, struct.error, OverflowError):
        raise RequestError(f"The model file {path} is truncated; download it again.") from None
    except ValueError as error:
        raise RequestError(f"Cannot load the model file {path}: {error}.") from None


class _TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int  # from the start of the data


def _parse(cursor: _Cursor) -> tuple[dict[str, Any], dict[str, Tensor]]:
    version = cursor.scalar(_UINT32)
    if version not in (2, 3):
        raise ValueError(f"it is GGUF version {version}, not little-endian version 2 or 3")
    tensor_count = cursor.count(MAX_ENTRIES)
    key_count = cursor.count(MAX_ENTRIES)
    metadata = {}
    for _ in range(key_count):
        key = cursor.string()
        metadata[key] = cursor.value()
    infos = [_read_tensor_info(cursor) for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError("general.alignment is not a positive integer")
    padding = -cursor.position % alignment
    data_start = cursor.position + padding
    tensors = {info.name: _map_tensor(info, cursor.buffer, data_start) for info in infos}
    if sum(tensor.data.size for tensor in tensors.values()) > len(cursor.buffer):
        raise ValueError("its tensors overlap")
    return metadata, tensors


def _read_tensor_info(cursor: _Cursor) -> _TensorInfo:
    name = cursor.string()
    dimensions = cursor.count(_MAX_DIMENSIONS, _UINT32)
    sizes = [cursor.scalar(_UINT64) for _ in range(dimensions)]  # the innermost first
    type_id = cursor.scalar(_UINT32)
    offset = cursor.scalar(_UINT64)
    return _TensorInfo(name, tuple(reversed(sizes)), type_id, offset)


def _map_tensor(info: _TensorInfo, buffer: mmap.mmap, data_start: int) -> Tensor:
    name, shape, type_id, offset = info
    if type_id not in GGML_QUANT_SIZES:
        raise ValueError(f"tensor {name} has type {type_id}, which the gguf package lacks")
    tensor_type = GGMLQuantizationType(type_id)
    block_weights, block_bytes = GGML_QUANT_SIZES[tensor_type]
    if not shape or 0 in shape or shape[-1] % block_weights != 0:
        raise ValueError(f"tensor {name} has the impossible shape {shape}")
    rows = math.prod(shape[:-1])
    row_bytes = shape[-1] // block_weights * block_bytes
    data = _Cursor(buffer, data_start + offset).array(np.dtype(np.uint8), rows * row_bytes)
    return Tensor(name, shape, tensor_type, data.reshape(rows, row_bytes))
