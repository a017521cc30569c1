"""The windows that each perplexity protocol lays over a run of tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.core.ragged import Ragged
from tokenmill.tasks.perplexity.settings import ScoreSettings

NO_BOS = -1


class Window(NamedTuple):
    """The tokens from `start` up to `end`, of which those from `first` on are scored."""

    start: int
    first: int
    end: int

    @property
    def n_scored(self) -> int:
        return self.end - self.first

    def cut(self, ids: np.ndarray, bos: int | None) -> np.ndarray:
        """Its tokens. A `bos` takes the first slot, whose own token is never scored."""
        tokens = ids[self.start : self.end].copy()
        if bos is not None:
            tokens[0] = bos
        return tokens


class Windows(NamedTuple):
    """As many `Window`s, in order, each over one of several passages. All are [window]."""

    passage: np.ndarray
    start: np.ndarray
    first: np.ndarray
    end: np.ndarray

    @staticmethod
    def of(windows: Sequence[tuple[int, int, int, int]]) -> "Windows":
        return Windows(*np.array(windows, np.int64).reshape(-1, 4).T)

    @property
    def n_scored(self) -> np.ndarray:
        return self.end - self.first

    def selected(self, which: slice | np.ndarray) -> "Windows":
        return Windows(*(column[which] for column in self))

    def cut(self, passages: Ragged, bos: np.ndarray) -> Ragged:
        """As `Window.cut`. `bos` has a token, or NO_BOS, for each passage."""
        tokens = passages.gather(passages.offsets[self.passage] + self.start, self.end - self.start)
        openings = bos[self.passage]
        has_bos = openings != NO_BOS
        tokens.values[tokens.offsets[:-1][has_bos]] = openings[has_bos]
        return tokens


def lay_documents(counts: np.ndarray, settings: ScoreSettings, has_bos: bool) -> Windows:
    """As `lay_windows` under the document protocol, for passages of those lengths."""
    is_long = counts > settings.context
    (short,) = (~is_long & (counts > 1)).nonzero()
    whole = Windows(short, np.zeros_like(short), np.ones_like(short), counts[short])
    laid = []
    for passage in np.flatnonzero(is_long).tolist():
        for window in lay_windows(int(counts[passage]), settings, has_bos):
            laid.append((passage, *window))
    every = Windows(*np.hstack([whole, Windows.of(laid)]))
    return every.selected(np.argsort(every.passage, kind="stable"))


def lay_windows(
    count: int, settings: ScoreSettings, has_bos: bool, first: int = 1
) -> Iterator[Window]:
    """Windows over `count` tokens, which include any BOS. Those before `first` are only read."""
    context = settings.context
    if settings.protocol == "llama.cpp":
        for start in range(0, count - context + 1, context):
            yield Window(start, start + context // 2 + 1, start + context)
        return
    # BOS stands where a token would, and cannot predict from the middle of a text.
    most_scored = min(settings.stride, context - 1 if has_bos else context)
    start = 0
    while first < count:
        if settings.protocol == "hf":
            end = min(start + context, count)
            first = max(first, start + 1)
        else:
            end = min(max(first + most_scored, context + 1), count)
            start = max(0, end - 1 - context)
        if first < end:
            yield Window(start, first, end)
        start += settings.stride
        first = end
