"""The offsets that a linear tile's sums start at.

They take out what the tile adds beyond the true product: the zero point of bytes, and the pair
products of Winograd's identity (see `tile.py`). Each belongs to one row of inputs or of weights.
"""

from tokenmill.core.backends.cpu.kernels.dot import dot_step
from tokenmill.core.backends.cpu.kernels.formats import (
    NARROW_PAIR_UNIT,
    NARROW_PERIOD,
    is_narrow,
    zero_codes,
)
from tokenmill.core.backends.cpu.kernels.memory import Pointer, as_words, load, store
from tokenmill.core.backends.cpu.kernels.target import LANES
from tokenmill.core.backends.cpu.kernels.tile import INT16_GROUP, INT16_PERIOD
from tokenmill.core.backends.cpu.kernels.vector import (
    Ints,
    int_zeros,
    lane_numbers,
    sum_of_lanes,
    swap_neighbours,
    where,
)
from tokenmill.core.machine_code import inline


@inline
def int16_offset(codes: Pointer, depth: int) -> int:
    """Minus the pair products of a row of `depth` words. Reads one word past it."""
    words = as_words(codes)
    sums = int_zeros(LANES)
    for group in range(0, depth - depth % INT16_GROUP, INT16_GROUP):
        for start in range(0, INT16_GROUP, LANES):
            opens_pair = (lane_numbers(LANES) + start) % INT16_PERIOD < 1
            firsts = where(opens_pair, load(words, group + start, LANES), 0)
            seconds = load(words, group + start + 1, LANES)
            sums = dot_step(sums, firsts, seconds, codes)
    return -sum_of_lanes(sums)


@inline
def _opens_narrow_pair() -> Ints:
    return lane_numbers(LANES) % NARROW_PERIOD < 1


@inline
def add_narrow_pairs(sums: Ints, codes: Pointer) -> Ints:
    """Take in a block of narrow codes, for `narrow_offset`."""
    words = load(as_words(codes), 0, LANES)
    return dot_step(sums, words, swap_neighbours(words), codes)


@inline
def narrow_offset(sums: Ints) -> int:
    """Minus the pair products of a row of narrow codes, in NARROW_PAIR_UNITs."""
    return -sum_of_lanes(where(_opens_narrow_pair(), sums, 0))


@inline
def make_weights_signed(codes: Pointer, depth: int) -> int:
    """Remove the zero point from a row of bytes, in place. Returns the row's offset."""
    words = as_words(codes)
    zeros = zero_codes(codes)
    with_zeros = int_zeros(LANES)  # the row's products with inputs that stand for 0
    pair_products = int_zeros(LANES)
    for k in range(0, depth, LANES):
        signed = load(words, k, LANES) ^ zeros
        store(words, k, signed)
        with_zeros = dot_step(with_zeros, zeros, signed, codes)
        if is_narrow(codes):
            pair_products = dot_step(pair_products, swap_neighbours(signed) ^ zeros, signed, codes)
    if is_narrow(codes):
        # A pair's zero point is already in its pair product.
        of_pairs = NARROW_PAIR_UNIT * narrow_offset(pair_products)
        return of_pairs - sum_of_lanes(where(_opens_narrow_pair(), 0, with_zeros))
    return -sum_of_lanes(with_zeros)
