"""A part: a Parquet file of results, with a ledger before its footer and a receipt inside it.

Parquet's readers follow the footer's offsets, and so never see the ledger.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.io import checksum
from tokenmill.io.arrow_bytes import table_as_bytes, table_from_bytes
from tokenmill.io.location import Location
from tokenmill.io.output.ledger import LINE, Ledger
from tokenmill.io.output.parquet import parquet_writer, write_tables
from tokenmill.io.output.receipt import Receipt
from tokenmill.io.stored_json import from_json, to_json

RECEIPT_KEY = b"tokenmill"


class Part(NamedTuple):
    location: Location
    receipt: Receipt

    def tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """Its results, a row group at a time."""
        with self.location.open() as file:
            parquet = pq.ParquetFile(file, pre_buffer=False)
            for group in range(parquet.num_row_groups):
                table = parquet.read_row_group(group, columns, use_threads=False)
                yield table.replace_schema_metadata()

    def lines(self) -> np.ndarray:
        with self.location.open() as file:
            return read_lines(file, self.receipt)

    def ledger(self) -> Ledger:
        with self.location.open() as file:
            return Ledger(read_lines(file, self.receipt), read_hidden(file, self.receipt))


def write_part(
    file: IO[bytes],
    schema: pa.Schema,
    tables: Iterable[pa.Table],
    records: Callable[[], tuple[Receipt, Ledger]],
    is_synced: bool = False,
    overlap: bool = False,
) -> Receipt:
    """`records` is called when the tables are written. The last two are as in `write_tables`."""
    with parquet_writer(file, schema) as writer:
        write_tables(writer, tables, file if is_synced else None, overlap)
        receipt, ledger = records()
        lines = ledger.lines.tobytes()
        hidden = table_as_bytes(ledger.hidden)
        receipt = msgspec.structs.replace(
            receipt, ledger_bytes=len(lines), hidden_bytes=len(hidden)
        )
        writer.add_key_value_metadata(
            {RECEIPT_KEY: to_json(receipt), checksum.PARQUET_KEY: checksum.BLANK}
        )
    _insert_before_footer(file, lines + hidden)
    checksum.seal_parquet(file)
    return receipt


def _insert_before_footer(file: IO[bytes], data: bytes) -> None:
    start = checksum.footer_start(file)
    file.seek(start)
    footer = file.read()
    file.seek(start)
    file.write(data)
    file.write(footer)
    file.seek(0, os.SEEK_END)


def read_part(location: Location, verify: bool) -> Part | None:
    """None if it is damaged, gone, or of format 1. `verify` reads every byte."""
    try:
        file = location.open()
    except FileNotFoundError:  # a running job has just moved it
        return None
    with file:
        if verify and not checksum.is_sealed(file):
            return None
        try:
            return Part(location, receipt_of(pq.read_metadata(file)))
        except (pa.ArrowException, OSError, KeyError, TypeError, ValueError):
            return None  # Arrow raises OSError for a footer that it cannot parse


def receipt_of(metadata: pq.FileMetaData) -> Receipt:
    return from_json(metadata.metadata[RECEIPT_KEY], Receipt)


def read_lines(file: IO[bytes], receipt: Receipt) -> np.ndarray:
    file.seek(checksum.footer_start(file) - receipt.hidden_bytes - receipt.ledger_bytes)
    return np.frombuffer(file.read(receipt.ledger_bytes), LINE)


def read_hidden(file: IO[bytes], receipt: Receipt) -> pa.Table:
    file.seek(checksum.footer_start(file) - receipt.hidden_bytes)
    return table_from_bytes(file.read(receipt.hidden_bytes))
