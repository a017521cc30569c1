"""Cut UTF-8 into words, and find words in a hash table. Word w is data[starts[w]:starts[w + 1]].

Inner loops index with unsigned numbers, which numba need not check for being negative.
"""

from collections.abc import Callable

import numpy as np

from tokenmill.core.machine_code import P, R, cached_kernel, inline
from tokenmill.system.code_hash import WORD_KERNEL_SOURCES, source_hash

TEXT_START = 0xFF  # a byte that UTF-8 never has
# A character's flags. Those past the first plane of Unicode have none.
ENDS_WORD = 1  # a word may end with it, if a space follows
FOLLOWS_SPACE = 2  # a word may start with a space and then it
LETTER = 4  # a word may end with it, if punctuation follows
PUNCTUATION = 8  # a word may start with it
_SPACE = 0x20
_MOST_PROBES = 32  # so that words chosen to collide cannot slow the table down


def _kernel(function: Callable[P, R]) -> Callable[P, R]:
    return cached_kernel(function, lambda: source_hash(WORD_KERNEL_SOURCES))


@inline
def _character_at(data: np.ndarray, i: int) -> int:
    """The code point that starts at byte i, or 0 if there is none in the first plane."""
    lead = np.int64(data[i])
    if lead < 0x80:
        return int(lead)
    if 0xC0 <= lead < 0xE0 and i + 1 < len(data):
        return int((lead & 0x1F) << 6 | data[i + 1] & 0x3F)
    if 0xE0 <= lead < 0xF0 and i + 2 < len(data):
        return int((lead & 0x0F) << 12 | (data[i + 1] & 0x3F) << 6 | data[i + 2] & 0x3F)
    return 0


@inline
def _character_before(data: np.ndarray, i: int) -> int:
    i -= 1
    while i > 0 and data[i] & 0xC0 == 0x80:
        i -= 1
    return _character_at(data, i)


@_kernel
def find_words(data: np.ndarray, flags: np.ndarray, starts: np.ndarray) -> int:
    """Fill `starts`, and return the count of words. Each text in `data` opens with TEXT_START."""
    count = 0
    for i in range(len(data)):
        byte = data[i]
        if byte == _SPACE and i + 1 < len(data):
            ends_word = flags[_character_before(data, i)] & ENDS_WORD != 0
            is_cut = ends_word and flags[_character_at(data, i + 1)] & FOLLOWS_SPACE != 0
        elif flags[byte] & PUNCTUATION:
            is_cut = data[i - 1] < 0x80 and flags[data[i - 1]] & LETTER != 0
        else:
            is_cut = byte == TEXT_START
        if is_cut:
            starts[count] = i
            count += 1
    starts[count] = len(data)
    return count


@inline
def _hash(data: np.ndarray, start: int, end: int) -> int:
    """FNV-1a, with its high bits folded into the low ones."""
    state = np.uint64(0xCBF29CE484222325)
    for i in range(start, end):
        state = (state ^ np.uint64(data[np.uint64(i)])) * np.uint64(0x100000001B3)
    return int(np.int64(state ^ state >> np.uint64(32)))


@inline
def _are_equal(a: np.ndarray, a_start: int, b: np.ndarray, b_start: int, length: int) -> bool:
    i = 0
    while i < length and a[np.uint64(a_start + i)] == b[np.uint64(b_start + i)]:
        i += 1
    return i == length


@_kernel
def find_entries(
    data: np.ndarray,
    starts: np.ndarray,
    slots: np.ndarray,
    known: np.ndarray,
    known_starts: np.ndarray,
    entries: np.ndarray,
) -> None:
    """entries[w] = the number of the known word that equals word w, or else 0.

    Each slot holds such a number, or 0 if it is free. Their count is a power of two.
    """
    mask = len(slots) - 1
    # Hashing apart from probing lets the processor fetch several words' slots at once.
    for w in range(len(entries)):
        entries[w] = _hash(data, starts[w], starts[w + 1])
    for w in range(len(entries)):
        start = starts[w]
        length = starts[w + 1] - start
        home = entries[w]
        entries[w] = 0
        for probe in range(_MOST_PROBES):
            entry = slots[(home + probe) & mask]
            if entry == 0:
                break
            known_start = known_starts[entry]
            has_length = known_starts[entry + 1] - known_start == length
            if has_length and _are_equal(data, start, known, known_start, length):
                entries[w] = entry
                break


@_kernel
def find_firsts(
    data: np.ndarray, starts: np.ndarray, slots: np.ndarray, firsts: np.ndarray
) -> None:
    """firsts[w] = the first word that equals word w. `slots` is scratch, filled with -1."""
    mask = len(slots) - 1
    for w in range(len(firsts)):
        length = starts[w + 1] - starts[w]
        home = _hash(data, starts[w], starts[w + 1])
        firsts[w] = w
        for probe in range(_MOST_PROBES):
            other = slots[(home + probe) & mask]
            if other < 0:
                slots[(home + probe) & mask] = w
                break
            has_length = starts[other + 1] - starts[other] == length
            if has_length and _are_equal(data, starts[w], data, starts[other], length):
                firsts[w] = other
                break


@_kernel
def fill_slots(
    known: np.ndarray, known_starts: np.ndarray, first: int, stop: int, slots: np.ndarray
) -> None:
    """Give a slot to each known word from number `first` up to `stop`, if one is near."""
    mask = len(slots) - 1
    for entry in range(first, stop):
        home = _hash(known, known_starts[entry], known_starts[entry + 1])
        for probe in range(_MOST_PROBES):
            if slots[(home + probe) & mask] == 0:
                slots[(home + probe) & mask] = entry
                break


@_kernel
def place_tokens(
    entries: np.ndarray, known_starts: np.ndarray, new_starts: np.ndarray, starts: np.ndarray
) -> None:
    """starts[w] = the count of tokens before word w's. Words of entry 0 have the new tokens."""
    starts[0] = 0
    new = 0
    for w in range(len(entries)):
        entry = entries[w]
        if entry == 0:
            starts[w + 1] = starts[w] + new_starts[new + 1] - new_starts[new]
            new += 1
        else:
            starts[w + 1] = starts[w] + known_starts[entry + 1] - known_starts[entry]


@_kernel
def copy_tokens(
    entries: np.ndarray,
    known: np.ndarray,
    known_starts: np.ndarray,
    new: np.ndarray,
    starts: np.ndarray,
    out: np.ndarray,
) -> None:
    """Put each word's tokens where `place_tokens` has said."""
    next_new = 0
    for w in range(len(entries)):
        count = starts[w + 1] - starts[w]
        if entries[w] == 0:
            for i in range(count):
                out[starts[w] + i] = new[next_new + i]
            next_new += count
        else:
            for i in range(count):
                out[starts[w] + i] = known[known_starts[entries[w]] + i]
