"""Read CSV and TSV. Every cell stays text, so 007 stays 007.

Where a file can be read in two ways, it is refused with the option that settles it.
"""

import csv
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from statistics import mode
from typing import Any, TextIO

import pyarrow as pa

from tokenmill.io.source.formats.decoding import batched, lines_of
from tokenmill.io.source.loose_rows import nested_columns, table_of_columns
from tokenmill.io.source.nested import first_step
from tokenmill.io.source.reading import (
    MAX_ROW_BYTES,
    PIECE_BYTES,
    AmbiguousError,
    Reading,
    match_column,
)

DIALECT = b"tokenmill.dialect"  # in a schema's metadata: JSON of the delimiter and the quote
_DELIMITERS = ",\t;|"
_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold
_SAMPLE_LINES = 200
_MOST_TITLE_ROWS = 20
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # a hint that Excel reads
_PUNCTUATION = re.compile(r"[,;](\s|$)|(?<=\d),(?=\d)")  # as in prose and in numbers


@dataclass
class _Dialect:
    delimiter: str
    quote: str | None  # a character, "none", or None until the file shows which
    spaced: bool = False  # a space follows each delimiter

    def reader(self, lines: Any, strict: bool = False) -> Any:
        is_literal = self.quote == "none"
        quote = self.quote or '"'
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quotechar=None if is_literal else quote,
            quoting=csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL,
            skipinitialspace=self.spaced,
            strict=strict,
        )


class _Layout:
    """The first lines of a file, as one delimiter splits them."""

    def __init__(self, sample: list[str], delimiter: str, reading: Reading) -> None:
        self.dialect = _Dialect(delimiter, reading.quote)
        self.rows: list[list[str]] = []
        self.last_lines: list[int] = []  # of each row, counting from 1
        reader = self.dialect.reader(sample)
        for row in filter(_is_row, reader):
            self.rows.append(row)
            self.last_lines.append(reader.line_num)
        split_rows = sum(len(row) > 1 for row in self.rows)
        self.splits = split_rows >= max(1, len(self.rows) / 2)
        self.titles = 0
        self.is_named = False
        self.data_start = 0  # in lines
        if reading.header and self.rows:
            self._find_header(reading)
            self.data_start = self.last_lines[self.titles]
            self.splits = self.splits and len(self.rows[self.titles]) > 1

    def _find_header(self, reading: Reading) -> None:
        """A title is narrower than the header, which names the column or is as wide as the data."""
        widths = [_width(row) for row in self.rows]
        wanted = reading.content_columns or ["text"]
        for index, row in enumerate(self.rows[:_MOST_TITLE_ROWS]):
            is_header = all(width < widths[index] for width in widths[:index])
            if index and max(widths[: index + 1]) == 1:  # in one column, all rows look alike
                is_set_apart = self.has_gap_above(index) and not self.rows[0][0].isidentifier()
                is_header = is_set_apart or reading.column is not None
            if is_header and all(first_step(name, row) for name in wanted):
                self.titles = index
                self.is_named = True
                return
        usual_width = max(mode(widths[1:] or widths), mode(widths))
        least = min(2, usual_width)
        self.titles = next(index for index, width in enumerate(widths) if width >= least)

    def has_gap_above(self, index: int) -> bool:
        return self.last_lines[index] - self.last_lines[index - 1] > 1


def _is_row(cells: list[str]) -> bool:
    return any(map(str.strip, cells)) or cells == [""]  # a lone "" is an empty text


def _width(cells: list[str]) -> int:
    """Without the empty cells at the end."""
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=1)


def _choose_layout(sample: list[str], reading: Reading, tabs: bool) -> _Layout:
    if reading.delimiter:
        return _Layout(sample, reading.delimiter, reading)
    layouts = [_Layout(sample, delimiter, reading) for delimiter in _DELIMITERS]
    whole_lines = _Layout(sample, "\t" if tabs else _ONE_COLUMN, reading)
    named = [layout for layout in (whole_lines, *layouts) if layout.is_named]
    if named:
        return named[0]
    if tabs and (whole_lines.splits or not reading.header):
        return whole_lines
    splitting = [layout for layout in layouts if layout.splits]
    if not splitting:
        _refuse_possible_title(whole_lines, reading)
        return whole_lines
    fewest_titles = min(layout.titles for layout in splitting)
    splitting = [layout for layout in splitting if layout.titles == fewest_titles]
    delimiters = [layout.dialect.delimiter for layout in splitting]
    if not reading.header and delimiters[0] not in _PUNCTUATION.sub("", "".join(sample)):
        delimiters.append("none")
    if len(delimiters) > 1:
        choices = " or ".join(map(repr, delimiters))
        raise AmbiguousError(f"its delimiter could be {choices}; say which with --delimiter")
    return splitting[0]


def _refuse_possible_title(layout: _Layout, reading: Reading) -> None:
    """Above a single column, only its words or an empty line tell a title from a header."""
    if not reading.header or reading.column or len(layout.rows) < 2:
        return
    cells = [row[0] for row in layout.rows[:3]]
    is_above_text = match_column("text", cells) and not cells[0].isidentifier()
    if is_above_text or layout.has_gap_above(1):
        raise AmbiguousError(f"{cells[0][:40]!r} may be a title or the header; give --column")


