"""Measure on built-in texts which rows `auto` must keep from its 8-bit weights."""

from dataclasses import replace

import numpy as np

from tokenmill.core.arithmetic import Arithmetic, Bits
from tokenmill.core.backends.base import Backend
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.checkpoint.samples import long_sample, sample_tokens
from tokenmill.core.inference.pooling import (
    SHORT_ROW,
    Pooler,
    cosines,
    pooled_positions,
    token_vectors,
)
from tokenmill.core.models.batch import Sequences
from tokenmill.core.precision.checks import EmbeddingCheck

# An error, here, is 1 less the cosine with 16 bits.

# Of a row. Its real error can be three times the expected one, and must stay under 0.003.
_MOST_EXPECTED_ERROR = 0.0009

# In some models a token can tip into or out of being an attention sink, on a difference as small
# as rounding. That changes its whole vector, and nothing in the row foretells it. Such a token
# shows as an error that is large, and far above the median token's.
_JUMP = 0.0015
_JUMP_OVER_MEDIAN = 10
_MOST_ROWS_WITH_JUMPS = 0.03
# One tipped token gives a row of n tokens an error of about 2 / n**2.
_SHORTEST_THAT_HIDES_A_JUMP = 33


def with_row_limits(chosen: Arithmetic, check: EmbeddingCheck) -> Arithmetic:
    backend = check.backend
    backend.use([chosen])
    model = backend.models[0]
    transformer = model.transformer
    pooler = Pooler(backend, transformer, check.pooling, transformer.dense, measures_noise=True)
    limited = replace(
        chosen,
        longest=_longest_accurate(pooler, model, check),
        dimensions=check.dimensions,
        most_cancellation=_most_cancellation(pooler, check),
    )
    if check.pooling in ("mean", "max") and _has_unstable_tokens(backend, model, check.texts):
        return replace(limited, precision="mixed", shortest=_SHORTEST_THAT_HIDES_A_JUMP)
    return limited


def _longest_accurate(pooler: Pooler, model: ModelFile, check: EmbeddingCheck) -> int:
    """The job's token limit, halved until a row of that length passes the check."""
    already_checked = int(check.texts.lengths.max())
    length = check.max_tokens
    while length > already_checked:
        row = pooled_positions(Sequences.of([long_sample(model, length)]), check.pooling)
        found = pooler.run(row, Bits.CHOSEN).vectors
        expected = pooler.run(row, Bits.SIXTEEN).vectors
        if check.accepts_row(found, expected):
            return length
        length //= 2
    return already_checked


def _most_cancellation(pooler: Pooler, check: EmbeddingCheck) -> float | None:
    """A row's error is about proportional to its cancellation, by a factor that is the model's."""
    indices = np.flatnonzero(check.texts.lengths > SHORT_ROW)
    if not len(indices):
        return None
    rows = pooled_positions(check.texts.take(indices), check.pooling)
    pooled = pooler.run(rows, Bits.CHOSEN)
    errors = 1 - cosines(pooled.vectors[:, : check.dimensions], check.expected[indices])
    factor = float(np.median(errors / pooled.cancellation(check.dimensions)))
    return _MOST_EXPECTED_ERROR / factor if factor > 0 else None


def _has_unstable_tokens(backend: Backend, model: ModelFile, held_out: Sequences) -> bool:
    # Jumps are rare, and calibration does not prevent them, so its texts are searched too.
    calibration = sample_tokens(model, held_out=False)
    texts = Sequences.of(held_out.tokens.rows() + calibration.tokens.rows())
    found = token_vectors(backend, model.transformer, texts, [], Bits.CHOSEN)
    expected = token_vectors(backend, model.transformer, texts, [], Bits.SIXTEEN)
    errors = 1 - cosines(found, expected)
    jump = max(_JUMP, _JUMP_OVER_MEDIAN * float(np.median(errors)))
    rows_with_jumps = np.count_nonzero(np.maximum.reduceat(errors, texts.offsets[:-1]) > jump)
    return bool(rows_with_jumps > _MOST_ROWS_WITH_JUMPS * len(texts))
