"""The number formats that a job computes in."""

from dataclasses import dataclass

# Raised by any change that alters a result's bits, so that old and new results are never mixed.
ARITHMETIC_VERSION = 1


@dataclass(frozen=True)
class Arithmetic:
    precision: str  # exact, high, fast, or mixed
    kept_high: tuple[str, ...] = ()  # under mixed: the matrices that stay at 16 bits
    # What `auto` measured against `high`, for the arithmetic that it chose or else for `fast`.
    accuracy: dict[str, float] | None = None
