"""Make the parts of a finished single file again."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tokenmill.io.location import Location
from tokenmill.io.output import remainders
from tokenmill.io.output.file_record import FileRecord
from tokenmill.io.output.format_1 import OldPlan
from tokenmill.io.output.ledger import LINE, Ledger
from tokenmill.io.output.part_file import Part, read_part
from tokenmill.io.output.read_back import FileReader, NotResultsError, given_back, without_failed
from tokenmill.io.output.receipt import Receipt
from tokenmill.io.output.store import Store
from tokenmill.io.source.inputs import IN_MEMORY
from tokenmill.io.stored_schema import decode_schema, encode_schema
from tokenmill.progress import Progress, printable
from tokenmill.tasks.base import Task
from tokenmill.workers.part import output_schema

_NO_LEDGER = Ledger(np.zeros(0, LINE), pa.table({}))


@dataclass
class Unpacker:
    """It gives no parts of a file that is damaged."""

    store: Store
    owner: str
    task: Task
    folder: Location  # for the parts
    progress: Progress

    def with_remainders(self, record: FileRecord, identity: str) -> list[Part]:
        """With the bits that they had."""
        with suppress(NotResultsError):
            return list(self._with_remainders(record, identity))
        return []

    def of_format_1(self, old: OldPlan) -> list[Part]:
        """They have no ledgers, and nulls for any results that the file lacks."""
        with suppress(NotResultsError):
            return list(self._of_format_1(old))
        return []

    def _with_remainders(self, record: FileRecord, identity: str) -> Iterator[Part]:
        location = self.store.folder / record.remainders
        count = record.summary["shards"]
        schema = remainders.read_schema(location)
        kept = encode_schema(pa.schema(list(schema)[: schema.names.index("_file")]))
        lacking = remainders.lacking_columns(self.store.output, schema)
        in_file = pa.schema([field for field in schema if field.name not in lacking.names])
        reader = self._open(in_file, count)
        for number, (ledger, columns) in enumerate(remainders.read_remainders(location, count)):
            counts = {"rows": len(ledger.lines), "results": int(ledger.lines["results"].sum())}
            receipt = Receipt(identity, "", number, counts, found=kept, kept=kept)
            tables = _beside(reader.take(receipt.rows), columns, schema)
            yield self._commit(receipt, ledger, schema, tables)
        reader.check_end()

    def _of_format_1(self, old: OldPlan) -> Iterator[Part]:
        kept = decode_schema(old.kept)
        schema = output_schema(self.task, kept)
        in_file = given_back(self.store.output, schema)
        pairs = zip(kept, schema.names, strict=False)
        kept_in_file = pa.schema([field for field, name in pairs if name in in_file.names])
        schema = output_schema(self.task, kept_in_file)
        reader = self._open(in_file, len(old.shard_ends))
        for shard in range(len(old.shard_ends)):
            start, stop = old.bounds(shard)
            receipt = old.receipt(shard, {"rows": stop - start})
            receipt.kept = encode_schema(kept_in_file)
            places = pa.table({}) if "_row" in in_file.names else _places(old, shard)
            tables = _beside(reader.take(receipt.rows), places, schema)
            yield self._commit(receipt, _NO_LEDGER, schema, tables)
        reader.check_end()

    def _open(self, in_file: pa.Schema, parts: int) -> FileReader:
        output = self.store.output
        self.progress.begin(f"Reading {printable(output.base_name)}", parts, "parts")
        return FileReader(output, in_file)

    def _commit(
        self, receipt: Receipt, ledger: Ledger, schema: pa.Schema, tables: Iterator[pa.Table]
    ) -> Part:
        location = self.folder / f"unpacked-{receipt.number}.parquet"
        part = read_part(location, verify=True)
        if part:
            for _ in tables:  # the next part's rows follow them
                pass
        else:
            part = self.store.commit_part(
                location, self.owner, schema, tables, lambda: (receipt, ledger)
            )
        self.progress.advance(1)
        return part


def _beside(tables: Iterator[pa.Table], others: pa.Table, schema: pa.Schema) -> Iterator[pa.Table]:
    """The file's columns and the others, as one part's."""
    start = 0
    for table in tables:
        own = others.slice(start, len(table))
        start += len(table)
        columns = []
        for field in schema:
            if field.name in own.column_names:
                columns.append(own[field.name])
            elif field.name not in table.column_names:
                columns.append(pa.nulls(len(table), field.type))
            elif "_error" in own.column_names:
                columns.append(without_failed(table[field.name], own["_error"]))
            else:
                columns.append(table[field.name])
        yield pa.Table.from_arrays(columns, schema=schema)


def _places(old: OldPlan, shard: int) -> pa.Table:
    """`_file` and `_row`, for a shard with one result for each row."""
    names: list[str | None] = []
    numbers: list[int] = []
    for source, _, start, stop in old.ranges_of(shard):
        name = None if source.name == IN_MEMORY else source.name
        names += [name] * (stop - start)
        numbers += range(start, stop)
    return pa.table({"_file": pa.array(names, pa.string()), "_row": pa.array(numbers, pa.int64())})
