"""The windows that each perplexity protocol lays over a run of tokens."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenmill.tasks.perplexity.settings import ScoreSettings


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
