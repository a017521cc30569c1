"""From the model's pooled outputs to the vectors that are stored."""

from dataclasses import dataclass

import numpy as np

from tokenmill.errors import NOT_FINITE
from tokenmill.tasks.embed.pieces import Pieces
from tokenmill.tasks.embed.settings import EmbedSettings


@dataclass
class Embedded:
    """One entry for each result; rows in `errors` have none."""

    pieces: np.ndarray  # [result]: its piece, or the first of those that it averages
    rows: np.ndarray  # [result]
    n_tokens: np.ndarray  # [result]
    dropped: np.ndarray  # [result]
    vectors: np.ndarray  # float32 [result, width], or [token, width] without pooling
    errors: dict[int, str]

    def selected(self, kept: np.ndarray, vectors: np.ndarray) -> "Embedded":
        return Embedded(
            self.pieces[kept],
            self.rows[kept],
            self.n_tokens[kept],
            self.dropped[kept],
            vectors,
            self.errors,
        )


def finish_vectors(settings: EmbedSettings, pieces: Pieces, pooled: np.ndarray) -> Embedded:
    """Cut, check, normalise and average, as the settings ask."""
    if settings.cut_from_unit:
        pooled = _unit_length(pooled)
    embedded = Embedded(
        pieces=np.arange(len(pieces.rows)),
        rows=pieces.rows,
        n_tokens=pieces.tokens.lengths,
        dropped=pieces.dropped,
        vectors=pooled[:, : settings.dimensions],
        errors=dict(pieces.errors),
    )
    embedded = _without_overflows(settings, embedded)
    if settings.normalize:
        embedded.vectors = _unit_length(embedded.vectors)
    if settings.long == "average" and len(embedded.rows):
        return _averaged(settings, embedded)
    return embedded


def _unit_length(vectors: np.ndarray) -> np.ndarray:
    from tokenmill.core.inference.pooling import unit_length  # which loads the kernels

    return unit_length(vectors)


def _without_overflows(settings: EmbedSettings, embedded: Embedded) -> Embedded:
    """A row fails if any of its vectors has a value that cannot be stored."""
    may_overflow_half = settings.dtype == "float16" and not settings.normalize
    largest = np.finfo(np.float16 if may_overflow_half else np.float32).max
    vectors = embedded.vectors
    if -largest <= vectors.min(initial=0) and vectors.max(initial=0) <= largest:  # NaN is neither
        return embedded
    is_finite = (np.abs(vectors) <= largest).all(axis=1)
    vector_rows = embedded.rows
    if settings.pooling == "none":
        vector_rows = embedded.rows.repeat(embedded.n_tokens)
    failed = np.unique(vector_rows[~is_finite])
    embedded.errors |= dict.fromkeys(failed.tolist(), NOT_FINITE)
    kept = np.flatnonzero(~np.isin(embedded.rows, failed))
    return embedded.selected(kept, embedded.vectors[~np.isin(vector_rows, failed)])


def _averaged(settings: EmbedSettings, chunks: Embedded) -> Embedded:
    """One vector for each row: the mean of its chunks', weighted by their tokens."""
    _, firsts, counts = np.unique(chunks.rows, return_index=True, return_counts=True)
    averaged = chunks.selected(firsts, chunks.vectors[firsts])
    averaged.n_tokens = np.add.reduceat(chunks.n_tokens, firsts)
    for index in np.flatnonzero(counts > 1):
        own = slice(firsts[index], firsts[index] + counts[index])
        mean = np.average(chunks.vectors[own], axis=0, weights=chunks.n_tokens[own])[None]
        averaged.vectors[index] = _unit_length(mean) if settings.normalize else mean
    return averaged


def encode_vectors(vectors: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Vectors as they are stored, and for int8 the scale that restores each one."""
    if dtype == "binary":
        return np.packbits(vectors > 0, axis=1), None
    if dtype == "int8":
        scales = np.abs(vectors).max(axis=1, initial=0) / np.float32(127)
        divisors = np.where(scales > 0, scales, 1)
        return np.rint(vectors / divisors[:, None]).astype(np.int8), scales
    return np.ascontiguousarray(vectors, dtype), None
