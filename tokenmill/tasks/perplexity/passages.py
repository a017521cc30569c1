"""Decide which of a row's tokens a perplexity protocol scores, and with what history."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from tokenmill.core.text.messages import is_chat
from tokenmill.core.text.tokenizer import Tokenized, Tokenizer
from tokenmill.errors import RequestError, RowError
from tokenmill.tasks.perplexity.windows import Window, lay_windows
from tokenmill.tasks.settings import ScoreSettings

MAX_JOINED_CHARACTERS = 1 << 30


@dataclass
class Passage:
    ids: np.ndarray
    windows: list[Window]  # their scored tokens follow on from each other
    bos: int | None  # takes the first slot of every window
    n_bytes: int | None  # of the scored tokens; None without text
    counted: np.ndarray | None = None  # which of the windows' scored tokens count, if not all

    @property
    def targets(self) -> np.ndarray:
        ids = self.ids[self.windows[0].first :] if self.windows else self.ids[:0]
        return ids if self.counted is None else ids[self.counted]


class Passages:
    def __init__(self, tokenizer: Tokenizer, settings: ScoreSettings) -> None:
        self.tokenizer, self.settings = tokenizer, settings

    def of_rows(
        self, values: Sequence[Any], prompts: Sequence[Any] | None = None
    ) -> list[Passage | RowError]:
        if prompts is not None:
            values = [
                _joined(prompt, value, " " * self.tokenizer.settings.ids_in_text)
                for prompt, value in zip(prompts, values, strict=True)
            ]
        passages: list[Passage | RowError] = []
        for index, (value, row) in enumerate(
            zip(values, self.tokenizer.tokenize(values), strict=True)
        ):
            try:
                passages.append(
                    row
                    if isinstance(row, RowError)
                    else self._of_row(value, row, prompts[index] if prompts else None)
                )
            except RowError as error:
                passages.append(error)
        return passages

    def _of_row(self, value: Any, row: Tokenized, prompt: Any) -> Passage:
        tokenizer, special = self.tokenizer, self.tokenizer.special
        start, body, _ = row.framed
        bos = special.bos if len(start) else None
        if (
            self.settings.protocol == "lm-eval"
        ):  # one more token in front, and none in later windows
            prefix = special.eos if special.bos is None else special.bos
            start = start[:0] if len(body) and body[0] == prefix else start
            start, bos = np.array([prefix, *start], np.int32), None
        ids = np.concatenate([start, body])
        scored = np.arange(len(ids)) > 0
        if prompt is not None:
            scored[: len(start) + self._prompt_tokens(prompt, row)] = False
        elif self.settings.chat_turns == "assistant":
            scored &= self._assistant_tokens(value, ids)
        first = int(scored.argmax()) if scored.any() else len(ids)
        windows = list(lay_windows(len(ids), self.settings, bos is not None, first))

        n_bytes = None
        if tokenizer.is_text(value) and prompt is None:
            n_bytes = len(value.encode()) - (
                0 if len(start) else tokenizer.splitter.count_bytes(body[:1])
            )
        elif tokenizer.is_text(value) or is_chat(value):
            n_bytes = tokenizer.splitter.count_bytes(ids[scored])
        return Passage(ids, windows, bos, n_bytes, None if scored[first:].all() else scored[first:])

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
            after = int((spans[:, 0] < end).sum())
            for closing in range(after, min(after + 2, len(own))):
                if splitter.is_control(int(own[closing])):
                    after = closing + 1
                    break
            wanted[int((spans[:, 1] <= start).sum()) : after] = True
        return np.append(np.zeros(len(ids) - len(own), bool), wanted)

    def of_corpus(self, values: Iterator[Any]) -> Iterator[tuple[Window, np.ndarray]]:
        """Join the rows into one text, and yield each of its windows with its tokens."""
        settings, special = self.settings, self.tokenizer.special
        needed = (settings.chunks + 1) * settings.context if settings.chunks else None
        ids = self._corpus_tokens(values, needed)
        least = 2 * settings.context if settings.protocol == "llama.cpp" else 2
        if len(ids) < least:
            raise RequestError(
                f"The text has {len(ids):,} tokens, and the {settings.protocol} protocol needs "
                f"{least:,}; use a smaller --context, or --protocol document."
            )
        bos = special.bos if special.add_bos and settings.protocol == "llama.cpp" else None
        for window in islice(lay_windows(len(ids), settings, False), settings.chunks):
            yield window, window.cut(ids, bos)

    def _corpus_tokens(self, values: Iterator[Any], needed: int | None) -> np.ndarray:
        tokenizer, rows, size = self.tokenizer, [], 0
        for value in values:
            rows.append(value)
            size += len(value)
            if size > MAX_JOINED_CHARACTERS:
                raise RequestError(
                    "The joined corpus is over 1 GiB; pass --chunks, or use --protocol document."
                )
            if needed and size > 256 * needed:
                break
        if rows and isinstance(rows[0], str) and not tokenizer.settings.ids_in_text:
            if self.settings.protocol == "hf":
                rows = ["\n\n".join(rows)]
            else:  # as if the rows were the lines of a file, of which -f drops the last newline
                rows = ["".join(row.removesuffix("\n") + "\n" for row in rows)[:-1]]
        parts = [np.zeros(0, np.int32)]
        for row in tokenizer.tokenize(rows, limit=needed):
            if isinstance(row, RowError):
                raise RequestError(f"The corpus cannot be joined: {row}.")
            parts.append(row.framed.ids())
        return np.concatenate(parts)


def _joined(prompt: Any, completion: Any, separator: str) -> Any:
    if isinstance(prompt, RowError) or isinstance(completion, RowError) or completion is None:
        return prompt if isinstance(prompt, RowError) else completion
    if isinstance(prompt, str) and isinstance(completion, str):
        return prompt + separator + completion
    if (
        prompt is None
        or isinstance(prompt, str)
        or isinstance(completion, str)
        or is_chat(completion)
    ):
        return RowError("the prompt and the completion must both be text, or both be token ids")
    return [*prompt, *completion]


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    size = min(len(a), len(b))
    differing = np.flatnonzero(a[:size] != b[:size])
    return int(differing[0]) if len(differing) else size
