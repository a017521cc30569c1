"""A perplexity job's figures, and how they are shown."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from tokenmill.tasks.perplexity.settings import ScoreSettings
from tokenmill.tasks.presentation import (
    DARKEST_NATS,
    Distribution,
    Histogram,
    Presentation,
    Table,
    number,
)
from tokenmill.tasks.totals import Bin, Totals

_QUANTILES = (0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99)
_LARGEST_EXPONENT = 700
_ROWS_FOR_DISTRIBUTION = 20
_FIGURES_HEADER = ["Perplexity", "Bits per byte", "Scored tokens"]


class Figures(msgspec.Struct, kw_only=True):
    perplexity: float | None
    stderr: float | None
    nll: float
    n_scored: int
    bits_per_byte: float | None


class GroupSummary(Figures, kw_only=True):
    rows: int


class PerplexitySummary(Figures, kw_only=True):
    protocol: str
    context: int
    stride: int
    word_perplexity: float | UnsetType | None = UNSET  # under lm-eval
    byte_perplexity: float | UnsetType | None = UNSET
    quantiles: dict[str, float] | None
    histogram: list[Bin]
    groups: dict[str, GroupSummary] | UnsetType = UNSET


def exp(value: float) -> float:
    return math.exp(min(value, _LARGEST_EXPONENT))


def perplexity_of(nll: float, count: float) -> float | None:
    return exp(nll / count) if count else None


def bits_per_byte(nll: float, size: float | None) -> float | None:
    return nll / size / math.log(2) if size else None


def standard_error(total: float, squares: float, count: int) -> float | None:
    """Of a mean over tokens, which it takes to be independent, as llama-perplexity does."""
    if count <= 1:
        return None
    variance = max(0, squares / count - (total / count) ** 2)
    return math.sqrt(variance / (count - 1))


def squares_behind(figures: Mapping[str, Any]) -> float:
    """The sum of the tokens' squared NLLs that gave a summary's `stderr`."""
    count = figures["n_scored"]
    if count <= 1:
        return float(figures["nll"] ** 2)
    error = figures["stderr"] / figures["perplexity"]
    return float(count * (count - 1) * error**2 + figures["nll"] ** 2 / count)


def summarize_perplexity(
    settings: ScoreSettings, totals: Totals, by_group: bool
) -> PerplexitySummary:
    summary = PerplexitySummary(
        **msgspec.structs.asdict(_figures(totals, "")),
        protocol=settings.protocol,
        context=settings.context,
        stride=settings.stride,
        quantiles=totals.quantiles("perplexity", _QUANTILES),
        histogram=totals.coarse_histogram("perplexity"),
    )
    if settings.protocol == "lm-eval":
        summary.word_perplexity = perplexity_of(summary.nll, totals.counts["words"])
        summary.byte_perplexity = perplexity_of(summary.nll, totals.real("bytes"))
    if by_group:
        groups = {}
        for name, rows in sorted(totals.under("group_rows").items()):
            figures = _figures(totals, f"group/{name}/")
            groups[name] = GroupSummary(**msgspec.structs.asdict(figures), rows=rows)
        summary.groups = groups
    return summary


def _figures(totals: Totals, prefix: str) -> Figures:
    nll = totals.real(prefix + "nll")
    n_scored = int(totals.real(prefix + "n_scored"))
    perplexity = perplexity_of(nll, n_scored)
    error = standard_error(nll, totals.real(prefix + "squares"), n_scored)
    return Figures(
        perplexity=perplexity,
        stderr=perplexity * error if perplexity and error is not None else None,
        nll=nll,
        n_scored=n_scored,
        bits_per_byte=bits_per_byte(nll, totals.real(prefix + "bytes")),
    )


def present_perplexity(whole_summary: Mapping[str, Any]) -> Presentation:
    summary = msgspec.convert(whole_summary, PerplexitySummary)
    shown = present_protocol(summary)
    shown.worst_rows_caption = f"The highest perplexity first. {shading_caption('the model')}"
    shown.tables.append(_corpus_table(summary))
    if summary.groups:
        shown.tables.append(_group_table(summary.groups))
    if summary.histogram:
        shown.histograms.append(Histogram("Perplexity of a row", summary.histogram))
    if summary.quantiles and whole_summary["rows"] >= _ROWS_FOR_DISTRIBUTION:
        shown.distribution = Distribution(_quantile_table(summary.quantiles), summary.histogram)
    return shown


def present_protocol(summary: PerplexitySummary) -> Presentation:
    return Presentation(
        beside_precision=f"Context {summary.context:,}, stride {summary.stride:,}.",
        subtitle=(
            f"{summary.protocol} protocol, context {summary.context}, stride {summary.stride}; "
            f"{summary.n_scored:,} scored tokens"
        ),
    )


def shading_caption(model: str) -> str:
    return (
        f"The darker a token, the more it surprised {model}, up to {DARKEST_NATS} nats. "
        "Point at one for its value."
    )


def _cells(figures: Figures) -> list[str]:
    return [
        number(figures.perplexity, error=figures.stderr),
        number(figures.bits_per_byte),
        f"{figures.n_scored:,}",
    ]


def _corpus_table(summary: PerplexitySummary) -> Table:
    header = ["Protocol", *_FIGURES_HEADER]
    row = [summary.protocol, *_cells(summary)]
    if summary.word_perplexity is not UNSET:
        header += ["Word perplexity", "Byte perplexity"]
        row += [number(summary.word_perplexity), number(summary.byte_perplexity)]
    return Table(header, [row])


def _group_table(groups: dict[str, GroupSummary]) -> Table:
    rows = []
    for name, group in groups.items():
        rows.append([name or "(empty)", f"{group.rows:,}", *_cells(group)])
    return Table(["Group", "Rows", *_FIGURES_HEADER], rows, noun="groups")


def _quantile_table(quantiles: dict[str, float]) -> Table:
    header = ["Share of rows"]
    row = ["Perplexity up to"]
    for fraction, value in quantiles.items():
        header.append(f"{float(fraction):.0%}")
        row.append(f"{value:,.1f}")
    return Table(header, [row])
