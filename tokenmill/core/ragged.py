"""Rows of different lengths in one flat array, so that no Python code runs for each row.

A single row is a case of its own here and there, so that one query pays for few NumPy calls.
"""

from collections.abc import Iterator, Sequence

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

    @staticmethod
    def of_bytes(rows: Sequence[bytes]) -> "Ragged":
        values = np.frombuffer(b"".join(rows), np.uint8)
        return Ragged.with_lengths(values, list(map(len, rows)))

    @staticmethod
    def repeated(row: np.ndarray, count: int) -> "Ragged":
        return Ragged(row[None].repeat(count, axis=0).ravel(), np.arange(count + 1) * len(row))

    def __len__(self) -> int:
        return len(self.lengths)

    def row(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def rows(self) -> list[np.ndarray]:
        return [self.row(index) for index in range(len(self))]

    def rows_at(self, places: np.ndarray) -> np.ndarray:
        """The distinct rows that hold the values at those places."""
        if not len(places):
            return places
        return np.unique(np.searchsorted(self.offsets, places, "right") - 1)

    def sums(self) -> np.ndarray:
        """With the bits of each row's own `sum`, which starts from a zero."""
        if len(self) == 1:
            return self.values.sum(keepdims=True)
        starts = self.offsets[:-1]
        return np.add.reduceat(np.insert(self.values, starts, 0), starts + np.arange(len(self)))

    def between(self, start: int, stop: int) -> "Ragged":
        """Consecutive rows, without a copy."""
        if stop - start == len(self):
            return self
        offsets = self.offsets[start : stop + 1]
        return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    def take(self, indices: np.ndarray) -> "Ragged":
        return self.gather(self.offsets[indices], self.lengths[indices])

    def subset(self, indices: np.ndarray) -> "Ragged":
        """As `take`, for rising indices, which are most often all of them."""
        return self if len(indices) == len(self) else self.take(indices)

    def cut(self, skipped: np.ndarray | int, lengths: np.ndarray) -> "Ragged":
        """Of each row, that many values after the `skipped` ones."""
        return self.gather(self.offsets[:-1] + skipped, lengths)

    def heads(self, most: np.ndarray | int) -> "Ragged":
        """At most that many values of each row."""
        if (self.lengths <= most).all():
            return self
        return self.cut(0, np.minimum(self.lengths, most))

    def replaced(self, indices: np.ndarray, rows: "Ragged") -> "Ragged":
        """With `rows` in the place of those at the indices."""
        sources = np.arange(len(self))
        sources[indices] = len(self) + np.arange(len(rows))
        return self.followed_by(rows).take(sources)

    def followed_by(self, rows: "Ragged") -> "Ragged":
        values = np.concatenate([self.values, rows.values])
        return Ragged.with_lengths(values, np.concatenate([self.lengths, rows.lengths]))

    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> "Ragged":
        """New rows, from anywhere in `values`."""
        return Ragged.with_lengths(self.values[ranges(starts, lengths)], lengths)


def side_by_side(parts: Sequence[Ragged]) -> Ragged:
    """Row i is each part's row i, one after the other."""
    if len(parts[0]) == 1:
        row = np.concatenate([part.values for part in parts])
        return Ragged.with_lengths(row, [len(row)])
    lengths = np.array([part.lengths for part in parts]).T  # [row, part]
    numbers = np.arange(len(parts), dtype=np.uint8)
    sources = numbers[None].repeat(len(lengths), axis=0).repeat(lengths.ravel())  # [value]
    values = np.empty(len(sources), parts[0].values.dtype)
    for number, part in enumerate(parts):
        if len(part.values):
            values[sources == number] = part.values
    return Ragged.with_lengths(values, lengths.sum(axis=1))


def runs_within(costs: np.ndarray, budget: int, longest: int | None = None) -> Iterator[slice]:
    """Consecutive rows that together cost no more than the budget, or else one row alone."""
    if len(costs) == 1:
        yield slice(0, 1)
        return
    totals = offsets_of(costs)
    start = 0
    while start < len(costs):
        stop = int(np.searchsorted(totals, totals[start] + budget, "right")) - 1
        stop = max(stop, start + 1)
        if longest:
            stop = min(stop, start + longest)
        yield slice(start, stop)
        start = stop


def offsets_of(lengths: np.ndarray | Sequence[int]) -> np.ndarray:
    if len(lengths) == 1:
        return np.array([0, lengths[0]], np.int64)
    offsets = np.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = lengths
    return offsets.cumsum()


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """From each start, that many consecutive numbers, all in one array."""
    if len(starts) == 1:
        return np.arange(starts[0], starts[0] + lengths[0])
    shifts = starts + lengths - lengths.cumsum()
    numbers = shifts.repeat(lengths)
    numbers += np.arange(len(numbers))
    return numbers