def _column_names(layout: _Layout, reading: Reading) -> list[str]:
    if not reading.header:
        return [str(index) for index in range(mode(map(len, layout.rows)))]
    table = layout.rows[layout.titles :]
    width = max(map(_width, table))  # a delimiter at each line's end adds no column
    header = table[0][:width]
    names: list[str] = []
    for index, cell in enumerate(header):
        name = cell.strip() or str(index)
        name.encode()  # a header in another encoding stops the job
        names.append(f"{name}_{index}" if name in names else name)
    return names


def read_delimited(file: TextIO, reading: Reading, tabs: bool) -> Iterator[pa.Table]:
    csv.field_size_limit(MAX_ROW_BYTES)
    lines = lines_of(file)
    sample = _sample(lines)
    hint = _SEPARATOR_LINE.fullmatch(sample[0]) if sample else None
    if hint:
        sample[0] = "\n"
        layout = _Layout(sample, reading.delimiter or hint[1], reading)
    elif reading.delimiter == "none":
        layout = _Layout(sample, _ONE_COLUMN, reading)
    else:
        layout = _choose_layout(sample, reading, tabs)
    if not layout.rows:
        return
    dialect = layout.dialect
    if reading.header:
        header = sample[layout.data_start - 1]
        delimiters = header.count(dialect.delimiter)
        spaced_delimiters = header.count(dialect.delimiter + " ")
        dialect.spaced = delimiters > 0 and spaced_delimiters == delimiters
        if _has_quoted_cell(header):
            dialect.quote = dialect.quote or '"'
    if dialect.delimiter != "\t":
        dialect.quote = dialect.quote or '"'
    if dialect.spaced:
        layout.rows = list(filter(_is_row, dialect.reader(sample)))

    names = _column_names(layout, reading)
    data = chain(sample[layout.data_start :], lines)
    rows = filter(_is_row, _rows(data, dialect, len(names), layout.data_start))
    batches = batched(rows, lambda row: sum(map(len, row)), reading.piece_bytes)
    yield _table(next(batches, []), names, dialect, reading)  # even a header alone has columns
    for batch in batches:
        yield _table(batch, names, dialect, reading)


def _has_quoted_cell(line: str) -> bool:
    """Of a line whose cells are separated by tabs."""
    return line.startswith('"') or '\t"' in line


def _sample(lines: Iterator[str]) -> list[str]:
    return next(batched(islice(lines, _SAMPLE_LINES), len, PIECE_BYTES), [])


def _rows(lines: Iterator[str], dialect: _Dialect, width: int, done: int) -> Iterator[list[str]]:
    """`done` counts lines. Tab-separated files often do not quote: the first quoted cell tells."""
    if dialect.quote is None:
        for line in lines:
            if _has_quoted_cell(line):
                ahead = [line, *_sample(lines)]
                dialect.quote = _choose_quote(ahead, width, done + 1)
                lines = chain(ahead, lines)
                break
            done += 1
            yield line.rstrip("\r\n").split("\t") if line.strip() else []
    reader = dialect.reader(lines, strict=True)
    try:
        yield from reader
    except csv.Error as error:
        raise ValueError(
            f"a quote is unbalanced at or before line {done + reader.line_num:,} ({error}); "
            "if quotes are part of the text, pass --quote none"
        ) from None


def _choose_quote(lines: list[str], width: int, first_line: int) -> str:
    """Whether quotes enclose cells, or are part of the text ("none")."""
    # A cell that is really quoted, around a tab or a line break, leaves lines of other widths.
    literal_rows = [line.split("\t") for line in lines if '"' in line]
    literal_fits = all(_width(row) <= width <= len(row) for row in literal_rows)
    reader = _Dialect("\t", '"').reader(lines, strict=True)
    cells = []
    quoted_fits = True
    try:
        for row in reader:
            cells += row
    except csv.Error:  # unless the sample merely ends inside a cell
        quoted_fits = len(lines) > _SAMPLE_LINES and reader.line_num == len(lines)
    swallows_rows = any("\n" in cell and "\t" in cell for cell in cells)
    if literal_fits and (swallows_rows or not quoted_fits):
        return "none"
    if any('""' in line for line in lines) or not (literal_fits or swallows_rows):
        return '"'
    raise AmbiguousError(
        f"the quotes in line {first_line:,} may enclose a cell or be part of its text; "
        "pass --quote '\"' or --quote none"
    )


def _table(
    rows: list[list[str]], names: list[str], dialect: _Dialect, reading: Reading
) -> pa.Table:
    errors: list[str | None] = [None] * len(rows)
    for index, row in enumerate(rows):
        if len(row) > len(names) and _width(row) > len(names):
            errors[index] = (
                f"the row has {len(row)} cells, and the table {len(names)} columns; "
                f"quote any that hold {dialect.delimiter!r}"
            )
    steps = [first_step(name, names) for name in reading.dotted_names]
    parents = [step.key for step in steps if step]
    columns = {}
    for index, name in enumerate(names):
        if reading.wants(name) or name in parents:
            columns[name] = [row[index] if index < len(row) else None for row in rows]
    columns |= nested_columns(columns, errors, reading)
    columns = {name: cells for name, cells in columns.items() if reading.wants(name)}
    delimiter = "none" if dialect.delimiter == _ONE_COLUMN else dialect.delimiter
    found = json.dumps({"delimiter": delimiter, "quote": dialect.quote or "none"})
    return table_of_columns(columns, errors, reading).replace_schema_metadata({DIALECT: found})
