"""Split Japanese text into words with MeCab, as transformers' BertJapaneseTokenizer does."""

import importlib
import shlex
import threading
from pathlib import Path
from typing import Any

from tokenmill.errors import RequestError

DICTIONARIES = ("ipadic", "unidic_lite", "unidic")  # each is a Python package

Span = tuple[int, int]


class MecabSplitter:
    """A pre-tokenizer for the `tokenizers` library."""

    def __init__(self, dictionary: str, lowercase: bool, by_characters: bool) -> None:
        if dictionary not in DICTIONARIES:
            raise RequestError(f"The MeCab dictionary {dictionary} is not supported.")
        try:
            fugashi = importlib.import_module("fugashi")
            folder = Path(importlib.import_module(dictionary).DICDIR)
        except ImportError:
            raise RequestError(
                "The model's BertJapaneseTokenizer splits words with MeCab; run "
                f"pip install fugashi {dictionary}."
            ) from None
        arguments = ["-d", str(folder), "-r", str(folder / "mecabrc")]
        self._tagger = fugashi.GenericTagger(shlex.join(arguments))
        self._lock = threading.Lock()  # a tagger's words last only until its next text
        self._lowercase = lowercase
        self._by_characters = by_characters

    def pre_tokenize(self, text: Any) -> None:
        text.split(self._words)
        if self._by_characters:
            text.split(_characters)

    def _words(self, _: int, text: Any) -> list[Any]:
        plain = str(text)
        with self._lock:
            words = [word.surface for word in self._tagger(plain)]
        if not self._by_characters:
            words = " ".join(words).split()  # MeCab can leave white space inside a word
        spans = []
        end = 0
        for word in words:
            start = plain.index(word, end)
            end = start + len(word)
            spans.append((start, end))
        pieces = _slices(text, spans)
        if self._lowercase:
            for piece in pieces:
                piece.lowercase()
        return pieces


def _characters(_: int, word: Any) -> list[Any]:
    word.nfkc()
    return _slices(word, [(index, index + 1) for index in range(len(str(word)))])


def _slices(text: Any, spans: list[Span], origin: int = 0) -> list[Any]:
    """The library counts from the text's start for each slice, so a long text is halved first."""
    if len(spans) <= 64:
        return [text[start - origin : end - origin] for start, end in spans]
    pieces = []
    middle = len(spans) // 2
    for half in (spans[:middle], spans[middle:]):
        start = half[0][0]
        end = half[-1][1]
        pieces += _slices(text[start - origin : end - origin], half, start)
    return pieces
