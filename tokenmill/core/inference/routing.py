"""Find the rows that need more bits from their own tokens, before they are computed."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tokenmill.core.arithmetic import Arithmetic, Bits
from tokenmill.core.backends.cpu.kernels.repetition import measure_repetition
from tokenmill.core.models.batch import Tokens

# A row's repetition is the chance that two of its tokens are equal. Prose has about 0.01 at any
# length. Equal tokens have equal rounding errors, which add up instead of averaging out.
_MOST_REPETITION = 0.05
# A decoder parks its attention on the first token. Copies of it that follow compete for that
# role, and rounding can pick the winner, however ordinary the rest of the row is.
_OPENING_TOKENS = 12
_MOST_OPENING_REPETITION = 0.15
# One token's NLL can be off by 0.3 at 8 bits. A shorter window has too few to average that out.
_SHORTEST_WINDOW = 5

Routes = dict[Bits, list[int]]  # the indices of the sequences that get each kind of weights


def route(arithmetic: Arithmetic, sequences: Sequence[Tokens]) -> Routes:
    """Each sequence keeps the chosen formats, or gets 16 bits."""
    if not arithmetic.uses_bytes or not sequences:
        return {Bits.CHOSEN: list(range(len(sequences))), Bits.SIXTEEN: []}
    lengths = [len(sequence.ids) for sequence in sequences]
    repetitions = _repetitions(sequences, lengths)
    routes: Routes = {Bits.CHOSEN: [], Bits.SIXTEEN: []}
    for index, (whole, opening) in enumerate(repetitions):
        repetitive = whole > _MOST_REPETITION or opening > _MOST_OPENING_REPETITION
        fragile = repetitive or not arithmetic.allows_length(lengths[index])
        routes[Bits.SIXTEEN if fragile else Bits.CHOSEN].append(index)
    return routes


def route_windows(arithmetic: Arithmetic, windows: Sequence[Tokens]) -> Routes:
    """As `route`, for windows whose tokens are scored."""
    routes = route(replace(arithmetic, shortest=_SHORTEST_WINDOW), windows)
    if arithmetic.precision == "exact":
        return routes
    runs = {index for index, window in enumerate(windows) if _opens_with_a_run(window.ids)}
    for bits, indices in routes.items():
        routes[bits] = [index for index in indices if index not in runs]
    routes[Bits.FLOAT] = sorted(runs)
    return routes


def _opens_with_a_run(ids: np.ndarray) -> bool:
    """Such as "very very very", whose perplexity even 16 bits can move by a tenth.

    The first token is left out: without a space before it, the same word has another id.
    """
    return len(ids) > 2 and bool(ids[1] == ids[2])


def compute_routed(
    routes: Routes, compute: Callable[[list[int], Bits], list[np.ndarray]]
) -> list[np.ndarray]:
    """Call `compute` with the indices on each route, and put its results back in order."""
    results: dict[int, np.ndarray] = {}
    for bits, indices in routes.items():
        results.update(zip(indices, compute(indices, bits), strict=True))
    return [results[index] for index in range(len(results))]


def _repetitions(sequences: Sequence[Tokens], lengths: list[int]) -> list[list[float]]:
    """For each sequence, the repetition of the whole and of its opening."""
    ids = np.concatenate([sequence.ids for sequence in sequences], dtype=np.int64)
    counts = np.zeros(ids.max() + 1, np.int32)
    repetitions = np.empty((len(sequences), 2))
    measure_repetition(ids, np.array(lengths), _OPENING_TOKENS, counts, repetitions)
    return list(repetitions.tolist())
