"""Read the files of a transformers model folder, without torch."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.core.models.conversion.tensors import StoredTensor
from tokenmill.errors import RequestError

_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "U8": "u1"}
_MAX_HEADER_BYTES = 1 << 27


def read_json(path: Path, default: Any = None) -> Any:
    if default is not None and not path.is_file():
        return default
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise RequestError(
            f"{path.parent} has no {path.name}, so it is not a transformers model."
        ) from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{path} is not valid JSON ({error}).") from None


def inside(folder: Path, name: str) -> Path:
    """A path that a model's own files give, which must not lead out of its folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise RequestError(f"The model refers to {name}, which is outside its folder.")
    return folder / name


def module_folders(folder: Path) -> list[Path]:
    """Where a sentence-transformers model keeps each of its modules."""
    try:
        return [inside(folder, entry["path"]) for entry in read_json(folder / "modules.json", [])]
    except (KeyError, TypeError):
        raise RequestError(f"{folder / 'modules.json'} is not a list of modules.") from None


def read_tensors(folder: Path) -> dict[str, StoredTensor]:
    index = read_json(folder / "model.safetensors.index.json", {})
    if (folder / "model.safetensors").is_file() or not index:
        names = ["model.safetensors"]
    else:
        names = sorted(set(index["weight_map"].values()))
    tensors: dict[str, StoredTensor] = {}
    for name in names:
        path = inside(folder, name)
        if not path.is_file():
            raise RequestError(
                f"{folder} has no {name}; pickled weights are never loaded, so save the model "
                "again with transformers."
            )
        try:
            tensors |= _map_safetensors(path)
        except (ValueError, KeyError, TypeError, IndexError):
            raise RequestError(f"{path} is truncated or damaged; download it again.") from None
    return tensors


def _map_safetensors(path: Path) -> dict[str, StoredTensor]:
    """The safetensors package gives NumPy neither bfloat16 nor a mapping.

    A file holds the size of its header in 8 bytes, that header in JSON, and then the tensors.
    """
    raw = np.memmap(path, np.uint8, "r")
    header_size = int(raw[:8].view("<u8")[0])
    header = json.loads(raw[8 : 8 + min(header_size, _MAX_HEADER_BYTES)].tobytes())
    header.pop("__metadata__", None)
    data = raw[8 + header_size :]
    tensors = {}
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        dtype = _DTYPES.get(entry["dtype"])
        if dtype is None:  # mapped as opaque items, since the tensor may never be needed
            item_size = (stop - start) // max(1, math.prod(entry["shape"]))
            dtype = f"V{item_size}"
        values = data[start:stop].view(dtype).reshape(entry["shape"])
        tensors[name] = StoredTensor(values, entry["dtype"])
    return tensors
