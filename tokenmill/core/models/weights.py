"""An architecture's checked view of a GGUF. Whatever it leaves unread is refused by name."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenmill.core.gguf_file import GGUFFile, Tensor
from tokenmill.core.models.parts import Matrix, Norm, padded
from tokenmill.core.shapes import BLOCK, MAX_WIDTH
from tokenmill.errors import RequestError

# Settings that repeat a tensor's shape, or apply only with another setting that is checked.
_HARMLESS = re.compile(
    r"vocab_size|(expert_)?feed_forward_length|embedding_length_out|dense_\d_feat_(in|out)"
    r"|attention\.(layer_norm(_rms)?_epsilon|relative_buckets_count|sliding_window_pattern)"
    r"|rope\.(freq_base(_swa)?|dimension_count|scaling\.(finetuned|original_context_length))"
    r"|classifier\..*|pooling_type|decoder_.*"
)


class Weights:
    def __init__(self, file: GGUFFile, architecture: str) -> None:
        self.file = file
        self.architecture = architecture
        self.matrices: list[Matrix] = []
        self._read: set[str] = set()
        self.width = self.count("embedding_length", limit=MAX_WIDTH)

    def setting(self, key: str, kind: type, default: Any = ...) -> Any:
        key = f"{self.architecture}.{key}"
        self._read.add(key)
        value = self.file.get(key, kind, default)
        if value is ...:
            raise RequestError(f"The model lacks the setting {key}; convert it again.")
        return value

    def count(self, key: str, default: Any = ..., limit: int = 1 << 24) -> int:
        value: int = self.setting(key, int, default)
        if not 0 < value <= limit:
            raise RequestError(f"The model's {key} is {value:,}, outside 1 to {limit:,}.")
        return value

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self.file.tensors

    def ignore(self, prefix: str) -> None:
        self._read.update(name for name in self.file.tensors if name.startswith(prefix))

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """The tensor, which must have this shape. None accepts any size."""
        self._read.add(name)
        tensor = self.file.tensors.get(name)
        if tensor is None:
            raise RequestError(f"The model lacks the tensor {name}; convert it again.")
        if len(shape) == 2 and len(tensor.shape) == 1:  # a head with one output
            tensor = Tensor(name, (1, *tensor.shape), tensor.type, tensor.data)
        if len(shape) != len(tensor.shape) or any(
            size not in (None, found) for size, found in zip(shape, tensor.shape, strict=True)
        ):
            raise RequestError(
                f"Tensor {name} has shape {tensor.shape}, but the model's settings need {shape}."
            )
        return tensor

    def floats(self, name: str, *shape: int | None) -> np.ndarray:
        tensor = self.tensor(name, *shape)
        values = tensor.floats().reshape(tensor.shape)
        if not np.isfinite(values).all():
            raise not_finite(name)
        return values

    def bias(self, name: str, *shape: int) -> np.ndarray:
        if f"{name}.bias" in self.file.tensors:
            return self.floats(f"{name}.bias", *shape)
        return np.zeros(shape, np.float32)

    def table(self, name: str, rows: int | None = None) -> Tensor:
        return self.tensor(f"{name}.weight", rows, self.width)

    def layer_norm(self, name: str) -> Norm:
        # llama.cpp's converter files ModernBERT's epsilon under the other kind of norm.
        misfiled = self.setting("attention.layer_norm_rms_epsilon", float, None) or ...
        epsilon = self.setting("attention.layer_norm_epsilon", float, misfiled)
        return self._norm(name, epsilon, centre=True)

    def rms_norm(self, name: str) -> Norm:
        epsilon = self.setting("attention.layer_norm_rms_epsilon", float)
        return self._norm(name, epsilon, centre=False)

    def _norm(self, name: str, epsilon: float, centre: bool) -> Norm:
        affine = np.zeros((2, padded(self.width)), np.float32)
        affine[0, : self.width] = self.floats(f"{name}.weight", self.width)
        affine[1, : self.width] = self.bias(name, self.width)
        return Norm(affine, self.width, float(epsilon), centre)

    def linear(
        self,
        names: str | Sequence[str],
        inputs: int,
        outputs: int | None = None,
        *,
        rows: np.ndarray | None = None,
        columns: np.ndarray | None = None,
        expert: tuple[int, int] | None = None,
        gated: bool = False,
        logits: bool = False,
        exact: bool = False,
    ) -> Matrix:
        """The named layers, stacked. `expert` is an index, and the count of experts.

        A gated stack holds all of its gates, then all of its values.
        """
        names = [names] if isinstance(names, str) else names
        tensors = []
        biases = []
        for name in names:
            tensor, bias = self._layer(name, inputs, expert)
            tensors.append(tensor)
            biases.append(bias)
        bias = np.concatenate(biases)
        uneven = gated and (len(bias) % 2 or tensors[0].shape != tensors[-1].shape)
        if outputs not in (None, len(bias)) or inputs > MAX_WIDTH or uneven:
            raise RequestError(f"The shape of {tensors[0].name} does not fit the model's settings.")

        width = len(bias) // 2 if gated else len(bias)
        if gated:
            rows = _gates_beside_values(width)
        rows = pad_indices(np.arange(width) if rows is None else rows)
        if columns is not None:
            columns = pad_indices(columns)
        bias = np.append(bias, np.float32(0))[rows]
        label = "output" if logits else names[0]
        if expert:
            label += f".{expert[0]}"
        matrix = Matrix(label, tuple(tensors), rows, columns, bias, width, gated, logits, exact)
        self.matrices.append(matrix)
        return matrix

    def _layer(
        self, name: str, inputs: int, expert: tuple[int, int] | None
    ) -> tuple[Tensor, np.ndarray]:
        """Its weights and its bias."""
        if expert is None:
            tensor = self.tensor(f"{name}.weight", None, inputs)
            return tensor, self.bias(name, tensor.shape[0])
        index, count = expert
        tensor = self.tensor(f"{name}.weight", count, None, inputs)
        return tensor.part(index), self.bias(name, count, tensor.shape[1])[index]

    def refuse_unread(self) -> None:
        unread = [f"the tensor {name}" for name in self.file.tensors if name not in self._read]
        unread += [f"the setting {key}" for key in self.file.metadata if self._is_neglected(key)]
        if unread:
            raise RequestError(
                f"The model has {unread[0]}, which would change its results and is not "
                f"implemented for {self.architecture}."
            )

    def _is_neglected(self, key: str) -> bool:
        prefix = f"{self.architecture}."
        if key in self._read or not key.startswith(prefix):
            return False
        value = self.file.metadata[key]
        is_switched_off = isinstance(value, int | float | str) and value in (0, "none")
        return not is_switched_off and not _HARMLESS.fullmatch(key.removeprefix(prefix))


def _gates_beside_values(width: int) -> np.ndarray:
    """The rows of a gated stack, so that each block holds 32 gates and then their 32 values."""
    gates = pad_indices(np.arange(width)).reshape(-1, BLOCK // 2)
    values = pad_indices(np.arange(width, 2 * width)).reshape(-1, BLOCK // 2)
    return np.hstack([gates, values]).ravel()


def pad_indices(indices: np.ndarray) -> np.ndarray:
    return np.concatenate([indices, np.full(-len(indices) % BLOCK, -1)])


def not_finite(name: str) -> RequestError:
    return RequestError(
        f"Tensor {name} holds NaN or infinity; convert or download the model again."
    )
