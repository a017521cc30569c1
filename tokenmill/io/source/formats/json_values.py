"""Read JSON Lines, one JSON array of rows, or objects that each take several lines."""

import io
import json
import re
from collections.abc import Iterator
from itertools import chain, filterfalse
from operator import itemgetter
from typing import Any, TextIO

import msgspec
import pyarrow as pa

from tokenmill.io.source.formats.decoding import batched, bounded, newline_lines
from tokenmill.io.source.kinds import kind_of_value
from tokenmill.io.source.loose_rows import table_of_rows
from tokenmill.io.source.nested import first_step
from tokenmill.io.source.reading import Reading

_BLOCK = 1 << 16
_LONGEST_WORD = 16  # such as -Infinity or an escape, which the end of a block may cut
_SPACE = re.compile(r"\s*")

_Row = tuple[Any, int]  # a value, and its size in characters


def read_json(file: TextIO, reading: Reading) -> Iterator[pa.Table]:
    scanner = _Scanner(file)
    if scanner.next_character() == "[" and not _is_one_row(scanner, reading.column or "text"):
        rows = _array_items(scanner)
    elif scanner.first_line().strip() in ("{", "["):
        rows = _values(scanner)
    else:
        lines = filterfalse(str.isspace, scanner.remaining_lines())
        for some in batched(lines, len, reading.piece_bytes):
            yield _table_of_lines(some, reading)
        return
    for batch in batched(rows, itemgetter(1), reading.piece_bytes):
        yield table_of_rows([value for value, _ in batch], [None] * len(batch), reading)


def _is_one_row(scanner: "_Scanner", column: str) -> bool:
    """Whether the array that opens the file holds a row's ids or messages, and not rows."""
    first = scanner.first_item()
    if isinstance(first, dict) and first_step(column, first):
        return False
    return kind_of_value([first]) in ("ids", "chat")


def _table_of_lines(lines: list[str], reading: Reading) -> pa.Table:
    # pyarrow.json is no use here: it reads strings as timestamps, and integers beside floats as
    # floats, and one bad line spoils its whole block.
    decode_strict_json = msgspec.json.Decoder().decode
    values = []
    errors: list[str | None] = [None] * len(lines)
    for row, line in enumerate(lines):
        try:
            value = decode_strict_json(line)
        except (ValueError, RecursionError, msgspec.DecodeError):
            value, errors[row] = _unusual_line(line)
        values.append(value)
    return table_of_rows(values, errors, reading)


def _unusual_line(line: str) -> tuple[Any, str | None]:
    """Python's parser is slower, but it takes NaN and lone surrogates, and words the errors."""
    try:
        # Files that were joined with `cat` have a byte order mark each.
        return json.loads(line.removeprefix("\ufeff")), None
    except (ValueError, RecursionError) as error:
        return {}, f"the line is not valid JSON ({error})"


def _values(scanner: "_Scanner") -> Iterator[_Row]:
    while scanner.next_character():
        yield scanner.take_value()


def _array_items(scanner: "_Scanner") -> Iterator[_Row]:
    scanner.take("[")
    while scanner.next_character() != "]":
        yield scanner.take_value()
        if scanner.next_character() != "]":
            scanner.take(",")
    scanner.take("]")
    if scanner.next_character():
        raise ValueError("more follows its JSON array; write one array, or one object a line")


class _Scanner:
    """Decodes one value at a time, so that an array of any size needs little memory."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._text = ""
        self._position = 0
        self._lines_before = 0  # that have left `_text`
        self._decoder = json.JSONDecoder()

    def _read_more(self) -> bool:
        self._lines_before += self._text.count("\n", 0, self._position)
        rest = bounded(self._text[self._position :])
        block = self._file.read(max(_BLOCK, len(rest)))
        self._text = rest + block
        self._position = 0
        return bool(block)

    def _after_space(self, position: int) -> int:
        return _SPACE.match(self._text, position).end()  # type: ignore[union-attr]

    def next_character(self) -> str:
        """After any white space. Empty at the end of the file."""
        self._position = self._after_space(self._position)
        while self._position == len(self._text) and self._read_more():
            self._position = self._after_space(0)
        return self._text[self._position : self._position + 1]

    def first_line(self) -> str:
        return self._text[self._position :].partition("\n")[0]

    def first_item(self) -> Any:
        """Of the array that comes next, which stays unread."""
        if self._text.startswith("]", self._after_space(self._position + 1)):
            return None
        return self._decode(skipped=1)[0]

    def remaining_lines(self) -> Iterator[str]:
        held = io.StringIO(self._text[self._position :], newline="\n").readlines()
        lines = newline_lines(self._file)
        if held and not held[-1].endswith("\n"):
            held[-1] += next(lines, "")
        return chain(iter(held), lines)

    def take(self, character: str) -> None:
        if self.next_character() != character:
            raise self._invalid(f"Expecting {character!r}", self._position)
        self._position += 1

    def take_value(self) -> _Row:
        value, end = self._decode()
        size = end - self._position
        self._position = end
        return value, size

    def _decode(self, skipped: int = 0) -> tuple[Any, int]:
        """The next value and its end, reading on until all of it is in hand."""
        has_more = True
        while True:
            start = self._after_space(self._position + skipped)
            near_end = len(self._text) - _LONGEST_WORD
            try:
                value, end = self._decoder.raw_decode(self._text, start)
                if end < near_end or not has_more:
                    return value, end
            except json.JSONDecodeError as error:
                is_cut = error.pos >= near_end or error.msg.startswith("Unterminated string")
                if not (is_cut and has_more):
                    raise self._invalid(error.msg, error.pos) from None
            except RecursionError:
                raise self._invalid("Nested too deeply", start) from None
            has_more = self._read_more()

    def _invalid(self, problem: str, position: int) -> ValueError:
        line = self._lines_before + self._text.count("\n", 0, position) + 1
        return ValueError(f"line {line:,} is not valid JSON ({problem})")
