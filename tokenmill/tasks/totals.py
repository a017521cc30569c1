"""A job's running totals. They are integers, so their sum does not depend on the shards."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

FIXED_POINT = 2**40
_BINS_PER_NAT = 256  # of a histogram of logarithms: each bin is 0.4% wide
_SMALLEST, _WORST_KEPT = 1e-12, 10


@dataclass
class Totals:
    counts: Counter[str] = field(default_factory=Counter)
    worst: list[list[float]] = field(default_factory=list)  # [badness, -row in the whole job]

    def add(self, other: "Totals") -> None:
        self.counts.update(other.counts)
        if other.worst:
            self.worst = heapq.nlargest(_WORST_KEPT, self.worst + other.worst)

    def add_real(self, name: str, values: Iterable[float]) -> None:
        self.counts[name] += sum(round(value * FIXED_POINT) for value in values)

    def real(self, name: str) -> float:
        return self.counts[name] / FIXED_POINT

    def add_to_histogram(self, name: str, values: np.ndarray) -> None:
        bins = np.floor(np.log(np.maximum(values, _SMALLEST)) * _BINS_PER_NAT).astype(int)
        self.counts.update(
            {f"{name}/{bin}": count for bin, count in Counter(bins.tolist()).items()}
        )

    def histogram(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The middle of each occupied bin, in order, and its count."""
        bins = sorted((int(key), count) for key, count in self.under(name).items())
        numbers, counts = np.array(bins, np.int64).reshape(-1, 2).T
        values = np.exp((numbers + 0.5) / _BINS_PER_NAT)
        return np.where(values < 2 * _SMALLEST, 0, values), counts

    def quantiles(self, name: str, shares: Iterable[float]) -> dict[str, float] | None:
        values, counts = self.histogram(name)
        if not len(counts):
            return None
        ranks = counts.cumsum()
        return {
            f"{share:g}": float(values[np.searchsorted(ranks, math.ceil(share * ranks[-1]))])
            for share in shares
        }

    def coarse_histogram(self, name: str, bins: int = 16) -> list[dict[str, Any]]:
        values, counts = self.histogram(name)
        if not len(counts):
            return []
        values = np.maximum(values, _SMALLEST)
        edges = np.geomspace(values[0] / 1.002, values[-1] * 1.002, min(bins, len(values)) + 1)
        found = np.histogram(values, edges, weights=counts)[0]
        return [
            {"from": float(a), "to": float(b), "count": int(n)}
            for a, b, n in zip(edges, edges[1:], found, strict=False)
        ]

    def under(self, name: str) -> dict[str, int]:
        return {
            key[len(name) + 1 :]: count
            for key, count in self.counts.items()
            if key.startswith(name + "/")
        }
