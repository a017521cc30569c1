"""The number formats that a job computes in."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

# Raised by any change that alters a result's bits, so that old and new results are never mixed.
ARITHMETIC_VERSION = 3


class Bits(Enum):
    """The weights that some rows of a job are computed with."""

    CHOSEN = auto()  # those that its arithmetic names
    EIGHT = auto()  # the same, but with all 8 bits in narrowed matrices
    SIXTEEN = auto()  # those of `high`
    FLOAT = auto()  # those of `exact`


@dataclass(frozen=True)
class Arithmetic:
    precision: str  # exact, high, fast, or mixed
    kept_high: tuple[str, ...] = ()  # under mixed: the matrices that stay at 16 bits
    narrowed: tuple[str, ...] = ()  # under fast and mixed: those with 7 bits in half their codes
    # What the check measured against `high`, for the arithmetic that it chose or else for 8 bits.
    accuracy: dict[str, float] | None = None
    # Under `auto`, a row gets 16 bits if its count of tokens is outside these limits,
    shortest: int = 0
    longest: int | None = None
    # or if the first `dimensions` of its vector have more cancellation than this. See `Pooled`.
    dimensions: int | None = None
    most_cancellation: float | None = None

    def for_rows_with(self, bits: Bits) -> "Arithmetic":
        if bits is Bits.SIXTEEN:
            return Arithmetic("high")
        if bits is Bits.FLOAT:
            return Arithmetic("exact")
        if bits is Bits.EIGHT:
            return replace(self, narrowed=())
        return self

    @property
    def uses_bytes(self) -> bool:
        return self.precision in ("fast", "mixed")

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> "Arithmetic":
        fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
        return Arithmetic(**fields)
