"""Sequences of tokens, packed end to end without padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokenmill.core.ragged import Ragged, ranges


@dataclass(slots=True)
class Sequences:
    """Inputs to a model. The positions from `first` up to `last` of each need a result."""

    tokens: Ragged
    first: np.ndarray  # [sequence]
    last: np.ndarray  # [sequence]
    second_segment: np.ndarray | None = None  # [sequence]: where a pair's second text starts

    @staticmethod
    def whole(tokens: Ragged) -> "Sequences":
        """Every position needs a result."""
        return Sequences(tokens, np.zeros(len(tokens), np.int64), tokens.lengths)

    @staticmethod
    def of(rows: Sequence[np.ndarray]) -> "Sequences":
        """Whole sequences, from an array of ids for each."""
        return Sequences.whole(Ragged.of(rows))

    @property
    def ids(self) -> np.ndarray:
        return self.tokens.values

    @property
    def offsets(self) -> np.ndarray:
        """[sequence + 1]: where each starts in `ids`, and where the last one ends."""
        return self.tokens.offsets

    @property
    def lengths(self) -> np.ndarray:
        return self.tokens.lengths

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, part: slice) -> "Sequences":
        start, stop, step = part.indices(len(self))
        if step != 1:
            return self.take(np.arange(start, stop, step))
        if stop - start == len(self):
            return self
        return self._selected(self.tokens.between(start, max(start, stop)), part)

    def take(self, indices: np.ndarray) -> "Sequences":
        return self._selected(self.tokens.take(indices), indices)

    def subset(self, indices: np.ndarray) -> "Sequences":
        """As `take`, for rising indices, which are most often all of them."""
        return self if len(indices) == len(self) else self.take(indices)

    def _selected(self, tokens: Ragged, which: slice | np.ndarray) -> "Sequences":
        second_segment = None
        if self.second_segment is not None:
            second_segment = self.second_segment[which]
        return Sequences(tokens, self.first[which], self.last[which], second_segment)


class Batch:
    def __init__(self, sequences: Sequences) -> None:
        starts = sequences.offsets[:-1]
        zeros = np.zeros(len(starts), np.int64)
        self.lengths = sequences.lengths
        self.longest = int(self.lengths.max())
        self.ids = sequences.ids.astype(np.int64)
        self.positions = ranges(zeros, self.lengths)
        self.segments = np.zeros(len(self.ids), np.int64)
        if sequences.second_segment is not None:
            self.segments[self.positions >= sequences.second_segment.repeat(self.lengths)] = 1

        # [sequence, (start, length, first, last)]: for the last layer, and for the others.
        self.spans = _columns(starts, self.lengths, sequences.first, sequences.last)
        self.whole_spans = self.spans
        # A model returns only the wanted tokens. Sequence s has rows bounds[s, 0]:bounds[s, 1].
        counts = sequences.last - sequences.first
        ends = counts.cumsum()
        self.bounds = _columns(ends - counts, ends)
        self.wanted: np.ndarray | None = None  # None if all tokens are
        if ends[-1] < len(self.ids):
            self.wanted = ranges(starts + sequences.first, counts)
            self.whole_spans = _columns(starts, self.lengths, zeros, self.lengths)


def _columns(*columns: np.ndarray) -> np.ndarray:
    """As `np.column_stack`, which would cost one short query several times as much."""
    return np.array(columns, np.int64).T.copy()
