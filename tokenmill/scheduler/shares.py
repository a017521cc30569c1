"""Divide a plan among the shares of an array, which never speak to each other.

The units lie end to end by their size, and each share has an equal stretch. A unit that lies in
several stretches is read by each of those shares, and its shards are dealt out among them.
"""

import re
import secrets
import time
from collections.abc import Iterator

import numpy as np

from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.store import Store
from tokenmill.io.retry import patience_seconds
from tokenmill.io.stored_json import digest

# Steps of the golden ratio spread any run of shards evenly over a unit's places.
_PLACES = 1 << 16
_GOLDEN_STEP = 40503
_FINISHER = "finisher"


class Share:
    def __init__(self, index: int, count: int, manifest: Manifest) -> None:
        self.index = index
        self.count = count
        sizes = [unit.size + 1 for unit in manifest.units]
        # [unit + 1]: where each starts, on a line on which this share has index to index + 1.
        self._starts = np.append(0, np.cumsum(sizes)) * (count / sum(sizes))

    def _own_places(self, unit: int) -> range:
        start = self._starts[unit]
        length = self._starts[unit + 1] - start
        first = round((self.index - start) / length * _PLACES)
        stop = round((self.index + 1 - start) / length * _PLACES)
        return range(max(first, 0), min(stop, _PLACES))

    def owns(self, unit: int, number: int) -> bool:
        if unit + 1 >= len(self._starts):
            return False
        return number * _GOLDEN_STEP % _PLACES in self._own_places(unit)

    def own_numbers(self, unit: int, numbers: Iterator[int]) -> Iterator[int]:
        if not self._own_places(unit):
            return iter(())
        return (number for number in numbers if self.owns(unit, number))


class Marks:
    """Which shares have ended, and of which plan. Finishing the output clears them."""

    def __init__(self, store: Store, array: tuple[int, int]) -> None:
        self._folder = store.shares
        self._index, self._count = array

    def begin(self) -> None:
        """So that no other share finishes the output while this one runs a second time."""
        for name in self._folder.names():
            if name.startswith(f"{self._index}-of-{self._count}-"):
                (self._folder / name).delete()

    def end(self, manifest: Manifest) -> None:
        (self._folder / f"{self._index}-of-{self._count}-{digest(manifest.unit_ids)}").write(b"")

    def count(self, manifest: Manifest | None = None) -> int:
        """Of the shares that have ended: of that plan, or of any."""
        plan = digest(manifest.unit_ids) if manifest else ""
        mark = re.compile(rf"(\d+)-of-{self._count}-{plan}")
        matches = map(mark.match, self._folder.names())
        return len({match[1] for match in matches if match})


def is_chosen_to_finish(store: Store) -> bool:
    """Of shares that end together where no lock keeps them apart, the last to ask is chosen."""
    token = secrets.token_bytes(16)
    ballot = store.shares / _FINISHER
    ballot.write(token)
    time.sleep(patience_seconds() / (120 if store.folder.is_local else 30))
    try:
        return ballot.read() == token
    except FileNotFoundError:  # another has finished already
        return False
