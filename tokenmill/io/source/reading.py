"""How a job reads its rows: which columns, holding what, from files of which dialect."""

import string
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.io.source.inputs import is_document

UNREADABLE = "\0unreadable"  # a column that readers add: why a row could not be read, or null
TOOLS = "tools"  # the column of the tools that a chat may call
# A reader yields pieces of about this size.
PIECE_ROWS = 16384
PIECE_BYTES = 4 << 20
MAX_ROW_BYTES = 1 << 30
_PEEK_BYTES = 256 << 10


class AmbiguousError(RequestError):
    """A file is sound, but can be read in two ways until an option says which."""


@dataclass(frozen=True)
class Reading:
    column: str | None = None  # None until it is chosen, and under a template
    template: str | None = None
    input_type: str | None = None
    second_column: str | None = None  # the query, or the prompt
    group_column: str | None = None
    text_unit: str = "line"
    documents_by_line: bool = False  # or else the unit "line" leaves each document whole
    header: bool = True
    verbatim: bool = False  # keep a text file's carriage returns and byte order mark
    # As the user gave them. None leaves each to the file.
    format: str | None = None
    delimiter: str | None = None
    quote: str | None = None
    encoding: str | None = None
    keep: tuple[str, ...] | None = None
    is_peek: bool = False  # at the start of a file: pieces are small, and a whole text is cut

    def fingerprint(self) -> dict[str, Any]:
        """A resume compares the kept columns themselves, however they were named."""
        settings = asdict(self)
        del settings["keep"]
        del settings["is_peek"]
        return settings

    @property
    def piece_bytes(self) -> int:
        return _PEEK_BYTES if self.is_peek else PIECE_BYTES

    @property
    def document_unit(self) -> str:
        if self.text_unit == "line" and not self.documents_by_line:
            return "file"
        return self.text_unit

    def unit_of(self, file_name: str) -> str:
        """What a row of that text file is."""
        return self.document_unit if is_document(file_name) else self.text_unit

    @property
    def has_column(self) -> bool:
        return self.column is not None or self.template is not None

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

    @property
    def dotted_names(self) -> list[str]:
        """Those in use that may name a nested field."""
        by_folded: dict[str, str] = {}
        for name in (*self.needed, *(self.keep or ())):
            if "." in name:
                by_folded.setdefault(folded(name), name)
        return list(by_folded.values())

    def computes_on(self, column: str) -> bool:
        return folded(column) in self._computed_on

    def uses(self, column: str) -> bool:
        """Whether the column is computed on, or copied to the output."""
        return self.keep is None or folded(column) in self._kept or self.computes_on(column)

    def wants(self, column: str) -> bool:
        """Whether a piece of a file holds the column. Until one is chosen, any may be."""
        return self.uses(column) or not self.has_column

    @cached_property
    def _computed_on(self) -> set[str]:
        names = self.needed
        if self.input_type == "chat":
            names.append(TOOLS)
        return set(map(folded, names))

    @cached_property
    def _kept(self) -> set[str]:
        return set(map(folded, self.keep or ()))


def from_format_1(fingerprint: dict[str, Any], file_names: Iterable[str]) -> dict[str, Any]:
    """Format 1 cut documents as it did any text, which its fingerprint does not say."""
    by_line = fingerprint.get("text_unit") == "line" and fingerprint.get("format") in (None, "text")
    if by_line and any(map(is_document, file_names)):
        return fingerprint | {"documents_by_line": True}
    return fingerprint


def folded(name: str) -> str:
    return name.strip().casefold()


def match_column(wanted: str, names: Iterable[str]) -> str | None:
    """The column of that name, or else the only one that differs in case or spaces."""
    close = [name for name in names if folded(name) == folded(wanted)]
    if wanted in close:
        return wanted
    return close[0] if len(close) == 1 else None
