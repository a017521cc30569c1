"""What a task shows of its summary. `reports` lays it out for a terminal or as HTML."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import UnsetType

from tokenmill.tasks.totals import Bin


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    noun: str = "rows"  # what its rows are, for the note under a table that is cut short


class Histogram(NamedTuple):
    title: str
    bins: list[Bin]


class Distribution(NamedTuple):
    quantiles: Table
    bins: list[Bin]


class Scatter(NamedTuple):
    """Models' sizes against what they lose."""

    measure: str
    points: list[tuple[str, int, float]]  # a name, bytes, and the loss


@dataclass
class Presentation:
    tables: list[Table] = field(default_factory=list)
    # In a terminal only.
    beside_precision: str = ""
    notes: list[str] = field(default_factory=list)
    distribution: Distribution | None = None
    # In the HTML report only.
    subtitle: str = ""
    histograms: list[Histogram] = field(default_factory=list)
    scatter: Scatter | None = None
    worst_rows_caption: str = ""


class Excerpt(NamedTuple):
    """The start of a row, for the HTML report."""

    tokens: list[tuple[str, float | None]]  # stretches of text, each with its NLL if it has one
    is_cut: bool = False


DARKEST_NATS = 12  # an excerpt's shading stops deepening here


def number(value: float | UnsetType | None, style: str = ",.4f", error: Any = None) -> str:
    if not isinstance(value, int | float):
        return "-"
    if not isinstance(error, int | float):
        return format(value, style)
    return f"{value:{style}} ± {error:{style}}"


def limit_note(summary: Mapping[str, Any], dropped_fraction: float | None = None) -> str:
    """For a task that truncates rows at `max_tokens`."""
    note = f"Limit: {summary['max_tokens']:,} tokens, from {summary['max_tokens_from']}."
    if not summary["truncated_rows"]:
        return note
    note += f" {summary['truncated_rows']:,} rows were truncated"
    if dropped_fraction is not None:
        note += f", dropping about {dropped_fraction:.1%} of the text"
    return note + "."
