"""How a job reads its rows: which columns, holding what, from files of which dialect."""

import string
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from tokenmill.errors import RequestError

UNREADABLE = "\0unreadable"  # a column that readers add: why a row could not be read, or null
TOOLS = "tools"  # the column of the tools that a chat may call
# A reader yields pieces of about this size.
PIECE_ROWS = 16384
PIECE_BYTES = 4 << 20
MAX_ROW_BYTES = 1 << 30


@dataclass(frozen=True)
class Reading:
    column: str | None = None  # None until it is chosen, and under a template
    template: str | None = None
    input_type: str | None = None
    second_column: str | None = None  # the query, or the prompt
    group_column: str | None = None
    text_unit: str = "line"
    header: bool = True
    verbatim: bool = False  # keep a text file's carriage returns and byte order mark
    # As the user gave them. None leaves each to the file.
    format: str | None = None
    delimiter: str | None = None
    quote: str | None = None
    encoding: str | None = None
    keep: tuple[str, ...] | None = None

    def fingerprint(self) -> dict[str, Any]:
        """A resume compares the kept columns themselves, however they were named."""
        settings = asdict(self)
        del settings["keep"]
        return settings

    @property
    def template_parts(self) -> list[tuple[str, str | None]]:
        """Each stretch of the template's own text, with the column that follows it."""
        try:
            parts = list(string.Formatter().parse(self.template or ""))
        except ValueError as error:
            raise RequestError(
                f"--template is malformed ({error}); write a brace as {{{{ or }}}}."
            ) from None
        for _, name, style, conversion in parts:
            if style or conversion:
                raise RequestError(f"--template cannot format a value; write only {{{name}}}.")
        return [(text, name) for text, name, _, _ in parts]

    @property
    def content_columns(self) -> list[str]:
        if self.template is None:
            return [self.column] if self.column else []
        names = [name for _, name in self.template_parts if name is not None]
        if not names:
            raise RequestError("--template names no column; write one as {title}.")
        return list(dict.fromkeys(names))

    @property
    def needed(self) -> list[str]:
        others = [name for name in (self.second_column, self.group_column) if name]
        return self.content_columns + others

    def computes_on(self, column: str) -> bool:
        names = self.needed
        if self.input_type == "chat":
            names.append(TOOLS)
        return folded(column) in map(folded, names)

    def uses(self, column: str) -> bool:
        """Whether the column is computed on, or copied to the output."""
        is_kept = self.keep is None or folded(column) in map(folded, self.keep)
        return is_kept or self.computes_on(column)


def folded(name: str) -> str:
    return name.strip().casefold()


def match_column(wanted: str, names: Iterable[str]) -> str | None:
    """The column of that name, or else the only one that differs in case or spaces."""
    close = [name for name in names if folded(name) == folded(wanted)]
    if wanted in close:
        return wanted
    return close[0] if len(close) == 1 else None
