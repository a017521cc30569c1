"""From token sequences to one vector each, or one for each token."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np

from tokenmill.core.arithmetic import Bits
from tokenmill.core.backends.base import Backend
from tokenmill.core.inference.routing import compute_routed, route
from tokenmill.core.models.batch import Batch, Tokens
from tokenmill.core.models.ops import Activations, Ops
from tokenmill.core.models.transformer import Dense, Transformer

# Rounding errors average out over a row's tokens. A row with no more than this many has the
# largest errors, and so it does not use narrow codes.
SHORT_ROW = 8
_ROWS_IN_CACHE = 64


def pooled_positions(ids: np.ndarray, pooling: str, skipped: int = 0) -> Tokens:
    """`skipped` leading tokens, a prompt's, stay out of the pool."""
    if pooling == "last":
        return Tokens(ids, len(ids) - 1, len(ids))
    first = min(skipped, len(ids) - 1)
    return Tokens(ids, first, first + 1 if pooling == "cls" else len(ids))


class Pooled(NamedTuple):
    vectors: np.ndarray  # [sequence, width]
    # [sequence]: proportional to the expected square of a vector's error. Empty if not measured.
    noise: np.ndarray

    def cancellation(self, dimensions: int | None) -> np.ndarray:
        """Large where long token vectors pool to a short one, which their errors then turn far."""
        squares = np.square(self.vectors[:, :dimensions], dtype=np.float64).sum(axis=1)
        with np.errstate(all="ignore"):  # a row that overflows is reported by its caller
            return np.asarray(self.noise / squares)


@dataclass(frozen=True)
class Pooler:
    """Makes one vector of each sequence, with the weights that it is told to use."""

    backend: Backend
    model: Transformer
    pooling: str
    head: Sequence[Dense]
    measures_noise: bool  # which takes another pass over the tokens' vectors

    def run(self, sequences: Sequence[Tokens], bits: Bits) -> Pooled:
        vectors, noises = zip(*self.backend.map(sequences, self._work, bits), strict=True)
        return Pooled(np.concatenate(vectors), np.concatenate(noises))

    def _work(self, ops: Ops[Activations], batch: Batch, _: slice) -> Pooled:
        x = self.model.forward(ops, batch)
        noise = np.zeros(0)
        if self.measures_noise:
            # Tokens' errors are partly shared, so their mean's square falls as the root of this.
            tokens = batch.bounds[:, 1] - batch.bounds[:, 0]
            noise = ops.mean_squares(x, batch) / np.sqrt(tokens)
        if self.pooling in ("mean", "max"):
            x = ops.pool(x, batch, largest=self.pooling == "max")
        return Pooled(_apply_head(ops, x, self.model, self.head), noise)


def pool(
    backend: Backend,
    model: Transformer,
    sequences: Sequence[Tokens],
    pooling: str,
    head: Sequence[Dense],
) -> np.ndarray:
    """[sequence, width] after the layers of `head`; [token, width] if `pooling` is none.

    Each sequence gets the bits that it needs, whatever the others are.
    """
    if pooling == "none":
        return _unpooled(backend, model, sequences, head)
    arithmetic = backend.arithmetic
    has_limit = arithmetic.most_cancellation is not None
    pooler = Pooler(backend, model, pooling, head, measures_noise=has_limit)
    vectors = np.empty((len(sequences), _width(model, head)), np.float32)

    def compute(rows: list[int], bits: Bits) -> Pooled:
        pooled = pooler.run([sequences[row] for row in rows], bits)
        vectors[rows] = pooled.vectors
        return pooled

    routes = route(arithmetic, sequences)
    fragile = routes[Bits.SIXTEEN]
    ordinary = routes[Bits.CHOSEN]
    is_short = [len(sequence.ids) <= SHORT_ROW for sequence in sequences]
    if arithmetic.narrowed:
        short = [row for row in ordinary if is_short[row]]
        ordinary = [row for row in ordinary if not is_short[row]]
        if short:
            compute(short, Bits.EIGHT)
    if ordinary:
        pooled = compute(ordinary, Bits.CHOSEN)
        if arithmetic.most_cancellation is not None:
            cancelled = pooled.cancellation(arithmetic.dimensions) > arithmetic.most_cancellation
            fragile += [row for row in compress(ordinary, cancelled.tolist()) if not is_short[row]]
    if fragile:
        compute(fragile, Bits.SIXTEEN)
    return vectors


def token_vectors(
    backend: Backend,
    model: Transformer,
    sequences: Sequence[Tokens],
    head: Sequence[Dense],
    bits: Bits,
) -> list[np.ndarray]:
    """[token, width] for each sequence, with the weights that `bits` names."""

    def work(ops: Ops[Activations], batch: Batch, _: slice) -> list[np.ndarray]:
        vectors = _apply_head(ops, model.forward(ops, batch), model, head)
        return np.split(vectors, batch.bounds[1:, 0])

    return [vectors for batch in backend.map(sequences, work, bits) for vectors in batch]


def _unpooled(
    backend: Backend, model: Transformer, sequences: Sequence[Tokens], head: Sequence[Dense]
) -> np.ndarray:
    def compute(rows: list[int], bits: Bits) -> list[np.ndarray]:
        return token_vectors(backend, model, [sequences[row] for row in rows], head, bits)

    nothing = np.zeros((0, _width(model, head)), np.float32)
    routes = route(backend.arithmetic, sequences)
    return np.concatenate([nothing, *compute_routed(routes, compute)])


def _apply_head(
    ops: Ops[Activations], x: Activations, model: Transformer, head: Sequence[Dense]
) -> np.ndarray:
    for layer in head:
        x = layer(ops, x)
    return ops.to_host(x, _width(model, head))


def _width(model: Transformer, head: Sequence[Dense]) -> int:
    return head[-1].matrix.width if head else model.width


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
