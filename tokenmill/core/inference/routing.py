"""Find the rows that need more bits from their own tokens, before they are computed."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tokenmill.core.arithmetic import Arithmetic, Bits
from tokenmill.core.backends.cpu.kernels.repetition import measure_repetition
from tokenmill.core.models.batch import Sequences
from tokenmill.core.ragged import offsets_of, ranges

# A row's repetition is the chance that two of its tokens are equal. Prose has about 0.01 at any
# length. Equal tokens have equal rounding errors, which add up instead of averaging out.
_MOST_REPETITION = 0.05
# A decoder parks its attention on the first token. Copies of it that follow compete for that
# role, and rounding can pick the winner, however ordinary the rest of the row is.
_OPENING_TOKENS = 12
_MOST_OPENING_REPETITION = 0.15
# One token's NLL can be off by 0.3 at 8 bits. A shorter window has too few to average that out.
_SHORTEST_WINDOW = 5

Routes = dict[Bits, np.ndarray]  # for each kind of weights, whether each sequence gets it


def route(arithmetic: Arithmetic, sequences: Sequences) -> Routes:
    """Each sequence keeps the chosen formats, or gets 16 bits."""
    is_fragile = np.zeros(len(sequences), bool)
    if arithmetic.uses_bytes and len(sequences):
        is_fragile = _is_repetitive(sequences)
        if arithmetic.shortest:
            is_fragile |= sequences.lengths < arithmetic.shortest
        if arithmetic.longest is not None:
            is_fragile |= sequences.lengths > arithmetic.longest
    return {Bits.CHOSEN: ~is_fragile, Bits.SIXTEEN: is_fragile}


def route_windows(arithmetic: Arithmetic, windows: Sequences) -> Routes:
    """As `route`, for windows whose tokens are scored."""
    routes = route(replace(arithmetic, shortest=_SHORTEST_WINDOW), windows)
    if arithmetic.precision == "exact":
        return routes
    has_run = _opens_with_a_run(windows)
    others = {bits: is_routed & ~has_run for bits, is_routed in routes.items()}
    return others | {Bits.FLOAT: has_run}


def _is_repetitive(sequences: Sequences) -> np.ndarray:
    ids = sequences.ids
    counts = np.zeros(int(ids.max()) + 1, np.int32)
    repetitions = np.empty((len(sequences), 2))  # of the whole, and of the opening
    measure_repetition(ids, sequences.lengths, _OPENING_TOKENS, counts, repetitions)
    return (repetitions[:, 0] > _MOST_REPETITION) | (repetitions[:, 1] > _MOST_OPENING_REPETITION)


def _opens_with_a_run(windows: Sequences) -> np.ndarray:
    """Such as "very very very", whose perplexity even 16 bits can move by a tenth.

    The first token is left out: without a space before it, the same word has another id.
    """
    starts = windows.offsets[:-1]
    second = windows.ids.take(starts + 1, mode="clip")
    third = windows.ids.take(starts + 2, mode="clip")
    return (windows.lengths > 2) & (second == third)


def compute_routed(
    routes: Routes,
    counts: np.ndarray,
    compute: Callable[[np.ndarray, Bits], np.ndarray],
) -> np.ndarray:
    """Call `compute` with the indices on each route, and put its results back in order.

    Each sequence has that count of results, along the first axis. There is at least one sequence.
    """
    results = []
    routed = []
    for bits, is_routed in routes.items():
        (indices,) = is_routed.nonzero()
        if len(indices) == len(counts):
            return compute(indices, bits)
        if len(indices):
            results.append(compute(indices, bits))
            routed.append(indices)
    offsets = offsets_of(counts)
    merged = np.empty((offsets[-1], *results[0].shape[1:]), results[0].dtype)
    for indices, result in zip(routed, results, strict=True):
        merged[ranges(offsets[indices], counts[indices])] = result
    return merged
