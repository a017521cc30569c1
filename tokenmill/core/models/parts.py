"""What a model is made of. A back end's operations act on these parts.

Every width is padded with zeros to a multiple of 64, and every head to a multiple of 32, by
the layout of the weights. Kernels therefore have no remainders to handle.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tokenmill.core.gguf_file import Tensor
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

    def rows_by_tensor(self, rows: np.ndarray) -> list[np.ndarray]:
        """For each tensor, where it has those entries of `rows`, or -1 if it does not."""
        by_tensor = []
        start = 0
        for tensor in self.tensors:
            stop = start + len(tensor.data)
            by_tensor.append(np.where((rows >= start) & (rows < stop), rows - start, -1))
            start = stop
        return by_tensor


@dataclass(frozen=True, eq=False)
class Norm:
    affine: np.ndarray  # [(weight, bias), padded width]
    width: int
    epsilon: float
    centre: bool  # LayerNorm, not RMSNorm


@dataclass(frozen=True, eq=False)
class InputEmbedding:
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


class Expert(NamedTuple):
    up: Matrix
    activation: str
    down: Matrix


@dataclass(frozen=True, eq=False)
class Mixture:
    """A router picks `used` experts for each token, and weighs them by its softmax."""

    router: Matrix
    experts: tuple[Expert, ...]
    used: int
    renormalize: bool  # whether the picked experts' weights add up to 1
    bias: Tensor | None  # [1, width], added once


class LanguageHead(NamedTuple):
    matrix: Matrix  # from a hidden state to the vocabulary's logits
    softcap: float  # a bound on the logits, or 0 for none
