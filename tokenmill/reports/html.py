"""Write a job's self-contained HTML report."""

import math
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2

from tokenmill.io.location import Location
from tokenmill.progress import printable
from tokenmill.tasks.base import Task
from tokenmill.tasks.presentation import DARKEST_NATS, Excerpt, Scatter

# Control characters but tabs and line breaks, and those that change the direction of text.
_CONTROLS = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]")


def write_report(
    path: str, summary: Mapping[str, Any], task: Task, excerpts: Sequence[Excerpt]
) -> None:
    """`excerpts` has one for each of the summary's `worst_rows`."""
    shown = task.present(summary)
    source = resources.files("tokenmill").joinpath("data/report.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, finalize=_escaped).from_string(source)
    page = template.render(
        summary=summary,
        shown=shown,
        scatter=_plotted(shown.scatter) if shown.scatter else None,
        worst=list(zip(summary.get("worst_rows", []), excerpts, strict=True)),
        darkest=DARKEST_NATS,
    )
    Location.parse(path).write(page.encode(errors="replace"))


def _escaped(value: Any) -> Any:
    """Text from a corpus must not be able to reorder or hide what the page says."""
    if not isinstance(value, str):
        return value
    return _CONTROLS.sub(lambda match: printable(match[0]), value)


def _plotted(scatter: Scatter) -> dict[str, Any]:
    """The ends of the axes, in megabytes and in loss, and the points as fractions of them."""
    width = _round_up(max(size / 1e6 for _, size, _ in scatter.points))
    height = _round_up(max(loss for _, _, loss in scatter.points))
    points = [(name, size / 1e6 / width, loss / height) for name, size, loss in scatter.points]
    return {"measure": scatter.measure, "width": width, "height": height, "points": points}


def _round_up(value: float) -> float:
    """To the next number with one significant digit."""
    unit = 10.0 ** math.floor(math.log10(value)) if value > 1e-12 else 1e-6
    return unit * (math.floor(value / unit) + 1)
