"""How a job reads its rows: which columns, holding what."""

import string
from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

from tokenmill.errors import RequestError

UNREADABLE = "\0unreadable"  # a column that readers add: why a row could not be read, or null
PIECE_ROWS, PIECE_BYTES = 16384, 4 << 20  # a reader yields pieces of about this size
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

    @property
    def content_columns(self) -> list[str]:
        if self.template is None:
            return [self.column] if self.column else []
        try:
            names = [
                name
                for _, name, _, _ in string.Formatter().parse(self.template)
                if name is not None
            ]
        except ValueError as error:
            raise RequestError(
                f"--template is malformed ({error}); write a brace as {{{{ or }}}}."
            ) from None
        if not names:
            raise RequestError("--template names no column; write one as {title}.")
        return list(dict.fromkeys(names))

    @property
    def needed(self) -> list[str]:
        return [
            *self.content_columns,
            *(name for name in (self.second_column, self.group_column) if name),
        ]


def folded(name: str) -> str:
    return name.strip().casefold()


def match_column(wanted: str, names: Iterable[str]) -> str | None:
    """The column of that name, or else the only one that differs in case or spaces."""
    close = [name for name in names if folded(name) == folded(wanted)]
    return wanted if wanted in close else close[0] if len(close) == 1 else None


def kind_of_column(type: pa.DataType) -> str | None:
    """text, ids or chat; `empty` where the type cannot tell; None for anything else."""
    if type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return "text"
    if pa.types.is_list(type) or pa.types.is_large_list(type) or pa.types.is_fixed_size_list(type):
        item = type.value_type
        if pa.types.is_struct(item):
            return "chat" if {"role", "content"} <= {field.name for field in item} else None
        return "ids" if pa.types.is_integer(item) else "empty" if pa.types.is_null(item) else None
    return "empty" if pa.types.is_null(type) else None
