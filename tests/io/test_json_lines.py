"""Each line of JSON Lines means what Python's `json` says it means, whichever parser read it."""

import io
import json
import random
import struct
import sys
from contextlib import suppress

import pytest

from tokenmill import RequestError
from tokenmill.io.location import Location
from tokenmill.io.source.formats.json_values import read_json
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.loose_rows import table_of_rows
from tokenmill.io.source.pieces import read_pieces
from tokenmill.io.source.reading import UNREADABLE, Reading

READING = Reading(column="text", input_type="text")
NUMBERS = [
    *("0", "-0", "-0.0", "3", "3.0", "1E2", "1e+2", "0e999", "1e-999", "1e999", "-1e999"),
    *("NaN", "Infinity", "-Infinity", "4.9e-324", "2.2250738585072011e-308", "9007199254740993.0"),
    *("01", "1.", ".5", "+1", "-", "1e", "0x1", "9" * 400, "9" * 5000, "0." + "3" * 900),
    *(str(2**bits + more) for bits in (53, 63, 64) for more in (-1, 0, 1)),
    *(str(more - 2**bits) for bits in (53, 63, 64) for more in (-1, 0, 1)),
]
STRING_PARTS = [
    *("the ferry", "2024-01-02", "2024-01-02T03:04:05Z", "007", "é", "雪", "🚀", "\u2028", "\x7f"),
    *(r"\n", r"\"", r"\/", r"\\", r"\u0000", r"\u00e9", r"\ud83d\ude80", r"\uFFFF"),
    *(r"\ud83d", r"\ude80", r"\ud83d\u0041", r"\x41", r"\u12", "\t", "\x00"),
    "\udcff",  # how a byte that is not UTF-8 arrives
]
KEYS = ["text", "id", "a", "b", "", r"\u0061"]
DAMAGE = ["", ",", '"', "}", "]", " ", "\t", "\r", "\x0c", "\xa0", "\ufeff", "{}", "\\", "\x00"]


def random_number(generator):
    kind = generator.randrange(4)
    if kind == 0:
        return generator.choice(NUMBERS)
    if kind == 1:
        return str(generator.randrange(-(10**21), 10**21) // 10 ** generator.randrange(21))
    if kind == 2:
        return json.dumps(struct.unpack("d", generator.randbytes(8))[0])
    mantissa = f"{generator.randrange(10**22)}.{generator.randrange(999)}"
    return f"{mantissa}e{generator.randint(-350, 300)}"


def random_string(generator):
    return '"' + "".join(generator.choices(STRING_PARTS, k=generator.randrange(3))) + '"'


def random_object(generator, depth):
    """Its keys come in any order, and may repeat."""
    keys = generator.choices(KEYS, k=generator.randrange(4))
    return "{" + ",".join(f'"{key}": {random_value(generator, depth)}' for key in keys) + "}"


def random_value(generator, depth):
    kind = generator.randrange(5 if depth else 3)
    if kind == 0:
        return random_number(generator)
    if kind == 1:
        return random_string(generator)
    if kind == 2:
        return generator.choice(["true", "false", "null"])
    if kind == 3:
        return random_object(generator, depth - 1)
    items = [random_value(generator, depth - 1) for _ in range(generator.randrange(4))]
    return "[" + ", ".join(items) + "]"


def random_line(generator):
    chance = generator.random()
    if chance < 0.05:
        return generator.choice(["", " ", "\t", "\xa0"])
    line = random_value(generator, 2) if chance < 0.15 else random_object(generator, 2)
    if generator.random() < 0.15:
        place = generator.choice([0, generator.randrange(len(line)), len(line)])
        line = line[:place] + generator.choice(DAMAGE) + line[place + generator.randrange(2) :]
    return line


def read_with_python(lines):
    values = []
    errors = []
    for line in lines:
        if line.isspace():
            continue
        try:
            value = json.loads(line.removeprefix("\ufeff"))
            errors.append(None)
        except ValueError as error:
            value = {}
            errors.append(f"the line is not valid JSON ({error})")
        values.append(value)
    return table_of_rows(values, errors, READING)


def read(lines):
    (table,) = read_json(io.StringIO("".join(lines), newline="\n"), READING)
    return table


@pytest.mark.parametrize("seed", range(5))
def test_values_types_and_errors_are_those_of_pythons_parser(seed):
    generator = random.Random(seed)
    for _ in range(300):
        # Few lines, so that columns often keep one type instead of becoming JSON text.
        lines = ['{"text": "first"}\n']
        lines += [random_line(generator) + "\n" for _ in range(generator.choice([1, 2, 30]))]
        found = read(lines)
        expected = read_with_python(lines)
        assert found.schema.equals(expected.schema, check_metadata=True), lines
        # As text, since NaN does not equal itself and -0.0 equals 0.0.
        assert repr(found.to_pylist()) == repr(expected.to_pylist()), lines


def test_a_line_that_is_nested_too_deeply_spoils_only_itself():
    deep = '{"a": ' + "[" * 100_000 + "]" * 100_000 + "}\n"
    table = read(['{"text": "first"}\n', deep, '{"text": "last"}\n'])
    assert table["text"].to_pylist() == ["first", None, "last"]
    assert "not valid JSON" in table[UNREADABLE][1].as_py()


def test_no_depth_of_nesting_ends_in_a_traceback(tmp_path):
    """Near Python's limit, a value may be parsed and then be too deep to write as text."""
    path = tmp_path / "deep.jsonl"
    for depth in range(sys.getrecursionlimit() - 100, sys.getrecursionlimit()):
        size = path.write_text('{"text": "first"}\n{"a": ' + "[" * depth + "]" * depth + "}\n")
        with suppress(RequestError):
            ((table, _),) = read_pieces(InputFile(Location.parse(path), size, 0), READING)
            assert table["text"].to_pylist() == ["first", None]
