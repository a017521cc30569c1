"""What a part's footer says of the part."""

from typing import Any

import msgspec


class Receipt(msgspec.Struct):
    shard: str  # the identity of the shard that it was computed for
    counts: dict[str, int]
    worst: list[list[float]]  # as in `Totals`
    # The rest says how it was computed, also to a reader who has only this part.
    version: str = ""  # of tokenmill
    settings: dict[str, Any] = {}
    precision: str = ""
    arithmetic_version: int = 0
    format: int = 1

    def __post_init__(self) -> None:
        if self.format == 1:
            self.arithmetic_version = self.settings.get("arithmetic_version", 1)

    @property
    def is_sealed(self) -> bool:
        """Whether the part was written with a checksum."""
        return self.format >= 2
