"""The number formats that a job computes in."""

from dataclasses import dataclass
from typing import Any

# Raised by any change that alters a result's bits, so that old and new results are never mixed.
ARITHMETIC_VERSION = 3


@dataclass(frozen=True)
class Arithmetic:
    precision: str  # exact, high, fast, or mixed
    kept_high: tuple[str, ...] = ()  # under mixed: the matrices that stay at 16 bits
    narrowed: tuple[str, ...] = ()  # under fast and mixed: those with 7 bits in half their codes
    # What the check measured against `high`, for the arithmetic that it chose or else for 8 bits.
    accuracy: dict[str, float] | None = None

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> "Arithmetic":
        fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
        return Arithmetic(**fields)
