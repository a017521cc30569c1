"""A kept column of any Arrow type reaches each kind of output with its value, or is refused."""

import datetime
import decimal
import json
import random

import pyarrow as pa
import pytest
from support import BERT

import tokenmill
from tokenmill import RequestError
from tokenmill.io.python_values import python_values

NANOSECONDS = pa.duration("ns")
TICK = "0:00:00.000000001"
# A type, a value, and that value in JSON.
CASES = [
    (NANOSECONDS, 86_400 * 10**9 + 1, f"1 day, {TICK}"),
    (pa.duration("s"), 86_400 * 10**12, "1000000000000 days, 0:00:00"),
    (pa.list_(NANOSECONDS), [1, None], [TICK, None]),
    (pa.large_list(pa.list_(NANOSECONDS, 1)), [[1], [None]], [[TICK], [None]]),
    (pa.map_(pa.string(), NANOSECONDS), [("a", 1)], [["a", TICK]]),
    (pa.struct({"t": pa.timestamp("ns")}), {"t": 1}, {"t": "1970-01-01 00:00:00.000000001"}),
    (pa.list_(pa.time64("ns")), [1], ["00:00:00.000000001"]),
    (pa.timestamp("s"), 1, "1970-01-01 00:00:01.000"),
    (pa.time32("s"), 1, "00:00:01.000"),
    (pa.date32(), 3_000_000, "10183-09-21"),
    (pa.date64(), 86_400_000, "1970-01-02"),
    (pa.decimal128(30, 2), decimal.Decimal("1.10"), "1.10"),
    (pa.uint64(), 2**64 - 1, 2**64 - 1),
    (pa.float16(), 0.5, 0.5),
    (pa.list_(pa.float32()), [], []),
    (pa.binary(2), b"\xff\0", "/wA="),
    (pa.uuid(), bytes(16), "00000000-0000-0000-0000-000000000000"),
    (pa.null(), None, None),
]


def test_values_of_every_type_reach_json_lines_and_parquet(tmp_path):
    columns = {str(type): pa.array([value, None], type) for type, value, _ in CASES}
    table = pa.table({"text": ["fig", "owl"]} | columns)
    tokenmill.embed(table, BERT, tmp_path / "v.jsonl")
    first, second = map(json.loads, (tmp_path / "v.jsonl").read_text().splitlines())
    assert [first[name] for name in columns] == [written for _, _, written in CASES]
    assert {second[name] for name in columns} == {None}
    for out in (None, tmp_path / "v.parquet", tmp_path / "folder"):
        found = tokenmill.embed(table, BERT, out).table.select(table.column_names)
        assert found.cast(table.schema) == table


def test_a_type_that_parquet_lacks_is_refused_by_its_column():
    table = pa.table({"text": ["fig"], "span": [pa.MonthDayNano([1, 2, 3])]})
    with pytest.raises(RequestError, match=r"span.*--keep"):
        tokenmill.embed(table, BERT)
    assert tokenmill.embed(table, BERT, keep=["text"]).rows == 1


def test_durations_are_printed_as_python_prints_them():
    chance = random.Random(0)
    ticks = [chance.randint(-999, 999) * 10 ** chance.randrange(12) for _ in range(500)]
    right = [str(datetime.timedelta(microseconds=count)) for count in ticks]
    assert python_values(pa.array(ticks, pa.duration("us"))) == right


def test_other_values_are_as_arrow_gives_them_in_any_slice():
    type = pa.struct({"m": pa.map_(pa.string(), pa.list_(pa.int8(), 2)), "l": pa.list_(pa.int8())})
    rows = [{"m": [("a", [1, 2]), ("b", None)]}, None, {"m": [], "l": [3]}, {"m": [("c", [4, 5])]}]
    array = pa.array(rows, type)
    for start in range(5):
        for length in range(5):
            piece = array.slice(start, length)
            assert python_values(piece) == piece.to_pylist()


def test_a_table_in_memory_is_known_by_its_values(tmp_path):
    def table(last):
        return pa.table({"text": ["fig", "owl"], "took": pa.array([1, last], NANOSECONDS)})

    tokenmill.embed(table(2), BERT, tmp_path)
    in_chunks = pa.concat_tables([table(2)[:1], table(2)[1:]])
    assert tokenmill.embed(in_chunks, BERT, tmp_path).shards_reused == 1
    with pytest.raises(RequestError, match="edited"):
        tokenmill.embed(table(3), BERT, tmp_path)
