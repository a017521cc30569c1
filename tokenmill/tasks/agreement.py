"""How far two computations of one result may differ, as on two kinds of CPU or in two versions."""

import math

import numpy as np

from tokenmill.core.arithmetic import Bits

_LEAST_COSINES = {"exact": 0.99999, "high": 0.9999, "mixed": 0.99, "fast": 0.99}


def allowed_error(precision: str) -> float:
    """The distance between unit vectors at the precision's least cosine: 0.0045, 0.014 or 0.14.

    It bounds a vector's error relative to its length, and also a row's mean NLL in nats, which
    is the relative error of its perplexity.
    """
    return math.sqrt(2 * (1 - _LEAST_COSINES[precision]))


def within(a: np.ndarray, b: np.ndarray, error: float | np.ndarray) -> bool:
    """Whether each pair is that close, or else both are NaN, which stands for null."""
    if a.shape != b.shape:
        return False
    close = np.abs(a - b) <= error
    both_null = np.isnan(a) & np.isnan(b)
    return bool((close | both_null).all())


def rows_with_more_bits(routes: dict[Bits, np.ndarray], rows: np.ndarray) -> list[int]:
    """`rows` holds the row that each routed sequence is of."""
    return np.unique(rows[~routes[Bits.CHOSEN]]).tolist()
