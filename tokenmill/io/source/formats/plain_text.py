"""Read a text file by lines, by paragraphs or whole."""

from collections.abc import Iterator
from itertools import groupby, islice, repeat
from typing import TextIO

import pyarrow as pa

from tokenmill.io.source.formats.decoding import batched, bounded, newline_lines
from tokenmill.io.source.loose_rows import table_of_columns
from tokenmill.io.source.reading import MAX_ROW_BYTES, PIECE_BYTES, Reading


def read_text(file: TextIO, unit: str, reading: Reading) -> Iterator[pa.Table]:
    rows = _rows(file, unit)
    if unit == "file" and reading.is_peek:
        rows = iter([file.read(reading.piece_bytes)])
    for batch in batched(rows, len, reading.piece_bytes):
        yield table_of_columns({"text": batch}, [None] * len(batch), reading)


def _rows(file: TextIO, unit: str) -> Iterator[str]:
    if unit == "file":
        blocks = iter(lambda: file.read(PIECE_BYTES), "")
        yield bounded("".join(islice(blocks, MAX_ROW_BYTES // PIECE_BYTES)))
    elif unit == "paragraph":
        for is_blank, lines in groupby(newline_lines(file), str.isspace):
            if not is_blank:
                yield bounded("".join(lines)).removesuffix("\n")
    else:  # a blank line is a row too, so that row numbers are line numbers
        yield from map(str.removesuffix, newline_lines(file), repeat("\n"))
