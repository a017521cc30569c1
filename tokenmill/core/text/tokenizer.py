"""Turn rows of any kind (text, token ids or chat messages) into framed tokens."""

import codecs
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.ragged import Ragged
from tokenmill.core.text.chat import ChatTemplate
from tokenmill.core.text.messages import is_chat
from tokenmill.core.text.model import TextModel
from tokenmill.core.text.special import Framed, Special
from tokenmill.core.text.splitter import Located, Splitter
from tokenmill.core.text.texts import Texts, joined_texts
from tokenmill.errors import NULL, RequestError, RowError

TokenizeFunction = Callable[[str], Sequence[int]]
_ID_SEPARATORS = re.compile(r"[\s,\[\]]+")
_FEW_ROWS = 8
_MAX_DIGITS = 18  # which 64 bits always hold
_UNKNOWN_KIND = "the value is not text, a list of token ids or a list of chat messages"


@dataclass(frozen=True)
class TextSettings:
    special: Special
    parse_special: bool = False
    ids_in_text: bool = False  # strings hold token ids, not words
    # In place of the model's own: the text of a tokenizer.json, or a function to final ids.
    replacement: str | TokenizeFunction | None = None


class Tokenized(NamedTuple):
    framed: Framed
    body_tokens: int  # in the whole body; estimated if a limit stopped the reading early


