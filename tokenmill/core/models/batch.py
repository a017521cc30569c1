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
        # Plain lists, because one short query should not pay for a dozen NumPy calls.
        lengths = [len(sequence.ids) for sequence in sequences]
        self.lengths = np.array(lengths)
        self.longest = max(lengths)
        self.ids = np.concatenate([sequence.ids for sequence in sequences], dtype=np.int64)
        self.positions = np.concatenate([np.arange(length) for length in lengths])
        self.segments = np.zeros(len(self.ids), np.int64)

        spans = []
        bounds = []
        start = 0
        results = 0
        for sequence, length in zip(sequences, lengths, strict=True):
            if sequence.second_segment is not None:
                self.segments[start + sequence.second_segment : start + length] = 1
            wanted = sequence.last - sequence.first
            spans.append((start, length, sequence.first, sequence.last))
            bounds.append((results, results + wanted))
            start += length
            results += wanted

        # [sequence, (start, length, first, last)]: for the last layer, and for the others.
        self.spans = np.array(spans)
        self.whole_spans = self.spans
        # A model returns only the wanted tokens. Sequence s has rows bounds[s, 0]:bounds[s, 1].
        self.bounds = np.array(bounds)
        self.wanted: np.ndarray | None = None  # None if all tokens are
        if results < len(self.ids):
            self.wanted = np.concatenate(
                [np.arange(start + first, start + last) for start, _, first, last in spans]
            )
            self.whole_spans = np.array([(start, length, 0, length) for start, length, *_ in spans])
