"""The input's columns, as far as the committed parts show them."""

from collections.abc import Sequence

import pyarrow as pa

from tokenmill.io.output.part_file import Part
from tokenmill.io.source.schemas import unify
from tokenmill.io.stored_schema import decode_schema, encode_schema
from tokenmill.scheduler.plan import Plan


class FoundColumns:
    def __init__(self, plan: Plan, parts: Sequence[Part]) -> None:
        self._unit_indices = {unit.id: index for index, unit in enumerate(plan.manifest.units)}
        self._first_places: dict[str, tuple[int, int]] = {}  # of each schema that was found
        self._found: str | None = None
        for part in parts:
            self.add(part)

    def add(self, part: Part) -> None:
        receipt = part.receipt
        place = (self._unit_indices[receipt.unit], receipt.number)
        first_place = self._first_places.get(receipt.found)
        if first_place is None or place < first_place:
            self._first_places[receipt.found] = place
            self._found = None

    def schemas(self) -> list[pa.Schema]:
        """In input order, whatever order they came in."""
        in_order = sorted(self._first_places, key=self._first_places.__getitem__)
        return [decode_schema(text) for text in in_order]

    @property
    def found(self) -> str:
        if self._found is None:
            self._found = encode_schema(unify(self.schemas()))
        return self._found
