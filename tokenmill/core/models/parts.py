"""What a model is made of, and the operations that a back end offers on those parts.

Every width is padded with zeros to a multiple of 64, and every head to a multiple of 32, by
the layout of the weights. Kernels therefore have no remainders to handle.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from tokenmill.core.gguf_file import Tensor
from tokenmill.core.models.batch import Batch
from tokenmill.core.shapes import BLOCK, HEAD_UNIT

UNLIMITED = 1 << 29  # a window that hides no key


def padded(size: int, unit: int = BLOCK) -> int:
    return size + -size % unit


@dataclass(frozen=True, eq=False)
class Matrix:
    """A linear layer, as a recipe over the file's tensors. An index of -1 stands for zeros."""

    name: str
    tensors: tuple[Tensor, ...]
    rows: np.ndarray  # for each output, its row in the stacked tensors
    columns: np.ndarray | None  # for each input, its column; None if in order
    bias: np.ndarray  # [outputs]
    width: int  # of the result, before padding
    gated: bool = False  # outputs alternate: 32 gates, 32 values
    logits: bool = False  # feeds a softmax, so a constant can be taken from all outputs
    exact: bool = False  # small and sensitive: float32 at every precision

    @property
    def inputs(self) -> int:
        return padded(self.tensors[0].shape[-1]) if self.columns is None else len(self.columns)

    @property
    def size(self) -> int:
        return len(self.rows) * self.inputs


@dataclass(frozen=True, eq=False)
class Norm:
    affine: np.ndarray  # [(weight, bias), padded width]
    width: int
    epsilon: float
    centre: bool  # LayerNorm, not RMSNorm


@dataclass(frozen=True, eq=False)
class Entrance:
    """How a model starts, if it adds up a row of each table, norms that, and applies a matrix."""

    tables: tuple[Tensor, ...]
    norm: Norm
    matrix: Matrix


@dataclass(frozen=True, eq=False)
class Heads:
    """The shape of one layer's attention. A query sees `behind` keys back and `ahead` on."""

    count: int
    kv_count: int
    size: int
    scale: float
    behind: int
    ahead: int
    # [head, 2 * reach + 1], by reach + query - key. Greater distances take the edge's value.
    bias: np.ndarray | None = None
    sinks: np.ndarray | None = None  # [head]
    width: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "width", padded(self.size, HEAD_UNIT))


class Ops(Protocol):
    """Whole operations on activations [tokens, padded width].

    A result lasts until the same operation next runs, and may be that run's input.
    """

    def lookup(
        self, table: Tensor, rows: np.ndarray, scale: float = 1.0, add_to: np.ndarray | None = None
    ) -> np.ndarray: ...

    def enter(
        self, entrance: Entrance, rows: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """For those rows of each table: the normed sum, and its product."""

    def linear(
        self,
        x: np.ndarray,
        matrix: Matrix,
        activation: str = "identity",
        add_to: np.ndarray | None = None,
    ) -> np.ndarray: ...

    def norm(self, x: np.ndarray, norm: Norm) -> np.ndarray: ...

    def rotate(
        self, qkv: np.ndarray, heads: Heads, turns: np.ndarray, rows: np.ndarray, norm: Norm | None
    ) -> None: ...

    def attend(
        self, qkv: np.ndarray, source: Matrix, heads: Heads, batch: Batch, last: bool
    ) -> np.ndarray:
        """`source` is the matrix that made `qkv`."""

    def take(self, x: np.ndarray, rows: np.ndarray, role: str) -> np.ndarray: ...

    def add(
        self,
        out: np.ndarray,
        x: np.ndarray,
        rows: np.ndarray | None = None,
        factors: np.ndarray | None = None,
    ) -> np.ndarray: ...
