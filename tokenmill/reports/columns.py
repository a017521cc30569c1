"""Lay out rows of text in columns."""

from collections.abc import Sequence

from rich.cells import cell_len

from tokenmill.progress import printable


def aligned(rows: Sequence[Sequence[str]], left: int = 1) -> list[str]:
    """The first `left` columns are aligned left, and the others right, by their width on screen.

    rich's own Table would do the same, but importing its console slows every short command.
    """
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for column, cell in enumerate(row):
            padding = " " * (widths[column] - cell_len(cell))
            cells.append(cell + padding if column < left else padding + cell)
        lines.append("  ".join(cells).rstrip())
    return lines
