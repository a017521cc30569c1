"""Sequences of tokens, packed end to end without padding."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np


class Tokens(NamedTuple):
    """One input to a model, and the positions from `first` up to `last` that need a result."""

    ids: np.ndarray
    first: int
    last: int
    second_segment: int | None = None  # where a pair's second text starts


class Batch:
    def __init__(self, sequences: Sequence[Tokens]) -> None:
        # Plain lists, because one short query should not pay for a dozen NumPy calls.
        lengths, counts = [len(s.ids) for s in sequences], [s.last - s.first for s in sequences]
        starts, ends = [0, *accumulate(lengths)], [0, *accumulate(counts)]
        placed = list(zip(starts, lengths, sequences, strict=False))
        self.lengths, self.longest = np.array(lengths), max(lengths)
        self.ids = np.concatenate([s.ids for s in sequences], dtype=np.int64)
        self.positions = np.concatenate([np.arange(length) for length in lengths])
        self.segments = np.zeros(starts[-1], np.int64)
        for start, length, s in placed:
            if s.second_segment is not None:
                self.segments[start + s.second_segment : start + length] = 1

        # [sequence, (start, length, first, last)]: for the last layer, and for the others.
        self.spans = self.whole_spans = np.array([(*at, s.first, s.last) for *at, s in placed])
        # A model returns only the wanted tokens. Sequence s has rows bounds[s, 0]:bounds[s, 1].
        self.bounds = np.array(list(pairwise(ends)))
        self.wanted: np.ndarray | None = None
        if counts != lengths:
            self.wanted = np.concatenate([np.arange(s.first, s.last) + at for at, _, s in placed])
            self.whole_spans = np.array([(start, length, 0, length) for start, length, _ in placed])
