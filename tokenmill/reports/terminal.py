"""Summaries, as a person reads them in a terminal."""

from collections.abc import Iterator

from tokenmill.progress import duration, printable
from tokenmill.reports import tables
from tokenmill.reports.tables import Summary, Table

_BAR_WIDTH, _GROUPS_SHOWN, _ROWS_FOR_HISTOGRAM = 40, 40, 20
_SKIPPED_SHOWN = 5


def aligned(table: Table, left: int = 1) -> Iterator[str]:
    """The first `left` columns are aligned left, and the others right."""
    table = [[printable(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = (
            cell.ljust(w) if i < left else cell.rjust(w)
            for i, (cell, w) in enumerate(zip(row, widths, strict=True))
        )
        yield "  ".join(cells).rstrip()


def summary_lines(summary: Summary) -> Iterator[str]:
    if summary.get("dry_run"):
        yield from _estimate(summary)
        return
    if summary.get("state", "done") != "done":
        yield (
            f"{summary['state'].title()}: {summary['rows']:,} of "
            f"{summary['rows_total']:,} rows and "
            f"{summary['shards_done']:,} of {summary['shards']:,} shards are done; "
            f"{summary['failed_rows']:,} rows failed."
        )
        return
    yield from _overview(summary)
    yield from _input(summary)
    if pending := summary.get("pending"):
        yield (
            f"An unfinished {pending['kind']} has {pending['rows']:,} of "
            f"{pending['rows_total']:,} rows; its command resumes it."
        )
    if "candidates" in summary:
        yield from ["", *aligned(tables.candidate_table(summary))]
    elif "protocol" in summary:
        yield from ["", *aligned(tables.perplexity_table(summary))]
        if summary.get("groups"):
            yield from ["", *aligned(tables.group_table(summary)[: _GROUPS_SHOWN + 1])]
            if len(summary["groups"]) > _GROUPS_SHOWN:
                yield f"--json lists all {len(summary['groups']):,} groups."
        if summary["rows"] >= _ROWS_FOR_HISTOGRAM and summary["quantiles"]:
            yield from _distribution(summary)


def _overview(summary: Summary) -> Iterator[str]:
    rate = (
        f" ({summary['tokens_per_second']:,.0f} tokens/s while computing)"
        if summary["tokens_per_second"]
        else ""
    )
    place = f" Output: {printable(summary['output'])}" if summary["output"] else ""
    yield (
        f"Done: {summary['rows']:,} rows, {summary['tokens']:,} tokens in "
        f"{duration(summary['seconds'])}{rate}.{place}"
    )
    precision = f"Precision: {summary['precision']}"
    accuracy = summary["accuracy"] or {}
    if "likelihood_kept" in accuracy:
        rise = 1 - accuracy["likelihood_kept"]
        precision += f" (expected to add {rise:.2%} to the corpus's perplexity; rows vary more)"
    elif accuracy:
        subject = "fast was refused: its" if summary["precision"] == "high" else "its"
        cosine = accuracy["mean_cosine"]
        precision += f" ({subject} mean cosine with high on built-in texts is {cosine:.5f})"
    windows = (
        f" Context {summary['context']:,}, stride {summary['stride']:,}."
        if "protocol" in summary
        else ""
    )
    yield f"{precision}.{windows}"
    if summary["shards_reused"]:
        yield f"{summary['shards_reused']:,} of {summary['shards']:,} shards were already done."
    if summary["failed_rows"]:
        yield (
            f"{summary['failed_rows']:,} rows failed, of which {summary['null_rows']:,} were "
            "null; the _error column says why."
        )
    if "max_tokens" in summary:
        limit = f"Limit: {summary['max_tokens']:,} tokens, from {summary['max_tokens_from']}."
        dropped = (
            f", dropping about {summary['dropped_share']:.1%} of the text"
            if "dropped_share" in summary
            else ""
        )
        yield limit + (
            f" {summary['truncated_rows']:,} rows were truncated{dropped}."
            if summary["truncated_rows"]
            else ""
        )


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
        yield f"{summary['skipped_files']:,} files were left out:"
        shown = summary["skipped"][:_SKIPPED_SHOWN]
        yield from (printable(f"  {file['file']} ({file['reason']})") for file in shown)
        if summary["skipped_files"] > len(shown):
            yield "  and more, which --json lists."


def _distribution(summary: Summary) -> Iterator[str]:
    shares, values = zip(*summary["quantiles"].items(), strict=True)
    header = ["Share of rows", *(f"{float(share):.0%}" for share in shares)]
    yield from [
        "",
        *aligned([header, ["Perplexity up to", *(f"{value:,.1f}" for value in values)]]),
        "",
    ]
    bins = summary["histogram"]
    tallest = max(bin["count"] for bin in bins)
    labels = aligned(
        [[f"{bin['from']:,.1f}", "to", f"{bin['to']:,.1f}", f"{bin['count']:,}"] for bin in bins],
        left=0,
    )
    for label, bin in zip(labels, bins, strict=True):
        yield f"{label}  {'#' * -(-_BAR_WIDTH * bin['count'] // tallest)}".rstrip()


def _estimate(summary: Summary) -> Iterator[str]:
    yield (
        f"Estimated from {summary['sampled_rows']:,} rows, at {summary['precision']} precision. "
        "Nothing was written."
    )
    yield from _input(summary)
    yield from aligned(
        [
            ["Rows", f"{summary['rows']:,}"],
            ["Tokens", f"{summary['tokens']:,}"],
            ["Rows truncated", f"{summary['truncated_share']:.1%}"],
            ["Rows failed", f"{summary['failed_share']:.1%}"],
            ["Output", tables.size(summary["output_bytes"])],
            [f"Time on {summary['cores']} cores", duration(summary["expected_seconds"])],
        ]
    )


def inspection_lines(facts: Summary) -> Iterator[str]:
    types = ", ".join(f"{count} {name}" for name, count in facts["tensor_types"].items())
    split = f", split as {facts['pre_tokenizer']}" if facts["pre_tokenizer"] else ""
    rows = [
        ["Model", facts["model"]],
        ["File", f"{facts['path']} ({tables.size(facts['bytes'])})"],
        ["Architecture", f"{facts['architecture']}, {facts['parameters']:,} parameters ({types})"],
        ["Vocabulary", f"{facts['vocabulary']}, {facts['vocabulary_size']:,} tokens{split}"],
    ]
    if "layers" in facts:
        rows.insert(
            3,
            [
                "Shape",
                f"{facts['layers']} layers, width {facts['width']:,}, context "
                f"{facts['context_length']:,}",
            ],
        )
    for edge, label in (("bos", "Start token"), ("eos", "End token")):
        token = (
            "none"
            if facts[f"{edge}_id"] is None
            else f"{facts.get(edge) or ''} ({facts[f'{edge}_id']})"
        )
        rows.append(
            [
                label,
                f"{token}, {'added' if facts[f'add_{edge}'] else 'not added'} (from "
                f"{facts['origins'][f'add_{edge}']})",
            ]
        )
    rows += [
        ["Chat template", "yes" if facts["chat_template"] else "no"],
        ["Prompts", ", ".join(facts["prompts"]) or "none"],
    ]
    yield from aligned(rows, left=2)
    for task, found in facts["tasks"].items():
        if "refused" in found:
            yield from ["", f"{task}: refused. {printable(found['refused'])}"]
        else:
            chosen = [
                [f"  {name}", repr(value), f"from {found['origins'][name]}"]
                for name, value in found["settings"].items()
                if name in found["origins"]
            ]
            yield from ["", f"{task}:", *aligned(chosen, left=3)]
    yield from [
        "",
        *(
            [f"Problem: {printable(problem)}" for problem in facts["problems"]]
            or ["No problems found."]
        ),
    ]
