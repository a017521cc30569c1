"""Remember each word's tokens, so that the tokenizer sees a word only once."""

import string
import threading
import unicodedata
from functools import cache as memoize

import numpy as np

from tokenmill.core.ragged import Ragged
from tokenmill.core.text.texts import Texts
from tokenmill.core.text.vocabulary import SPACE
from tokenmill.core.text.words import kernels
from tokenmill.core.text.words.cuts import Cuts
from tokenmill.core.text.words.encoder import Encode, WordEncoder

# A full table takes 28 MB, and then starts again.
_MOST_WORDS = 1 << 19
_BYTES_FOR_A_WORD = 16  # on average
_TOKENS_FOR_A_WORD = 4
_LONGEST_WORD = 64  # bytes. Longer ones, such as sentences of Chinese, seldom come again
# Visible, yet they stand for a space, or join the character beside them as marks do.
_NOT_BESIDE_A_CUT = SPACE + "\u0d4e\u0e33\u0eb3\uff9e\uff9f"


class WordCache:
    """Several threads may use one at once."""

    def __init__(self, cuts: Cuts, encode: Encode) -> None:
        self._flags = _flags(cuts)
        self._encoder = WordEncoder(encode, cuts.context, self._flags)
        self._table = _Table()
        self._lock = threading.Lock()

    def split(self, texts: Texts) -> Ragged:
        words, first_words = self._cut(texts.utf8)
        with self._lock:
            table = self._table  # whose entries last, even if another thread starts a new one
            entries = table.find(words)
        (missing,) = (entries == 0).nonzero()
        new = self._learn(words.take(missing)) if len(missing) else Ragged.of([])

        known = table.tokens
        offsets = np.empty(len(words) + 1, np.int64)
        kernels.place_tokens(entries, known.offsets, new.offsets, offsets)
        ids = np.empty(offsets[-1], np.int32)
        kernels.copy_tokens(entries, known.values, known.offsets, new.values, offsets, ids)
        return Ragged(ids, offsets[first_words])

    def _cut(self, utf8: Ragged) -> tuple[Ragged, np.ndarray]:
        """The words, and where each text's begin among them, [text + 1]."""
        data = np.insert(utf8.values, utf8.offsets[:-1], kernels.TEXT_START)
        starts = np.empty(len(data) + 1, np.int64)
        count = kernels.find_words(data, self._flags, starts)
        words = Ragged(data, starts[: count + 1])
        text_starts = utf8.offsets + np.arange(len(utf8.offsets))
        return words, np.searchsorted(words.offsets, text_starts)

    def _learn(self, words: Ragged) -> Ragged:
        """The tokens of words that the table lacks, some of which may be equal."""
        slots = np.full(2 << len(words).bit_length(), -1, np.int64)
        firsts = np.empty(len(words), np.int64)
        kernels.find_firsts(words.values, words.offsets, slots, firsts)
        originals, copies = np.unique(firsts, return_inverse=True)
        distinct = words.take(originals)
        tokens = self._encoder.encode(distinct)
        (short,) = (distinct.lengths <= _LONGEST_WORD).nonzero()
        self._remember(distinct.take(short), tokens.take(short))
        return tokens.take(copies)

    def _remember(self, words: Ragged, tokens: Ragged) -> None:
        with self._lock:
            if self._table.has_room(words, tokens):
                self._table.add(words, tokens)
            else:
                self._table = _Table()


class _Table:
    """Words and their tokens, by entry. Entry 0 is empty, and stands for a word that is missing."""

    def __init__(self) -> None:
        self._slots = np.zeros(2 * _MOST_WORDS, np.int32)
        self._words = _Rows(_MOST_WORDS * _BYTES_FOR_A_WORD, np.uint8)
        self.tokens = _Rows(_MOST_WORDS * _TOKENS_FOR_A_WORD, np.int32)

    def find(self, words: Ragged) -> np.ndarray:
        entries = np.empty(len(words), np.int64)
        known = self._words
        kernels.find_entries(
            words.values, words.offsets, self._slots, known.values, known.offsets, entries
        )
        return entries

    def has_room(self, words: Ragged, tokens: Ragged) -> bool:
        return self._words.has_room(words) and self.tokens.has_room(tokens)

    def add(self, words: Ragged, tokens: Ragged) -> None:
        known = self._words
        first = known.count
        known.extend(words)
        self.tokens.extend(tokens)
        kernels.fill_slots(known.values, known.offsets, first, known.count, self._slots)


class _Rows:
    """As a `Ragged`, with room to grow."""

    def __init__(self, most_values: int, dtype: type) -> None:
        self.values: np.ndarray = np.zeros(most_values, dtype)
        self.offsets = np.zeros(_MOST_WORDS + 1, np.int64)
        self.count = 1

    def has_room(self, rows: Ragged) -> bool:
        free_values = len(self.values) - self.offsets[self.count]
        return self.count + len(rows) <= _MOST_WORDS and len(rows.values) <= free_values

    def extend(self, rows: Ragged) -> None:
        used = self.offsets[self.count]
        self.values[used : used + len(rows.values)] = rows.values
        self.offsets[self.count : self.count + len(rows) + 1] = used + rows.offsets
        self.count += len(rows)


def _flags(cuts: Cuts) -> np.ndarray:
    """By code point, as `kernels.find_words` reads them."""
    flags = _flags_by_category().copy()
    flags[_code_points(string.ascii_letters)] |= kernels.LETTER
    flags[_code_points(cuts.punctuation)] |= kernels.PUNCTUATION
    flags[_code_points(cuts.never_after)] &= ~np.uint8(kernels.ENDS_WORD | kernels.LETTER)
    flags[_code_points(_NOT_BESIDE_A_CUT)] = 0
    return flags


@memoize
def _flags_by_category() -> np.ndarray:
    visible = dict.fromkeys("LNPS", kernels.ENDS_WORD | kernels.FOLLOWS_SPACE)
    by_class = visible | {"M": kernels.ENDS_WORD}  # a mark would join the space before it
    categories = map(unicodedata.category, map(chr, range(1 << 16)))
    return np.array([by_class.get(category[0], 0) for category in categories], np.uint8)


def _code_points(characters: str) -> list[int]:
    return [point for point in map(ord, characters) if point < 1 << 16]
