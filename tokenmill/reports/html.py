"""Write a job's self-contained HTML report."""

import math
import re
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from tokenmill.io.location import Location
from tokenmill.io.source.records import as_text
from tokenmill.progress import printable
from tokenmill.reports.tables import candidate_table, group_table, model_names, perplexity_table
from tokenmill.scheduler.driver import Driver
from tokenmill.scheduler.plan import Plan
from tokenmill.tasks.perplexity.passages import Passage
from tokenmill.tasks.perplexity.task import PerplexityTask
from tokenmill.workers.shard import Shard, ShardRows

_TOKENS_SHOWN, _CHARACTERS_SHOWN = 300, 1200
_DARKEST_NATS = 12
# Control characters but tabs and line breaks, and those that change the direction of text.
_CONTROLS = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]")


def write_report(path: str, summary: dict[str, Any], driver: Driver, plan: Plan) -> None:
    worst = summary.get("worst_rows", [])
    driver.planner.restage(plan.manifest, {row["file"] for row in worst})
    candidates, names = summary.get("candidates", []), model_names(summary)
    measure = "KL divergence of a token" if "protocol" in summary else "1 - cosine of a row"
    histograms = [
        (f"{name}: {measure}", c["histogram"])
        for name, c in zip(names[1:], candidates, strict=True)
        if c.get("histogram")
    ]
    tables = [candidate_table(summary)] if candidates else [perplexity_table(summary)]
    source = resources.files("tokenmill").joinpath("data/report.html").read_text("utf-8")
    page = (
        jinja2.Environment(autoescape=True, finalize=_shown)
        .from_string(source)
        .render(
            summary=summary,
            tables=tables + ([group_table(summary)] if summary.get("groups") else []),
            histograms=histograms
            if candidates
            else [("Perplexity of a row", summary["histogram"])] * bool(summary["histogram"]),
            scatter=_size_against_quality(summary, names) if candidates else None,
            worst=[row | _explain(row["index"], driver, plan) for row in worst],
            darkest=_DARKEST_NATS,
        )
    )
    Location.parse(path).write(page.encode(errors="replace"))


def _shown(value: Any) -> Any:
    """Text from a corpus must not be able to reorder or hide what the page says."""
    if not isinstance(value, str):
        return value
    return _CONTROLS.sub(lambda match: printable(match[0]), value)


def _size_against_quality(summary: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Points as shares of the plot's width and height."""
    losses = [0.0, *(c.get("mean_kl", 1 - c.get("mean_cosine", 1)) for c in summary["candidates"])]
    sizes = [summary["model_bytes"] / 1e6, *(c["bytes"] / 1e6 for c in summary["candidates"])]
    width, height = _round_up(max(sizes)), _round_up(max(losses))
    return {
        "measure": "Mean KL divergence" if "protocol" in summary else "1 - mean cosine",
        "width": width,
        "height": height,
        "points": [
            (name, size / width, loss / height)
            for name, size, loss in zip(names, sizes, losses, strict=True)
        ],
    }


def _round_up(value: float) -> float:
    unit = 10.0 ** math.floor(math.log10(value)) if value > 1e-12 else 1e-6
    return unit * (math.floor(value / unit) + 1)


def _explain(index: int, driver: Driver, plan: Plan) -> dict[str, Any]:
    """The start of a row, decoded again: as text, or as tokens with their surprise."""
    worker = driver.crew.local
    slices = tuple(part for _, part, _ in plan.layout.cover(index, index + 1))
    rows = ShardRows.read(Shard(0, "", index, slices, 0), worker.corpus).rows([0])
    task = worker.task
    if not isinstance(task, PerplexityTask):
        return {"tokens": [((as_text(rows.values[0]) or "")[:_CHARACTERS_SHOWN], None)]}
    passage = task.passages(rows)[0]
    assert isinstance(passage, Passage)
    surprises = task.decode([passage], slice(1))[0][:, 0, 0]
    first = passage.windows[0].first
    shown = range(max(0, first - _TOKENS_SHOWN // 10), first + min(len(surprises), _TOKENS_SHOWN))
    counted = np.ones(len(surprises), bool) if passage.counted is None else passage.counted
    spellings = task.tokenizer.spell(passage.ids[shown.start : shown.stop])
    values = [
        float(surprises[i - first]) if i >= first and counted[i - first] else None for i in shown
    ]
    return {
        "tokens": list(zip(spellings, values, strict=True)),
        "more": shown.stop < len(passage.ids),
    }
