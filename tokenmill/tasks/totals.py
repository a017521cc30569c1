"""A job's running totals. They are integers, so their sum does not depend on the shards."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

FIXED_POINT = 2**40
_BINS_PER_NAT = 256  # of a histogram of logarithms: each bin is 0.4% wide
_SMALLEST = 1e-12  # a histogram counts anything less as this, and gives it back as 0
_WORST_KEPT = 10


class Bin(msgspec.Struct, rename={"low": "from", "high": "to"}):
    low: float
    high: float
    count: int


@dataclass
class Totals:
    counts: Counter[str] = field(default_factory=Counter)
    worst: list[list[float]] = field(default_factory=list)  # [badness, -row in a part or job]

    def add(self, other: "Totals") -> None:
        self.counts.update(other.counts)
        if other.worst:
            self.worst = heapq.nlargest(_WORST_KEPT, self.worst + other.worst)

    def note_worst(self, badness: np.ndarray, rows: np.ndarray) -> None:
        """A badness of NaN is left out. Of equal rows, the first is kept."""
        worst = np.argsort(-badness, kind="stable")[:_WORST_KEPT]  # NaN sorts last
        worst = worst[~np.isnan(badness[worst])]
        pairs = zip(badness[worst].tolist(), rows[worst].tolist(), strict=True)
        self.add(Totals(worst=[[bad, -row] for bad, row in pairs]))

    def add_real(self, name: str, values: Sequence[float] | np.ndarray) -> None:
        whole_numbers = np.rint(np.asarray(values, np.float64) * FIXED_POINT)
        self.counts[name] += sum(map(int, whole_numbers.tolist()))  # which may pass 64 bits

    def real(self, name: str) -> float:
        return self.counts[name] / FIXED_POINT

    def add_to_histogram(self, name: str, values: np.ndarray) -> None:
        logarithms = np.log(np.maximum(values, _SMALLEST))
        bins = np.floor(logarithms * _BINS_PER_NAT).astype(int)
        for number, count in Counter(bins.tolist()).items():
            self.counts[f"{name}/{number}"] += count

    def histogram(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The middle of each occupied bin, in order, and its count."""
        bins = sorted((int(key), count) for key, count in self.under(name).items())
        numbers, counts = np.array(bins, np.int64).reshape(-1, 2).T
        values = np.exp((numbers + 0.5) / _BINS_PER_NAT)
        return np.where(values < 2 * _SMALLEST, 0, values), counts

    def quantiles(self, name: str, fractions: Iterable[float]) -> dict[str, float] | None:
        values, counts = self.histogram(name)
        if not len(counts):
            return None
        ranks = counts.cumsum()
        quantiles = {}
        for fraction in fractions:
            rank = math.ceil(fraction * ranks[-1])
            quantiles[f"{fraction:g}"] = float(values[np.searchsorted(ranks, rank)])
        return quantiles

    def coarse_histogram(self, name: str, most_bins: int = 16) -> list[Bin]:
        values, counts = self.histogram(name)
        if not len(counts):
            return []
        values = np.maximum(values, _SMALLEST)
        bins = min(most_bins, len(values))
        edges = np.geomspace(values[0] / 1.002, values[-1] * 1.002, bins + 1)
        heights, _ = np.histogram(values, edges, weights=counts)
        return [Bin(float(edges[i]), float(edges[i + 1]), int(heights[i])) for i in range(bins)]

    def under(self, name: str) -> dict[str, int]:
        """The counts whose keys start with `name/`, by the rest of the key."""
        prefix = name + "/"
        found = {}
        for key, count in self.counts.items():
            if key.startswith(prefix):
                found[key.removeprefix(prefix)] = count
        return found
