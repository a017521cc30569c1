"""Read the files of a transformers model folder, without torch."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tokenmill.errors import RequestError

_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "U8": "u1"}


@dataclass(frozen=True)
class Stored:
    """A mapped tensor. NumPy lacks bfloat16, so that type is held as its bits."""

    values: np.ndarray
    dtype: str

    def floats(self) -> np.ndarray:
        if self.dtype == "BF16":
            return (self.values.astype(np.uint32) << 16).view(np.float32)
        return self.values.astype(np.float32)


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


def refuse_setting(file: str, key: str, value: Any) -> NoReturn:
    shown = json.dumps(value, ensure_ascii=False)[:80]
    raise RequestError(
        f"The model's {file} sets {key} to {shown}, which would change its results and is not "
        "implemented."
    )


def read_tensors(folder: Path) -> dict[str, Stored]:
    index = read_json(folder / "model.safetensors.index.json", {})
    single = (folder / "model.safetensors").is_file() or not index
    tensors: dict[str, Stored] = {}
    for name in ["model.safetensors"] if single else sorted(set(index["weight_map"].values())):
        if not (path := inside(folder, name)).is_file():
            raise RequestError(
                f"{folder} has no {name}; pickled weights are never loaded, so save the model "
                "again with transformers."
            )
        tensors |= _map_safetensors(path)
    return tensors


def _map_safetensors(path: Path) -> dict[str, Stored]:
    # The safetensors package gives NumPy neither bfloat16 nor a mapping.
    try:
        raw = np.memmap(path, np.uint8, "r")
        size = int(raw[:8].view("<u8")[0])
        header, data = json.loads(raw[8 : 8 + min(size, 1 << 27)].tobytes()), raw[8 + size :]
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            start, stop = entry["data_offsets"]
            dtype = _DTYPES.get(
                entry["dtype"], f"V{(stop - start) // max(1, math.prod(entry['shape']))}"
            )
            tensors[name] = Stored(
                data[start:stop].view(dtype).reshape(entry["shape"]), entry["dtype"]
            )
    except (ValueError, KeyError, TypeError, IndexError):
        raise RequestError(f"{path} is truncated or damaged; download it again.") from None
    return tensors
