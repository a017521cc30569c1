"""What a part's footer says of the part."""

from typing import Any

import msgspec
import pyarrow as pa

from tokenmill.io.source.units import Position
from tokenmill.io.stored_schema import decode_schema

FORMAT_VERSION = 2


class Receipt(msgspec.Struct):
    job: str  # the identity of the computation. Another job never uses the part's results
    unit: str  # the id of the unit whose shard it holds
    number: int  # of that shard
    counts: dict[str, int]
    worst: list[list[float]] = []  # as in `Totals`
    # Of the shard, as it was read.
    start: Position = (0, 0)
    end: Position | None = None
    size: int = 0
    content_hash: str = ""
    bad_files: dict[str, str] = {}
    found: str = ""  # the schema of its input
    kept: str = ""  # the schema that the copied columns were given
    # The ledger lies just before the footer.
    ledger_bytes: int = 0
    hidden_bytes: int = 0
    # The rest says how it was computed, also to a reader who has only this part.
    version: str = ""  # of tokenmill
    settings: dict[str, Any] = {}
    precision: str = ""
    arithmetic_version: int = 0  # the oldest of its rows'
    format: int = FORMAT_VERSION

    def is_of_same_shard(self, other: "Receipt") -> bool:
        return self.unit == other.unit and self.number == other.number and self.kept == other.kept

    def keeps(self, schema: pa.Schema) -> bool:
        return bool(decode_schema(self.kept).equals(schema))

    @property
    def is_last(self) -> bool:
        return self.end is None

    @property
    def rows(self) -> int:
        return self.counts.get("rows", 0)

    @property
    def failed_rows(self) -> int:
        return self.counts.get("failed_rows", 0)
