"""Rows of different lengths in one flat array, so that no Python code runs for each row."""

from collections.abc import Sequence

import numpy as np


class Ragged:
    """Row i is `values[offsets[i] : offsets[i + 1]]`. The rows cover all of `values`."""

    def __init__(self, values: np.ndarray, offsets: np.ndarray) -> None:
        self.values = values
        self.offsets = offsets  # int64 [row + 1]
        self.lengths = offsets[1:] - offsets[:-1]

    @staticmethod
    def with_lengths(values: np.ndarray, lengths: np.ndarray | Sequence[int]) -> "Ragged":
        return Ragged(values, offsets_of(lengths))

    @staticmethod
    def of(rows: Sequence[np.ndarray]) -> "Ragged":
        """Rows of token ids."""
        values = np.concatenate(rows, dtype=np.int32) if rows else np.zeros(0, np.int32)
        return Ragged.with_lengths(values, [len(row) for row in rows])

    def __len__(self) -> int:
        return len(self.lengths)

    def row(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def rows(self) -> list[np.ndarray]:
        return [self.row(index) for index in range(len(self))]

    def between(self, start: int, stop: int) -> "Ragged":
        """Consecutive rows, without a copy."""
        offsets = self.offsets[start : stop + 1]
        return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    def take(self, indices: np.ndarray) -> "Ragged":
        return self.gather(self.offsets[indices], self.lengths[indices])

    def cut(self, skipped: np.ndarray | int, lengths: np.ndarray) -> "Ragged":
        """Of each row, that many values after the `skipped` ones."""
        return self.gather(self.offsets[:-1] + skipped, lengths)

    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> "Ragged":
        """New rows, from anywhere in `values`."""
        return Ragged.with_lengths(self.values[ranges(starts, lengths)], lengths)


def offsets_of(lengths: np.ndarray | Sequence[int]) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = lengths
    return offsets.cumsum()


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """From each start, that many consecutive numbers, all in one array."""
    shifts = starts + lengths - lengths.cumsum()
    numbers = shifts.repeat(lengths)
    numbers += np.arange(len(numbers))
    return numbers
