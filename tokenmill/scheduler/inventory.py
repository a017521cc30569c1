"""The parts of a job that its output holds, wherever they lie."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import msgspec

from tokenmill.events import EventLogger
from tokenmill.io.location import Location
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.part_file import Part, read_part
from tokenmill.io.output.store import Store
from tokenmill.tasks.error_causes import counts_of_errors

logger = EventLogger(__name__)

_COUNTS_HELD = ("rows", "results", "tokens", "failed_rows", "null_rows", "truncated_rows")


def _held(counts: dict[str, int]) -> dict[str, int]:
    held = {name: counts.get(name, 0) for name in _COUNTS_HELD}
    return held | counts_of_errors(counts)


class UnitParts:
    """Those of one unit, by their shard's number."""

    def __init__(self) -> None:
        self.parts: dict[int, Part] = {}
        self.count: int | None = None  # of its shards, once the last has been committed

    def add(self, part: Part) -> None:
        self.parts[part.receipt.number] = part
        if part.receipt.is_last:
            self.count = part.receipt.number + 1

    def forget(self, part: Part) -> None:
        """Unless a newer one has taken its place."""
        if self.parts.get(part.receipt.number) is part:
            del self.parts[part.receipt.number]

    def in_order(self) -> list[Part]:
        return [self.parts[number] for number in sorted(self.parts)]

    def missing(self) -> Iterator[int]:
        """It has no end until the last shard is known."""
        for number in itertools.count():
            if self.count is not None and number >= self.count:
                return
            if number not in self.parts:
                yield number

    @property
    def is_whole(self) -> bool:
        return next(self.missing(), None) is None

    @property
    def is_spoiled(self) -> bool:
        """Whether a file was bad, or two readers cut the stream differently."""
        parts = self.in_order()
        if any(part.receipt.bad_files for part in parts):
            return True
        for before, after in itertools.pairwise(part.receipt for part in parts):
            are_neighbours = after.number == before.number + 1
            if before.is_last or (are_neighbours and before.end != after.start):
                return True
        return False


class Inventory:
    """Of several parts for one shard, the last that was added counts."""

    def __init__(self) -> None:
        self.all_parts: list[Part] = []
        self._units: dict[str, UnitParts] = {}
        self._schemas: dict[str, str] = {}  # so that equal ones are held once

    @staticmethod
    def of(
        store: Store,
        identity: str,
        verify: bool,
        is_wanted: Callable[[Location], bool] | None = None,
    ) -> "Inventory":
        """`verify` reads every byte, and not only the footers. A pending part is the newer."""
        locations: list[Location] = []
        for home in store.all_homes():
            locations += reversed(home.part_locations())  # so that a stray copy gives way
        if is_wanted:
            locations = list(filter(is_wanted, locations))
        inventory = Inventory()
        parts = store.map(partial(read_part, verify=verify), locations)
        for location, part in zip(locations, parts, strict=True):
            if part is None:
                logger.info("Passing over %s, which is damaged or older", location.base_name)
            elif part.receipt.job == identity:
                inventory.add(part)
        return inventory

    def add(self, part: Part) -> None:
        """Most of a receipt is left out, since there may be a million."""
        receipt = part.receipt
        small = msgspec.structs.replace(
            receipt,
            counts=_held(receipt.counts),
            worst=[],
            settings={},
            found=self._schemas.setdefault(receipt.found, receipt.found),
            kept=self._schemas.setdefault(receipt.kept, receipt.kept),
        )
        self.all_parts.append(Part(part.location, small))
        self.unit(receipt.unit).add(self.all_parts[-1])

    def unit(self, unit_id: str) -> UnitParts:
        return self._units.setdefault(unit_id, UnitParts())

    def parts_of(self, manifest: Manifest) -> list[Part]:
        """In input order. An unfinished job has gaps."""
        return [part for unit in manifest.units for part in self.unit(unit.id).in_order()]

    def is_whole(self, manifest: Manifest) -> bool:
        return all(self.unit(unit.id).is_whole for unit in manifest.units)

    def sizes_done(self) -> dict[str, float]:
        """The bytes of input that each unit's parts cover. A whole one's cover any number."""
        sizes: dict[str, float] = {}
        for unit_id, unit in self._units.items():
            size = sum(part.receipt.size for part in unit.parts.values())
            sizes[unit_id] = math.inf if unit.is_whole else size
        return sizes

    def bad_files(self) -> set[str]:
        return {name for part in self.all_parts for name in part.receipt.bad_files}


class Tally:
    """How far a plan has come. Its rows are not known until all are read."""

    def __init__(self, manifest: Manifest, parts: Sequence[Part] = ()) -> None:
        self.counts: Counter[str] = Counter()
        self.shards = 0
        self.bad_files: dict[str, str] = {}  # the reason, by name
        self.failed_by_unit: Counter[str] = Counter()  # nulls aside
        self.bad_units: set[str] = set()  # whose failed rows may be a bad file's doing
        self._limit = manifest.limit
        self._total_size = sum(unit.size for unit in manifest.units)
        self.size = 0  # of the input that the parts cover
        for part in parts:
            self.add(part)

    def add(self, part: Part) -> None:
        receipt = part.receipt
        self.counts.update(_held(receipt.counts))
        self.shards += 1
        self.bad_files |= receipt.bad_files
        failed = receipt.failed_rows - receipt.counts.get("null_rows", 0)
        if failed:
            self.failed_by_unit[receipt.unit] += failed
        if receipt.bad_files:
            self.bad_units.add(receipt.unit)
        self.size += receipt.size

    @property
    def failed_in_good_units(self) -> int:
        failed = self.counts["failed_rows"] - self.counts["null_rows"]
        return failed - sum(self.failed_by_unit[unit] for unit in self.bad_units)

    @property
    def estimated_rows(self) -> int | None:
        """Of the whole plan. None until a part gives a measure."""
        rows = self.counts["rows"]
        if not rows or not self.size:
            return self._limit
        estimate = max(rows, round(rows * self._total_size / self.size))
        return min(estimate, self._limit or estimate)
