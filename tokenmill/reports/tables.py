"""A summary's figures as rows of text, for the terminal and the report alike."""

import os
from typing import Any

Summary = dict[str, Any]
Table = list[list[str]]  # the first row is the header


def number(value: float | None, style: str = ",.4f", error: float | None = None) -> str:
    if value is None:
        return "-"
    return format(value, style) + ("" if error is None else f" ± {format(error, style)}")


def size(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count / 1e3:,.1f} kB"


def model_names(summary: Summary) -> list[str]:
    labels = [
        summary["model"],
        *(candidate["model"] for candidate in summary.get("candidates", [])),
    ]
    short = [os.path.basename(label.rstrip("/")) for label in labels]
    return short if len(set(short)) == len(set(labels)) else labels


def _perplexity_cells(figures: Summary) -> list[str]:
    return [
        number(figures["perplexity"], error=figures["stderr"]),
        number(figures["bits_per_byte"]),
        f"{figures['n_scored']:,}",
    ]


def perplexity_table(summary: Summary) -> Table:
    header, row = (
        ["Protocol", "Perplexity", "Bits per byte", "Scored tokens"],
        [summary["protocol"], *_perplexity_cells(summary)],
    )
    for unit in ("word", "byte"):
        if f"{unit}_perplexity" in summary:
            header, row = (
                [*header, f"{unit.title()} perplexity"],
                [*row, number(summary[f"{unit}_perplexity"])],
            )
    return [header, row]


def group_table(summary: Summary) -> Table:
    rows = [
        [name or "(empty)", f"{group['rows']:,}", *_perplexity_cells(group)]
        for name, group in summary["groups"].items()
    ]
    return [["Group", "Rows", "Perplexity", "Bits per byte", "Scored tokens"], *rows]


def candidate_table(summary: Summary) -> Table:
    base, *names = model_names(summary)
    scores = "protocol" in summary
    if scores:
        header = [
            "Perplexity",
            "Ratio",
            "Mean KL",
            "99% KL",
            "99.9% KL",
            "Same top",
            "Mean Δp",
            "RMS Δp",
        ]
    else:
        header = ["Mean cosine", "Worst cosine", "Same neighbours"]
    own = [number(summary["perplexity"], ",.3f", summary["stderr"])] if scores else []
    table = [
        ["Model", "Size", *header],
        [base, size(summary["model_bytes"]), *own, *[""] * (len(header) - len(own))],
    ]
    for name, c in zip(names, summary["candidates"], strict=True):
        if scores:
            tails = c.get("kl_quantiles") or {}
            cells = [
                number(c.get("perplexity"), ",.3f"),
                number(c.get("ratio"), error=c.get("ratio_stderr")),
                *(
                    number(value, ".3g")
                    for value in (c.get("mean_kl"), tails.get("0.99"), tails.get("0.999"))
                ),
                *(
                    number(c.get(key), ".2%")
                    for key in ("top_agreement", "mean_delta_p", "rms_delta_p")
                ),
            ]
        else:
            cells = [
                number(c.get("mean_cosine"), ".6f"),
                number(c.get("worst_cosine"), ".6f"),
                number(c["neighbour_agreement"], ".2%"),
            ]
        table.append([name, size(c["bytes"]), *cells])
    return table
