"""Lay out rows of text in columns."""

import io
from collections.abc import Sequence

from tokenmill.progress import printable

_NO_WRAPPING = 1 << 30


def aligned(rows: Sequence[Sequence[str]], left: int = 1) -> list[str]:
    """The first `left` columns are aligned left, and the others right, by their width on screen."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    if not rows:
        return []
    table = Table.grid(padding=(0, 2))
    for index in range(len(rows[0])):
        table.add_column(justify="left" if index < left else "right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))  # a Text is never read as markup
    screen = io.StringIO()
    Console(file=screen, width=_NO_WRAPPING, color_system=None, force_jupyter=False).print(table)
    return [line.rstrip() for line in screen.getvalue().splitlines()]
