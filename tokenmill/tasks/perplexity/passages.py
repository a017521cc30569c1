"""Decide which of a row's tokens a perplexity protocol scores, and with what history."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.core.text.messages import is_chat
from tokenmill.core.text.tokenizer import Tokenized, Tokenizer
from tokenmill.errors import RowError
from tokenmill.tasks.perplexity.settings import ScoreSettings
from tokenmill.tasks.perplexity.windows import Window, lay_windows


@dataclass
class Passage:
    ids: np.ndarray
    windows: list[Window]  # their scored tokens follow on from each other
    bos: int | None  # takes the first slot of every window
    n_bytes: int | None  # of the scored tokens; None without text
    counted: np.ndarray | None = None  # which of the windows' scored tokens count, if not all

    @property
    def targets(self) -> np.ndarray:
        """The ids of the tokens that count."""
        first = self.windows[0].first if self.windows else len(self.ids)
        ids = self.ids[first:]
        return ids if self.counted is None else ids[self.counted]


class Passages:
    def __init__(self, tokenizer: Tokenizer, settings: ScoreSettings) -> None:
        self.tokenizer = tokenizer
        self.settings = settings

    def of_rows(
        self, values: Sequence[Any], prompts: Sequence[Any] | None = None
    ) -> list[Passage | RowError]:
        if prompts is None:
            prompts = [None] * len(values)
        else:
            separator = " " if self.tokenizer.settings.ids_in_text else ""
            pairs = zip(prompts, values, strict=True)
            values = [_with_prompt(prompt, value, separator) for prompt, value in pairs]
        tokenized = self.tokenizer.tokenize(values)
        passages: list[Passage | RowError] = []
        for value, row, prompt in zip(values, tokenized, prompts, strict=True):
            if isinstance(row, RowError):
                passages.append(row)
                continue
            try:
                passages.append(self._of_row(value, row, prompt))
            except RowError as error:
                passages.append(error)
        return passages

    def _of_row(self, value: Any, row: Tokenized, prompt: Any) -> Passage:
        tokenizer = self.tokenizer
        body = row.framed.body
        start, bos = self._start(row)
        ids = np.concatenate([start, body])
        is_scored = np.arange(len(ids)) > 0
        if prompt is not None:
            is_scored[: len(start) + self._prompt_tokens(prompt, row)] = False
        elif self.settings.chat_turns == "assistant":
            is_scored &= self._assistant_tokens(value, ids)
        first = int(is_scored.argmax()) if is_scored.any() else len(ids)
        windows = list(lay_windows(len(ids), self.settings, bos is not None, first))

        n_bytes = None
        if tokenizer.is_text(value) and prompt is None:
            n_bytes = len(value.encode())
            if not len(start):  # nothing predicts the first token
                n_bytes -= tokenizer.splitter.count_bytes(body[:1])
        elif tokenizer.is_text(value) or is_chat(value):
            n_bytes = tokenizer.splitter.count_bytes(ids[is_scored])
        counted = None if is_scored[first:].all() else is_scored[first:]
        return Passage(ids, windows, bos, n_bytes, counted)

    def _start(self, row: Tokenized) -> tuple[np.ndarray, int | None]:
        """The tokens before the row's own, and the one that opens each of its windows."""
        special = self.tokenizer.special
        start, body, _ = row.framed
        if self.settings.protocol != "lm-eval":
            bos = special.bos if len(start) else None
            return start, bos
        # lm-eval puts one more token in front, and none in later windows.
        prefix = special.eos if special.bos is None else special.bos
        if len(body) and body[0] == prefix:
            return np.array([prefix], np.int32), None
        return np.array([prefix, *start], np.int32), None

    def _prompt_tokens(self, prompt: Any, row: Tokenized) -> int:
        """A token that straddles the join belongs to the completion."""
        own = self.tokenizer.tokenize([prompt])[0]
        if isinstance(own, RowError):
            raise own
        return _common_length(own.framed.body, row.framed.body)

    def _assistant_tokens(self, messages: Any, ids: np.ndarray) -> np.ndarray:
        """The assistant's words and tool calls, and the control token that ends each turn."""
        if not is_chat(messages):
            raise RowError("the row is not a chat")
        splitter = self.tokenizer.splitter
        text, turns = self.tokenizer.chat.render_with_turns(messages)
        own, spans, _ = splitter.locate(text)
        wanted = np.zeros(len(own), bool)
        for start, end in turns:
            first = np.count_nonzero(spans[:, 1] <= start)
            after = int(np.count_nonzero(spans[:, 0] < end))
            for closing in range(after, min(after + 2, len(own))):
                if splitter.is_control(int(own[closing])):
                    after = closing + 1
                    break
            wanted[first:after] = True
        return np.append(np.zeros(len(ids) - len(own), bool), wanted)


def _with_prompt(prompt: Any, completion: Any, separator: str) -> Any:
    if isinstance(prompt, RowError):
        return prompt
    if completion is None or isinstance(completion, RowError):
        return completion
    if isinstance(prompt, str) and isinstance(completion, str):
        return prompt + separator + completion
    one_is_text = isinstance(prompt, str) or isinstance(completion, str)
    if prompt is None or one_is_text or is_chat(completion):
        return RowError("the prompt and the completion must both be text, or both be token ids")
    return [*prompt, *completion]


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    size = min(len(a), len(b))
    differing = np.flatnonzero(a[:size] != b[:size])
    return int(differing[0]) if len(differing) else size
