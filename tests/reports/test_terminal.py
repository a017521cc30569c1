"""Tables in a terminal."""

import unicodedata

from support import BERT, LLAMA

import tokenmill
from tokenmill.reports.columns import aligned


def screen_width(line):
    return sum(2 if unicodedata.east_asian_width(c) == "W" else 1 for c in line)


def test_columns_line_up_for_wide_characters():
    assert aligned([["Group", "Rows"], ["日本語", "1"], ["en", "1,000"]]) == [
        "Group    Rows",
        "日本語      1",
        "en      1,000",
    ]


def test_cells_stay_text_and_are_never_cut():
    cells = ["[bold]x[/bold]", ":smile:", "\x1b[31m\n", " lead", "y" * 500]
    shown = ["[bold]x[/bold]", ":smile:", "\\x1b[31m\\n", " lead", "y" * 500]
    assert aligned([[cell] for cell in cells]) == shown
    assert aligned([]) == []


def test_a_summarys_groups_line_up_and_a_long_table_is_cut():
    groups = [f"{number:02} 言語" if number % 2 else f"{number:02} en" for number in range(45)]
    summary = tokenmill.perplexity({"text": ["an owl"] * 45, "g": groups}, LLAMA, group_by="g")
    lines = str(summary).splitlines()
    header = next(index for index, line in enumerate(lines) if line.startswith("Group"))
    assert len({screen_width(line) for line in lines[header : header + 41]}) == 1
    assert lines[header + 41] == "--json lists all 45 groups."


def test_a_summary_counts_chunks():
    summary = tokenmill.embed(["an owl " * 40, None], BERT, long="chunk", max_tokens=16)
    chunks = len(summary.table["embedding"].drop_null())
    assert f"Done: 2 rows in {chunks} chunks" in str(summary)
