"""Decide which of a row's tokens a perplexity protocol scores, and with what history."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tokenmill.core.ragged import Ragged, offsets_of, side_by_side
from tokenmill.core.text.messages import is_chat
from tokenmill.core.text.texts import Texts
from tokenmill.core.text.tokenizer import Tokenized, Tokenizer
from tokenmill.errors import RowError
from tokenmill.tasks.perplexity.settings import ScoreSettings
from tokenmill.tasks.perplexity.windows import NO_BOS, Window, Windows, lay_documents, lay_windows

NO_TEXT = np.iinfo(np.int64).min  # in the place of a count of bytes


@dataclass
class Passage:
    ids: np.ndarray
    windows: list[Window]  # their scored tokens follow on from each other
    bos: int | None  # takes the first slot of every window
    n_bytes: int | None  # of the scored tokens; None without text
    counted: np.ndarray | None = None  # which of the windows' scored tokens count, if not all


@dataclass
class Passages:
    """As many `Passage`s, in flat arrays. Each one's windows score it up to its end."""

    tokens: Ragged  # [passage]
    windows: Windows
    bos: np.ndarray  # [passage]: a token, or NO_BOS
    n_bytes: np.ndarray  # [passage]: or NO_TEXT
    counted: np.ndarray | None = None  # [scored token]

    @staticmethod
    def of(passages: Sequence[Passage]) -> "Passages":
        windows = []
        for index, passage in enumerate(passages):
            windows += [(index, *window) for window in passage.windows]
        bos = [NO_BOS if passage.bos is None else passage.bos for passage in passages]
        n_bytes = [NO_TEXT if passage.n_bytes is None else passage.n_bytes for passage in passages]
        tokens = Ragged.of([passage.ids for passage in passages])
        flat = Passages(tokens, Windows.of(windows), np.array(bos, int), np.array(n_bytes, int))
        if any(passage.counted is not None for passage in passages):
            counted = Ragged.with_lengths(np.ones(flat.n_scored.sum(), bool), flat.n_scored)
            for index, passage in enumerate(passages):
                if passage.counted is not None:
                    counted.row(index)[:] = passage.counted
            flat.counted = counted.values
        return flat

    @cached_property
    def n_scored(self) -> np.ndarray:
        """[passage], whether they count or not."""
        sums = np.bincount(self.windows.passage, self.windows.n_scored, len(self.tokens))
        return sums.astype(np.int64)

    def scored_tokens(self) -> Ragged:
        return self.tokens.cut(self.tokens.lengths - self.n_scored, self.n_scored)

    def that_count(self, by_scored_token: Ragged) -> Ragged:
        """Without the values of the tokens that do not count."""
        if self.counted is None:
            return by_scored_token
        offsets = offsets_of(self.counted)[by_scored_token.offsets]
        return Ragged(by_scored_token.values[self.counted], offsets)


def document_passages(
    tokenizer: Tokenizer, settings: ScoreSettings, texts: Sequence[str]
) -> Passages | None:
    """What `PassageMaker` makes of plain texts under the document protocol, unless one fails."""
    bodies = tokenizer.splitter.split(texts)
    if tokenizer.out_of_range(bodies):
        return None
    start = tokenizer.special.start
    n_bytes = Texts.of(texts).utf8.lengths.copy()
    if len(start):
        tokens = side_by_side([Ragged.repeated(start, len(bodies)), bodies])
        bos = np.full(len(bodies), start[0])
    else:  # nothing predicts the first token
        tokens = bodies
        bos = np.full(len(bodies), NO_BOS)
        (filled,) = bodies.lengths.nonzero()
        n_bytes[filled] -= tokenizer.splitter.count_bytes(bodies.values[bodies.offsets[filled]])
    windows = lay_documents(tokens.lengths, settings, has_bos=len(start) > 0)
    return Passages(tokens, windows, bos, n_bytes)


class PassageMaker:
    """Takes rows of any kind, one by one."""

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
                n_bytes -= tokenizer.splitter.count_bytes(body[:1]).sum()
        elif tokenizer.is_text(value) or is_chat(value):
            n_bytes = tokenizer.splitter.count_bytes(ids[is_scored]).sum()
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
