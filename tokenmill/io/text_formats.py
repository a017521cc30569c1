"""Read text, JSON Lines and CSV as a stream of Arrow tables.

Files are UTF-8. Invalid bytes arrive here as surrogates, and spoil only their own row.
"""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice
from typing import Any, TextIO, TypeVar

import pyarrow as pa

from tokenmill.io.reading import MAX_ROW_BYTES, PIECE_BYTES, PIECE_ROWS, Reading, match_column
from tokenmill.io.records import table_of_columns, table_of_records

T = TypeVar("T")
_DELIMITERS, _SAMPLE_LINES = ",\t;|", 200
_TITLE_ROWS = 2  # above a single column, where a title looks like any other row
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # a hint that Excel reads


def _lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_ROW_BYTES):
        yield _bounded(line)


def _bounded(text: str) -> str:
    if len(text) >= MAX_ROW_BYTES:
        raise ValueError("a row is over the limit of 1 GiB")
    return text


def _batches(sized: Iterable[tuple[T, int]]) -> Iterator[list[T]]:
    batch, total = [], 0
    for item, size in sized:
        batch.append(item)
        if (total := total + size) >= PIECE_BYTES or len(batch) == PIECE_ROWS:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def read_text(file: TextIO, reading: Reading) -> Iterator[pa.Table]:
    """A blank line is a row too, so that row numbers are line numbers."""
    rows: Iterable[str]
    if reading.text_unit == "file":
        rows = [_bounded("".join(islice(iter(lambda: file.read(MAX_ROW_BYTES >> 6), ""), 64)))]
    elif reading.text_unit == "paragraph":
        groups = groupby(_lines(file), str.isspace)
        rows = (_bounded("".join(lines)).removesuffix("\n") for blank, lines in groups if not blank)
    else:
        rows = (line.removesuffix("\n") for line in _lines(file))
    for batch in _batches((row, len(row)) for row in rows):
        yield table_of_columns({"text": batch}, [None] * len(batch), reading)


def read_json_lines(file: TextIO, reading: Reading) -> Iterator[pa.Table]:
    lines = ((line, len(line)) for line in _lines(file) if not line.isspace())
    for number, batch in enumerate(_batches(lines)):
        if number == 0 and (batch[0].strip() in ("[", "{") or _is_array_of_records(batch[0])):
            raise ValueError(
                "it is one JSON value, not JSON Lines; write one object a line, as `jq "
                "-c '.[]'` does"
            )
        records: list[dict[str, Any]] = []
        errors: list[str | None] = []
        for line in batch:
            try:
                value, error = json.loads(line.removeprefix("\ufeff")), None
            except (ValueError, RecursionError) as problem:
                value, error = {}, f"the line is not valid JSON ({problem})"
            records.append(value if isinstance(value, dict) else {reading.column or "text": value})
            errors.append(error)
        yield table_of_records(records, errors, reading)


def _is_array_of_records(line: str) -> bool:
    return bool(re.match(r"\s*\[\s*\{", line)) and '"role"' not in line[:200]


def read_csv(file: TextIO, reading: Reading, tabs: bool) -> Iterator[pa.Table]:
    """Every cell stays text, so 007 stays 007."""
    csv.field_size_limit(MAX_ROW_BYTES)
    lines = _lines(file)
    sample = next(_batches((line, len(line)) for line in islice(lines, _SAMPLE_LINES)), [])
    delimiters = "\t" + _DELIMITERS if tabs else _DELIMITERS
    if sample and (hint := _SEPARATOR_LINE.fullmatch(sample[0])):
        delimiters, sample = hint[1], sample[1:]
    dialect, skipped, names = _layout(sample, delimiters, reading)
    reader = csv.reader(chain(sample, lines), strict=True, **dialect)
    rows = islice(filter(_is_row, reader), skipped, None)
    try:
        batches = _batches((row, sum(map(len, row))) for row in rows)
        for batch in chain([next(batches, [])], batches) if names else ():
            errors: list[str | None] = [
                f"the row has {len(row)} cells, and the table {len(names)} columns; quote any "
                f"that hold {dialect['delimiter']!r}"
                if any(cell.strip() for cell in row[len(names) :])
                else None
                for row in batch
            ]
            columns = {
                name: [row[i] if i < len(row) else None for row in batch]
                for i, name in enumerate(names)
            }
            yield table_of_columns(columns, errors, reading)
    except csv.Error as error:
        raise ValueError(
            f"a quote is unbalanced at or before line {reader.line_num:,} ({error})"
        ) from None


def _is_row(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells) or cells == [""]  # a lone "" is an empty text


def _layout(
    sample: list[str], delimiters: str, reading: Reading
) -> tuple[dict[str, Any], int, list[str]]:
    """The dialect, how many rows come before the data, and the columns' names."""
    candidates = []
    for delimiter in delimiters:
        dialect: dict[str, Any] = {"delimiter": delimiter}
        if delimiter == "\t" and not _quotes_balance(
            sample
        ):  # tab-separated files often do not quote
            dialect["quoting"] = csv.QUOTE_NONE
        if (
            sample
            and sample[0].count(delimiter + " ") == sample[0].count(delimiter) > 0
            and reading.header
        ):
            dialect["skipinitialspace"] = True
        rows = list(filter(_is_row, csv.reader(sample, **dialect)))
        if not rows:
            continue
        width = Counter(map(len, rows)).most_common(1)[0][0]
        wanted = reading.content_columns or ["text"]
        named = next(
            (
                i
                for i, row in enumerate(rows[:20])
                if all(match_column(name, row) for name in wanted)
            ),
            None,
        )
        full = max(sum(bool(cell.strip()) for cell in row) for row in rows if len(row) == width)
        # Titles above a table fill fewer cells than its header does.
        first = next(
            i
            for i, row in enumerate(rows)
            if len(row) >= width and sum(map(bool, row)) >= min(full, 2)
        )
        by_name = (
            reading.header
            and named is not None
            and (named <= first or (len(rows[named]) == 1 and named <= _TITLE_ROWS))
        )
        top = named if by_name and named is not None else first if reading.header else 0
        width = len(rows[top]) if reading.header else width
        fitting = sum(len(row) == width for row in rows[top:]) / len(rows[top:])
        candidates.append(
            ((by_name, width > 1 and fitting >= 0.8, fitting), dialect, top, rows[top], width)
        )
    if not candidates:
        return {"delimiter": ","}, 0, []
    _, dialect, top, header, width = max(candidates, key=lambda candidate: candidate[0])
    if not reading.header:
        return dialect, 0, [str(position) for position in range(width)]
    names: list[str] = []
    for position, cell in enumerate(header):
        name = cell.strip() or str(position)
        names.append(f"{name}_{position}" if name in names else name)
    return dialect, top + 1, names


def _quotes_balance(sample: list[str]) -> bool:
    try:
        list(csv.reader(io.StringIO("".join(sample), newline=""), delimiter="\t", strict=True))
    except csv.Error as error:
        return "unexpected end" in str(error) and len(sample) == _SAMPLE_LINES
    return True
