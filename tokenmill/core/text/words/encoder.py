"""Have the tokenizer split words that are new. It is twice as fast with many in one text."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from tokenmill.core.ragged import Ragged
from tokenmill.core.text.words import kernels

Encode = Callable[[Sequence[str]], Ragged]  # the tokenizer itself

_TEXT_START = bytes([kernels.TEXT_START]).decode(errors="surrogateescape")
_BAR = "|"
_SEPARATOR = " " + _BAR  # a word that stands between the others, and tells their tokens apart
_WORDS_IN_TEXT = 64


class WordEncoder:
    def __init__(self, encode: Encode, context: str, flags: np.ndarray) -> None:
        self._encode = encode
        self._context = context
        self._context_tokens = len(encode([context]).values)
        self._separator = self._one_by_one([_SEPARATOR]).values
        self._flags = flags
        self._can_join = len(self._separator) > 0 and flags[ord(_BAR)] & kernels.ENDS_WORD != 0

    def encode(self, utf8: Ragged) -> Ragged:
        """The tokens that each word has in its text."""
        data = utf8.values.tobytes()
        bounds = pairwise(utf8.offsets.tolist())
        words = [data[start:end].decode(errors="surrogateescape") for start, end in bounds]
        joined = self._that_can_be_joined(words)
        together = self._together([words[index] for index in joined.tolist()])
        if together is None:
            return self._one_by_one(words)
        others = np.setdiff1d(np.arange(len(words)), joined, assume_unique=True)
        alone = self._one_by_one([words[index] for index in others.tolist()])
        places = np.argsort(np.concatenate([joined, others]))
        return together.followed_by(alone).take(places)

    def _that_can_be_joined(self, words: list[str]) -> np.ndarray:
        """Those that would be cut from a separator on both sides, and hold none."""
        last_characters = np.array([ord(word[-1]) for word in words], np.int64)
        last_characters[last_characters >= len(self._flags)] = 0
        ends_well = self._flags[last_characters] & kernels.ENDS_WORD != 0
        starts_well = np.array([word[0] == " " and _BAR not in word for word in words], bool)
        return np.flatnonzero(starts_well & ends_well)

    def _one_by_one(self, words: list[str]) -> Ragged:
        texts = []
        skipped = []
        for word in words:
            if word.startswith(_TEXT_START):
                texts.append(word[1:])
                skipped.append(0)
            else:
                texts.append(self._context + word)
                skipped.append(self._context_tokens)
        tokens = self._encode(texts)
        counts = np.array(skipped, np.int64)
        return tokens.cut(counts, tokens.lengths - counts)

    def _together(self, words: list[str]) -> Ragged | None:
        """None unless the separators are the only words with their last token."""
        if not words or not self._can_join:
            return None
        texts = []
        for start in range(0, len(words), _WORDS_IN_TEXT):
            some = words[start : start + _WORDS_IN_TEXT]
            texts.append(_SEPARATOR.join([self._context, *some, ""]))
        tokens = self._encode(texts)
        ends = np.flatnonzero(tokens.values == self._separator[-1]) + 1  # [separator]
        if len(ends) != len(words) + len(texts):
            return None
        numbers = np.arange(len(words))
        before = numbers + numbers // _WORDS_IN_TEXT  # a text has one more separator than words
        starts = ends[before]
        return tokens.gather(starts, ends[before + 1] - len(self._separator) - starts)
