"""The windows that each perplexity protocol lays over a run of tokens."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenmill.tasks.settings import ScoreSettings


class Window(NamedTuple):
    """The tokens from `start` up to `end`, of which those from `first` on are scored."""

    start: int
    first: int
    end: int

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
    context, stride = settings.context, settings.stride
    if settings.protocol == "llama.cpp":
        for start in range(0, count - context + 1, context):
            yield Window(start, start + context // 2 + 1, start + context)
        return
    start = 0
    while first < count:
        if settings.protocol == "hf":
            end = min(start + context, count)
            first = max(first, start + 1)
        else:
            # BOS stands where a token would, and cannot predict from the middle of a text.
            end = min(max(first + min(stride, context - has_bos), context + 1), count)
            start = max(0, end - 1 - context)
        if first < end:
            yield Window(start, first, end)
        start, first = start + stride, end
