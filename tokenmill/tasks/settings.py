"""What every task's settings tell the planner, which has no model to ask."""

from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, fields
from typing import Any, NamedTuple

from tokenmill.io.source.units import Sizing

NO_LIMIT = 1 << 60


class NpyMatrix(NamedTuple):
    """The result column that a .npy output holds."""

    column: str
    width: int
    dtype: str  # as NumPy names it


class Estimation(NamedTuple):
    """How a dry run times a sample of rows in place of the job."""

    settings: "Settings"  # under which rows are computed one by one
    reads_per_token: float = 1.0  # by the real job, for each read under those settings
    most_tokens: int | None = None  # after which the real job stops
    longest_text: int | None = None  # characters of a sampled row that are timed


@dataclass(frozen=True)
class Settings:
    """What a task computes, resolved from its options and its model.

    A field with a default stays out of the fingerprint while it has that value. So give a new
    field the default that does what was done before it, and never change a default.
    """

    @property
    def sizing(self) -> Sizing:
        return Sizing(most_tokens=NO_LIMIT, long_tokens=NO_LIMIT)

    @property
    def joined(self) -> bool:
        """Whether shards cover the rows that `Task.join` makes of the whole corpus."""
        return False

    @property
    def chunked(self) -> bool:
        """Whether a row may have several results, each with its text in CHUNK_TEXT."""
        return False

    @property
    def window_tokens(self) -> int:
        """The least work in one of a long row's sections; 0 if no row is cut into sections."""
        return 0

    @property
    def npy_matrix(self) -> NpyMatrix | None:
        return None

    def estimation(self) -> Estimation:
        return Estimation(self)

    def fingerprint(self) -> dict[str, Any]:
        """All that decides a result, under the names of the options that set it."""
        return asdict(self)

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """What it means for a name to be missing from a stored fingerprint."""
        return {field.name: field.default for field in fields(cls) if field.default is not MISSING}

    @classmethod
    def restored_options(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The options that give a loaded model the settings in a stored fingerprint."""
        return dict(stored)