class Tokenizer:
    def __init__(self, model: TextModel, settings: TextSettings) -> None:
        self.model = model
        self.settings = settings
        self.special = settings.special

    @cached_property
    def splitter(self) -> Splitter:
        replacement = self.settings.replacement
        if isinstance(replacement, str):
            identity = hashlib.sha256(replacement.encode()).hexdigest()
            return Splitter(identity, "--tokenizer", lambda: json.loads(replacement))
        if replacement is not None:
            raise RequestError(
                "This job needs a vocabulary, not a function; pass a tokenizer.json."
            )
        return self.model.splitter

    @cached_property
    def chat(self) -> ChatTemplate:
        return ChatTemplate.of_model(
            self.model, self.splitter, self.special, self.settings.parse_special
        )

    def is_text(self, value: object) -> bool:
        """Whether the vocabulary is what splits this row."""
        return (
            isinstance(value, str)
            and not self.settings.ids_in_text
            and not callable(self.settings.replacement)
        )

    def marked(self, text: str, prompt: str = "") -> str:
        """The prompt and the text, with the control tokens that count as such marked."""
        text = prompt + text
        if not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError:
                raise RowError("the text is not valid UTF-8") from None
        parsed = self._parsed_length(text, prompt)
        if parsed == 0:
            return text
        return self.splitter.mark_controls(text[:parsed]) + text[parsed:]

    def _parsed_length(self, whole: str, prompt: str) -> int:
        """A prompt that the model stores is the model's own text, and not the user's."""
        if self.settings.parse_special:
            return len(whole)
        if prompt and prompt in self.model.prompts.values():
            return len(prompt)
        return 0

    def tokenize(
        self, values: Sequence[Any], prompt: str = "", limit: int | None = None
    ) -> list[Tokenized | RowError]:
        """With a `limit`, a long text is read only until it has more tokens than that."""
        results: dict[int, Tokenized | RowError] = {}
        texts: dict[int, str] = {}
        for index, value in enumerate(values):
            try:
                if self.is_text(value):
                    texts[index] = self.marked(value, prompt)
                elif is_chat(value):
                    texts[index] = self.chat.render(value)
                else:
                    framed = self.special.frame_as_given(self._given_ids(value, prompt))
                    results[index] = Tokenized(framed, len(framed.body))
            except RowError as error:
                results[index] = error

        tokens, counts = self._split(list(texts.values()), limit)
        errors = self.out_of_range(tokens)
        for place, index in enumerate(texts):
            ids = tokens.row(place)
            if isinstance(values[index], str):
                framed = self.special.frame(ids)
            else:  # a chat, whose template may have written the edges
                framed = self.special.frame_once(ids)
            unread = int(counts[place]) - len(ids)
            results[index] = errors.get(place) or Tokenized(framed, len(framed.body) + unread)
        return [results[index] for index in range(len(values))]

    def plain_texts(self, values: Sequence[Any], prompt: str = "") -> Sequence[str] | None:
        """As `marked` makes them, if all are ordinary texts and so need no look at each.

        None also for a few rows, which are quicker one by one than as arrays.
        """
        if len(values) < _FEW_ROWS or not self.is_text("") or self.settings.parse_special:
            return None
        try:
            texts = Texts.of(values)
        except (TypeError, UnicodeEncodeError):
            return None
        return joined_texts(self.marked("", prompt), texts)

    def _split(self, texts: list[str], limit: int | None) -> tuple[Ragged, np.ndarray]:
        """The tokens that were read of each text, and how many it has."""
        if texts and limit:
            return self.splitter.split_heads(texts, limit)
        # Rows of ids need no vocabulary.
        tokens = self.splitter.split(texts) if texts else Ragged.of([])
        return tokens, tokens.lengths

    def out_of_range(self, tokens: Ragged) -> dict[int, RowError]:
        """By row. A tokenizer can have more tokens than its model has embeddings."""
        size = self.model.vocabulary_size
        if not len(tokens.values) or self.splitter.size <= size:
            return {}
        rows = tokens.rows_at(np.flatnonzero(tokens.values >= size))
        return {row: self._outside_vocabulary(tokens.row(row).max()) for row in rows.tolist()}

    def _outside_vocabulary(self, token: int) -> RowError:
        size = self.model.vocabulary_size
        return RowError(f"token id {token} is outside the model's vocabulary of {size:,}")

    def _given_ids(self, value: Any, prompt: str) -> np.ndarray:
        if isinstance(value, RowError):  # the row could not be read
            raise value
        if value is None:
            raise RowError(NULL)
        if isinstance(value, str) and self.settings.ids_in_text:
            value = _parse_ids(value)
        elif isinstance(value, str) and callable(self.settings.replacement):
            try:
                value = self.settings.replacement(prompt + value)
            except Exception as error:
                raise RowError(f"the tokenizer function raised {error!r}") from None
        ids = _as_integers(value)
        outside = ids[(ids < 0) | (ids >= self.model.vocabulary_size)]
        if len(outside) > 0:
            raise self._outside_vocabulary(outside[0])
        return ids.astype(np.int32)

    def spell(self, ids: np.ndarray) -> list[str]:
        """Each token's text, or its id where there is no vocabulary."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")  # a character can span tokens
        try:
            return [decoder.decode(self.splitter.spelling(token)) for token in ids.tolist()]
        except RequestError:
            return [f" {token}" for token in ids.tolist()]

    def locate(self, text: str, prompt: str = "") -> Located:
        """The tokens of the prompt and the text, with their places in the two joined."""
        whole = prompt + text
        marked = self.marked(text, prompt)
        located = self.splitter.locate(marked)
        if marked == whole:
            return located
        parsed = whole[: self._parsed_length(whole, prompt)]
        return located._replace(spans=self._before_marking(located.spans, parsed))

    def _before_marking(self, places: np.ndarray, parsed: str) -> np.ndarray:
        """Marks differ in length from the control tokens in `parsed` that they replaced."""
        mark_ends = []  # in the marked text
        growth = [0]  # of the text, by the number of marks passed
        for match in self.splitter.control_pattern.finditer(parsed):
            mark = self.splitter.mark_controls(match[0])
            growth.append(growth[-1] + len(mark) - len(match[0]))
            mark_ends.append(match.end() + growth[-1])
        marks_passed = np.searchsorted(mark_ends, places, side="right")
        return places - np.array(growth)[marks_passed]


def _parse_ids(text: str) -> list[int]:
    words = [word for word in _ID_SEPARATORS.split(text) if word]
    for word in words:
        is_integer = word.isascii() and word.removeprefix("-").isdigit()
        if not is_integer or len(word) > _MAX_DIGITS:
            raise RowError(f"{word[:40]!r} is not a token id")
    return list(map(int, words))


def _as_integers(value: Any) -> np.ndarray:
    try:
        ids = np.asarray(value)
    except ValueError:  # ragged
        raise RowError(_UNKNOWN_KIND) from None
    if ids.ndim != 1 or (ids.size > 0 and ids.dtype.kind not in "iu"):
        raise RowError(_UNKNOWN_KIND)
    return ids
