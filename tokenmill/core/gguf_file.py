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
from typing import Any

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from tokenmill.errors import RequestError

MAX_ENTRIES = 1 << 17  # metadata keys, and tensors
MAX_STRINGS = 1 << 23  # in one array
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # in NumPy's order: a weight is (outputs, inputs)
    type: GGMLQuantizationType
    data: np.ndarray  # uint8 [rows, bytes in a row], over all but the last dimension

    def part(self, index: int) -> "Tensor":
        """One matrix of a stack, such as one expert's."""
        rows = self.shape[1]
        return replace(
            self, shape=self.shape[1:], data=self.data[index * rows : (index + 1) * rows]
        )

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
        self._buffer, self._start, self._count = cursor.buffer, cursor.position, count
        unpack, buffer, position = struct.Struct("<Q").unpack_from, cursor.buffer, cursor.position
        for _ in range(count):
            position += 8 + unpack(buffer, position)[0]
        cursor.take(position - self._start)

    def __len__(self) -> int:
        return self._count

    def decode(self) -> list[str]:
        cursor = _Cursor(self._buffer, self._start)
        return [cursor.string() for _ in range(self._count)]


class _Cursor:
    def __init__(self, buffer: mmap.mmap, position: int) -> None:
        self.buffer, self.position = buffer, position

    def take(self, size: int) -> int:
        start, self.position = self.position, self.position + size
        if self.position > len(self.buffer):
            raise EOFError
        return start

    def scalar(self, code: str) -> Any:
        return struct.unpack_from("<" + code, self.buffer, self.take(struct.calcsize("<" + code)))[
            0
        ]

    def count(self, limit: int, code: str = "Q") -> int:
        if (count := int(self.scalar(code))) > limit:
            raise ValueError(f"a count of {count:,} is past the limit of {limit:,}")
        return count

    def string(self) -> str:
        start = self.take(self.scalar("Q"))
        return self.buffer[start : self.position].decode(errors="replace")

    def value(self) -> Any:
        kind = self.scalar("I")
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.scalar(_scalar_code(kind))
        kind = self.scalar("I")
        if kind == _STRING:
            return Strings(self, self.count(MAX_STRINGS))
        dtype, count = np.dtype("<" + _scalar_code(kind)), self.scalar("Q")
        return np.frombuffer(self.buffer, dtype, count, self.take(count * dtype.itemsize))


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
            self.tensors |= _read(later)[1]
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
        infinite = isinstance(value, float) and not math.isfinite(value)
        if not isinstance(value, (int, float) if kind is float else kind) or infinite:
            raise RequestError(f"The model's setting {key} is not a valid {kind.__name__}.")
        return value


def split_paths(path: Path) -> list[Path]:
    """The names of all the parts that `path` belongs with."""
    if not (split := _SPLIT_NAME.fullmatch(path.name)) or not int(split[3]):
        return [path]
    numbers = range(1, int(split[3]) + 1)
    return [path.with_name(f"{split[1]}-{number:05}-of-{split[3]}.gguf") for number in numbers]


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


def _parse(cursor: _Cursor) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if (version := cursor.scalar("I")) not in (2, 3):
        raise ValueError(f"it is GGUF version {version}, not little-endian version 2 or 3")
    tensor_count, key_count = cursor.count(MAX_ENTRIES), cursor.count(MAX_ENTRIES)
    metadata = {cursor.string(): cursor.value() for _ in range(key_count)}
    listed = []
    for _ in range(tensor_count):
        name = cursor.string()
        shape = tuple(reversed([cursor.scalar("Q") for _ in range(cursor.count(4, "I"))]))
        listed.append((name, shape, cursor.scalar("I"), cursor.scalar("Q")))

    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError("general.alignment is not a positive integer")
    data_start, tensors = cursor.position + -cursor.position % alignment, {}
    for name, shape, type_id, offset in listed:
        if type_id not in GGML_QUANT_SIZES:
            raise ValueError(f"tensor {name} has type {type_id}, which the gguf package lacks")
        block, block_bytes = GGML_QUANT_SIZES[type_id]
        if not shape or 0 in shape or shape[-1] % block:
            raise ValueError(f"tensor {name} has the impossible shape {shape}")
        rows, row_bytes = math.prod(shape[:-1]), shape[-1] // block * block_bytes
        start = _Cursor(cursor.buffer, data_start + offset).take(rows * row_bytes)
        data = np.frombuffer(cursor.buffer, np.uint8, rows * row_bytes, start).reshape(rows, -1)
        tensors[name] = Tensor(name, shape, GGMLQuantizationType(type_id), data)
    if sum(tensor.data.size for tensor in tensors.values()) > len(cursor.buffer):
        raise ValueError("its tensors overlap")
    return metadata, tensors
