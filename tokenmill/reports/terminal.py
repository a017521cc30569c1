"""Summaries, as a person reads them in a terminal."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.core.arithmetic import ARITHMETIC_VERSION
from tokenmill.progress import counted, duration, file_size, printable
from tokenmill.reports import unfinished
from tokenmill.reports.columns import aligned
from tokenmill.tasks.presentation import Distribution, Presentation, Table
from tokenmill.tasks.registry import task_class_of

Summary = Mapping[str, Any]

_BAR_WIDTH = 40
_TABLE_ROWS_SHOWN = 40
_SKIPPED_SHOWN = 5


def summary_lines(summary: Summary) -> Iterator[str]:
    if summary.get("dry_run"):
        yield from _estimate(summary)
        return
    if "share" in summary:
        yield from unfinished.share_lines(summary)
        return
    if summary.get("state", "done") != "done":
        yield from unfinished.status_lines(summary)
        return
    shown = task_class_of(summary).present(summary)
    yield from _overview(summary, shown)
    yield from _input(summary)
    if "pending" in summary:
        yield from unfinished.pending_lines(summary["pending"])
    for table in shown.tables:
        yield from _table(table)
    if shown.distribution:
        yield from _distribution(shown.distribution)


def _overview(summary: Summary, shown: Presentation) -> Iterator[str]:
    yield _done(summary)
    yield f"{_precision(summary)}. {shown.beside_precision}".rstrip()
    yield from _reuse(summary)
    yield from _devices(summary)
    yield from _versions(summary)
    yield from unfinished.faults(summary)
    yield from map(printable, shown.notes)


def _reuse(summary: Summary) -> Iterator[str]:
    """An earlier release counted only shards."""
    if summary.get("rows_reused"):
        computed = counted(summary["rows_computed"], "row")
        yield f"Computed {computed}, and reused {summary['rows_reused']:,}."
    elif summary["shards_reused"]:
        yield f"{summary['shards_reused']:,} of {summary['shards']:,} shards were already done."
    if summary.get("changes"):
        yield printable(
            f"The last update added {counted(summary['rows_added'], 'row')} and removed "
            f"{summary['rows_removed']:,}; {summary['changes']} lists them."
        )


def _devices(summary: Summary) -> Iterator[str]:
    devices = summary.get("devices", {})  # which an earlier release did not store
    if devices.keys() - {"cpu"}:
        counts = ", ".join(f"{count:,} on {name}" for name, count in devices.items())
        yield f"Shards by device: {counts}."


def _versions(summary: Summary) -> Iterator[str]:
    """A summary that an earlier release stored has neither key."""
    if summary.get("shards_outdated"):
        yield f"{summary['shards_outdated']:,} shards of an earlier release were computed again."
    versions = summary.get("arithmetic_versions", {})
    if any(int(version) < ARITHMETIC_VERSION for version in versions):
        counts = ", ".join(f"{count:,} of version {name}" for name, count in versions.items())
        yield (
            f"Shards by arithmetic: {counts}. The older ones were audited, and agree with today's "
            "within the precision's error."
        )


def _done(summary: Summary) -> str:
    line = f"Done: {counted(summary['rows'], 'row')}"
    if "chunks" in summary:
        line += f" in {counted(summary['chunks'], 'chunk')}"
    line += f", {summary['tokens']:,} tokens"
    line += f" in {duration(summary['seconds'])}"
    if summary["tokens_per_second"]:
        line += f" ({summary['tokens_per_second']:,.0f} tokens/s while computing)"
    line += "."
    if summary["output"]:
        line += f" Output: {printable(summary['output'])}"
    return line


def _precision(summary: Summary) -> str:
    line = f"Precision: {summary['precision']}"
    accuracy = summary["accuracy"]
    if not accuracy:
        return line
    if "likelihood_kept" in accuracy:
        rise = 1 - accuracy["likelihood_kept"]
        return f"{line} (expected to add {rise:.2%} to the corpus's perplexity; rows vary more)"
    subject = "fast was refused: its" if summary["precision"] == "high" else "its"
    cosine = accuracy["mean_cosine"]
    return f"{line} ({subject} mean cosine with high on built-in texts is {cosine:.5f})"


def _input(summary: Summary) -> Iterator[str]:
    if "input_type" not in summary:
        return
    source = f"the column {summary['column']!r}"
    if summary["template"]:
        source = f"the template {summary['template']!r}"
    line = f"Read {source} as {summary['input_type']}"
    for dialect in summary["dialects"]:
        line += f"; delimiter {dialect['delimiter']!r}, quote {dialect['quote']!r}"
    yield printable(f"{line}.")
    if summary["skipped_files"]:
        yield f"Left out {counted(summary['skipped_files'], 'file')}:"
        shown = summary["skipped"][:_SKIPPED_SHOWN]
        for file in shown:
            yield printable(f"  {file['file']} ({file['reason']})")
        if summary["skipped_files"] > len(shown):
            yield "  and more, which --json lists."


def _table(table: Table) -> Iterator[str]:
    yield ""
    yield from aligned([table.header, *table.rows[:_TABLE_ROWS_SHOWN]])
    if len(table.rows) > _TABLE_ROWS_SHOWN:
        yield f"--json lists all {len(table.rows):,} {table.noun}."


def _distribution(distribution: Distribution) -> Iterator[str]:
    yield from _table(distribution.quantiles)
    yield ""
    bins = distribution.bins
    tallest = max(bin.count for bin in bins)
    labels = [[f"{bin.low:,.1f}", "to", f"{bin.high:,.1f}", f"{bin.count:,}"] for bin in bins]
    for label, bin in zip(aligned(labels, left=0), bins, strict=True):
        bar = "#" * math.ceil(_BAR_WIDTH * bin.count / tallest)
        yield f"{label}  {bar}".rstrip()


def _estimate(summary: Summary) -> Iterator[str]:
    yield (
        f"Estimated from {summary['sampled_rows']:,} rows, at {summary['precision']} precision. "
        "Nothing was written."
    )
    yield from _input(summary)
    hardware = f"{summary['gpus']} GPU(s)" if summary["gpus"] else counted(summary["cores"], "core")
    yield from aligned(
        [
            ["Rows", f"{summary['rows']:,}"],
            ["Tokens", f"{summary['tokens']:,}"],
            ["Rows truncated", f"{summary['truncated_share']:.1%}"],
            ["Rows failed", f"{summary['failed_share']:.1%}"],
            ["Output", file_size(summary["output_bytes"])],
            [f"Time on {hardware}", duration(summary["expected_seconds"])],
        ]
    )
    if summary["shares"]:
        yield f"The time is for {counted(summary['shares'], 'share')}, all running at once."
    if summary["time_is_upper_bound"]:
        yield (
            "These figures are for computing every row. A dry run does not look at the output, so "
            "it cannot tell how many rows would be reused."
        )
    if summary["time_is_nominal"]:
        yield "The time is nominal: no GPU was timed. Run this on a GPU's machine to measure it."
    elif summary["time_is_reading"]:
        yield "That is the time to read the largest file. Split it to use all the workers."
    elif summary["time_is_scaled"]:
        yield "The time is for hardware like this machine's, and leaves out starting the workers."
    if summary["bad_files"]:
        yield "The job would end with an error, since these sampled files are bad:"
        yield from unfinished.bad_files(summary["bad_files"])
