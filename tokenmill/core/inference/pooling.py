"""From token sequences to one vector each, or one for each token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokenmill.core.arithmetic import Bits
from tokenmill.core.backends.base import Backend
from tokenmill.core.inference.routing import compute_routed, route
from tokenmill.core.models.batch import Batch, Sequences
from tokenmill.core.models.ops import Activations, Ops
from tokenmill.core.models.transformer import Dense, Transformer

# Rounding errors average out over a row's tokens. A row with no more than this many has the
# largest errors, and so it does not use narrow codes.
SHORT_ROW = 8
_ROWS_IN_CACHE = 128


def pooled_positions(sequences: Sequences, pooling: str, skipped: int = 0) -> Sequences:
    """With only the positions that are pooled. `skipped` leading tokens, a prompt's, stay out."""
    lengths = sequences.lengths
    first = lengths - 1
    if pooling != "last":
        first = np.minimum(first, skipped)
    last = first + 1 if pooling == "cls" else lengths
    return Sequences(sequences.tokens, first, last, sequences.second_segment)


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

    def run(self, sequences: Sequences, bits: Bits) -> Pooled:
        vectors = np.empty((len(sequences), _width(self.model, self.head)), np.float32)

        def work(ops: Ops[Activations], batch: Batch, part: slice) -> np.ndarray:
            pooled = self._pool(ops, batch)
            vectors[part] = pooled.vectors  # while they are in cache
            return pooled.noise

        noises = self.backend.map(sequences, work, bits)
        return Pooled(vectors, np.concatenate(noises))

    def _pool(self, ops: Ops[Activations], batch: Batch) -> Pooled:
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
    sequences: Sequences,
    pooling: str,
    head: Sequence[Dense],
) -> np.ndarray:
    """[sequence, width] after the layers of `head`; [token, width] if `pooling` is none.

    Each sequence gets the bits that it needs, whatever the others are.
    """
    if not len(sequences):
        return np.zeros((0, _width(model, head)), np.float32)
    if pooling == "none":
        return _unpooled(backend, model, sequences, head)
    arithmetic = backend.arithmetic
    limit = arithmetic.most_cancellation
    pooler = Pooler(backend, model, pooling, head, measures_noise=limit is not None)
    is_short = sequences.lengths <= SHORT_ROW
    routes = route(arithmetic, sequences)
    if arithmetic.narrowed:
        routes[Bits.EIGHT] = routes[Bits.CHOSEN] & is_short
        routes[Bits.CHOSEN] = routes[Bits.CHOSEN] & ~is_short

    def compute(indices: np.ndarray, bits: Bits) -> np.ndarray:
        pooled = pooler.run(sequences.subset(indices), bits)
        if bits is Bits.CHOSEN and limit is not None:
            is_cancelled = pooled.cancellation(arithmetic.dimensions) > limit
            (again,) = (is_cancelled & ~is_short[indices]).nonzero()
            if len(again):
                cancelled = sequences.take(indices[again])
                pooled.vectors[again] = pooler.run(cancelled, Bits.SIXTEEN).vectors
        return pooled.vectors

    return compute_routed(routes, np.ones(len(sequences), np.int64), compute)


def token_vectors(
    backend: Backend,
    model: Transformer,
    sequences: Sequences,
    head: Sequence[Dense],
    bits: Bits,
) -> np.ndarray:
    """[token, width] for all the sequences, end to end, with the weights that `bits` names."""

    def work(ops: Ops[Activations], batch: Batch, _: slice) -> np.ndarray:
        return _apply_head(ops, model.forward(ops, batch), model, head)

    return np.concatenate(backend.map(sequences, work, bits))


def _unpooled(
    backend: Backend, model: Transformer, sequences: Sequences, head: Sequence[Dense]
) -> np.ndarray:
    def compute(indices: np.ndarray, bits: Bits) -> np.ndarray:
        return token_vectors(backend, model, sequences.subset(indices), head, bits)

    routes = route(backend.arithmetic, sequences)
    return compute_routed(routes, sequences.last - sequences.first, compute)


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
