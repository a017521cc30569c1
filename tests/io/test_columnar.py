"""Parquet is read in part: some row groups, and the columns in use."""

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.io.source.discovery import find_inputs
from tokenmill.io.source.pieces import read_pieces
from tokenmill.io.source.reading import Reading


def test_a_range_of_row_groups(tmp_path):
    pq.write_table(pa.table({"text": list("abcdefg")}), tmp_path / "a.parquet", row_group_size=2)
    (file,) = find_inputs([tmp_path], []).files
    ((table, fraction),) = read_pieces(file, Reading("text"), range(1, 3))
    assert table["text"].to_pylist() == list("cdef")
    assert fraction == 1
