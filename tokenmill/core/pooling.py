"""From token sequences to one vector each, or one for each token."""

from collections.abc import Sequence

import numpy as np

from tokenmill.core.batch import Batch, Tokens
from tokenmill.core.cpu import CpuOps
from tokenmill.core.engine import Engine
from tokenmill.core.models.transformer import Dense, Transformer

# Rounding errors average out over a row's tokens. A row with no more than this many has the
# largest errors, and so it does not use narrow codes.
_SHORT_ROW = 8
_ROWS_IN_CACHE = 64


def pooled_positions(ids: np.ndarray, pooling: str, skipped: int = 0) -> Tokens:
    """`skipped` leading tokens, a prompt's, stay out of the pool."""
    first = len(ids) - 1 if pooling == "last" else min(skipped, len(ids) - 1)
    return Tokens(ids, first, first + 1 if pooling in ("cls", "last") else len(ids))


def pool(
    engine: Engine,
    model: Transformer,
    sequences: Sequence[Tokens],
    pooling: str,
    head: Sequence[Dense],
) -> np.ndarray:
    """[sequence, width] after the layers of `head`; [token, width] if `pooling` is none."""
    width = head[-1].matrix.width if head else model.width

    def work(ops: CpuOps, batch: Batch, _: slice) -> np.ndarray:
        x = model.forward(ops, batch)
        if pooling in ("mean", "max"):
            x = ops.pool(x, batch, largest=pooling == "max")
        for layer in head:
            x = layer(ops, x)
        return x[:, :width].copy()

    if pooling == "none":
        return np.concatenate(engine.map(sequences, work) or [np.zeros((0, width), np.float32)])
    vectors = np.empty((len(sequences), width), np.float32)
    for short in (False, True):
        if rows := [i for i, s in enumerate(sequences) if (len(s.ids) <= _SHORT_ROW) == short]:
            vectors[rows] = np.concatenate(engine.map([sequences[i] for i in rows], work, short))
    return vectors


def unit_length(vectors: np.ndarray) -> np.ndarray:
    result = np.empty_like(vectors)
    for start in range(0, len(vectors), _ROWS_IN_CACHE):
        some = vectors[start : start + _ROWS_IN_CACHE]
        lengths = np.sqrt(np.square(some, dtype=np.float64).sum(axis=1, keepdims=True))
        lengths = np.maximum(lengths, 1e-12).astype(vectors.dtype)
        np.divide(some, lengths, out=result[start : start + _ROWS_IN_CACHE])
    return result


def cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(
        (unit_length(a.astype(np.float64)) * unit_length(b.astype(np.float64))).sum(axis=1)
    )
