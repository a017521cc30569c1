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

from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.text.chat import ChatTemplate
from tokenmill.core.text.messages import is_chat
from tokenmill.core.text.special import Framed, Special
from tokenmill.core.text.splitter import Located, Splitter
from tokenmill.errors import NULL, RequestError, RowError

TokenizeFunction = Callable[[str], Sequence[int]]
_ID_SEPARATORS = re.compile(r"[\s,\[\]]+")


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
    def __init__(self, model: ModelFile, settings: TextSettings) -> None:
        self.model, self.settings, self.special = model, settings, settings.special

    @cached_property
    def splitter(self) -> Splitter:
        if isinstance(spec := self.settings.replacement, str):
            return Splitter(
                hashlib.sha256(spec.encode()).hexdigest(), "--tokenizer", lambda: json.loads(spec)
            )
        if spec is not None:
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
        return self.splitter.mark_controls(text[:parsed]) + text[parsed:] if parsed else text

    def _parsed_length(self, whole: str, prompt: str) -> int:
        """A prompt that the model stores is the model's own text, and not the user's."""
        if self.settings.parse_special:
            return len(whole)
        return len(prompt) if prompt and prompt in self.model.prompts.values() else 0

    def tokenize(
        self, values: Sequence[Any], prompt: str = "", limit: int | None = None
    ) -> list[Tokenized | RowError]:
        """With a `limit`, a long text is read only until it has more tokens than that."""
        results: dict[int, Tokenized | RowError] = {}
        texts: dict[int, str] = {}
        for i, value in enumerate(values):
            try:
                if self.is_text(value):
                    texts[i] = self.marked(value, prompt)
                elif is_chat(value):
                    texts[i] = self.chat.render(value)
                else:
                    framed = self.special.frame_as_given(self._given_ids(value, prompt))
                    results[i] = Tokenized(framed, len(framed.body))
            except RowError as error:
                results[i] = error
        if texts:
            strings = list(texts.values())
            found = (
                self.splitter.split_heads(strings, limit)
                if limit
                else ((x, len(x)) for x in self.splitter.split(strings))
            )
            for i, (ids, count) in zip(texts, found, strict=True):
                framed = (
                    self.special.frame(ids)
                    if isinstance(values[i], str)
                    else self.special.frame_once(ids)
                )
                results[i] = self.out_of_range(ids) or Tokenized(
                    framed, count - len(ids) + len(framed.body)
                )
        return [results[i] for i in range(len(values))]

    def out_of_range(self, ids: np.ndarray) -> RowError | None:
        size = self.model.vocabulary_size
        if self.splitter.size > size and len(ids) and ids.max() >= size:
            return RowError(f"token id {ids.max()} is outside the model's vocabulary of {size:,}")
        return None

    def _given_ids(self, value: Any, prompt: str) -> np.ndarray:
        if isinstance(value, RowError):  # the row could not be read
            raise value
        if value is None:
            raise RowError(NULL)
        if isinstance(value, str) and self.settings.ids_in_text:
            words = [word for word in _ID_SEPARATORS.split(value) if word]
            if bad := [
                w
                for w in words
                if not (w.isascii() and w.removeprefix("-").isdigit() and len(w) < 19)
            ]:
                raise RowError(f"{bad[0][:40]!r} is not a token id")
            value = list(map(int, words))
        elif isinstance(value, str) and callable(self.settings.replacement):
            try:
                value = self.settings.replacement(prompt + value)
            except Exception as error:
                raise RowError(f"the tokenizer function raised {error!r}") from None
        try:
            ids = np.asarray(value)
        except ValueError:  # ragged
            ids = np.asarray(None)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise RowError("the value is not text, a list of token ids or a list of chat messages")
        size = self.model.vocabulary_size
        if len(outside := ids[(ids < 0) | (ids >= size)]):
            raise RowError(f"token id {outside[0]} is outside the model's vocabulary of {size:,}")
        return ids.astype(np.int32)

    def spell(self, ids: np.ndarray) -> list[str]:
        """Each token's text, or its id where there is no vocabulary."""
        try:
            decoder = codecs.getincrementaldecoder("utf-8")(
                "replace"
            )  # a character can span tokens
            return [decoder.decode(self.splitter.spelling(token)) for token in ids.tolist()]
        except RequestError:
            return [f" {token}" for token in ids.tolist()]

    def locate(self, text: str, prompt: str = "") -> Located:
        """The tokens of the prompt and the text, with their places in the two joined."""
        whole = prompt + text
        marked = self.marked(text, prompt)
        ids, spans, word_starts = self.splitter.locate(marked)
        if marked != whole:  # marks differ in length from the control tokens that they replace
            parsed = whole[: self._parsed_length(whole, prompt)]
            matches = list(self.splitter.control_pattern.finditer(parsed))
            mark = self.splitter.mark_controls
            growth = np.cumsum([0] + [len(mark(match[0])) - len(match[0]) for match in matches])
            ends = np.array([match.end() for match in matches]) + growth[1:]
            spans = spans - growth[np.searchsorted(ends, spans, side="right")]
        return Located(ids, spans, word_starts)
