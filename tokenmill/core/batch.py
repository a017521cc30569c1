"""Sequences of tokens, packed end to end without padding."""

from collections.abc import Sequence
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
        spans = np.array([(0, len(s.ids), s.first, s.last) for s in sequences], np.int64)
        lengths, counts = spans[:, 1], spans[:, 3] - spans[:, 2]
        starts = spans[:, 0] = lengths.cumsum() - lengths
        self.spans = spans  # [sequence, (start, length, first, last)]
        self.lengths, self.longest = lengths, int(lengths.max())
        self.ids = np.concatenate([sequence.ids for sequence in sequences], dtype=np.int64)
        self.positions = np.arange(len(self.ids)) - starts.repeat(lengths)
        self.segments = np.zeros_like(self.ids)
        for start, sequence in zip(starts, sequences, strict=True):
            if sequence.second_segment is not None:
                self.segments[start + sequence.second_segment : start + len(sequence.ids)] = 1

        # A model returns only the wanted tokens. Sequence s has rows bounds[s, 0]:bounds[s, 1].
        ends = counts.cumsum()
        self.bounds = np.column_stack([ends - counts, ends])
        self.wanted: np.ndarray | None = None
        self.whole_spans = spans
        if ends[-1] < len(self.ids):
            self.wanted = np.arange(ends[-1]) + (starts + spans[:, 3] - ends).repeat(counts)
            self.whole_spans = np.column_stack([starts, lengths, 0 * lengths, lengths])
