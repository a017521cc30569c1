"""Make a job's single file from its parts, and put it in place only if it is whole."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from tokenmill.errors import JobError
from tokenmill.io.output import single_file
from tokenmill.io.output.file_record import FileRecord
from tokenmill.io.output.remainders import write_remainders
from tokenmill.io.output.store import OVERWRITE
from tokenmill.scheduler.driver import Driver


def assemble(driver: Driver, schema: pa.Schema, summary: dict[str, Any]) -> None:
    store = driver.store
    with store.output.committing(scratch=store.folder) as file:
        _write(driver, schema, file)
        remainders = store.new_remainders()
        write_remainders(remainders, store.output, driver.parts(), schema)
        store.check_single_file()  # hours may have passed since the job began
        is_asked_to_replace = store.kind == OVERWRITE and driver.options.overwrite
        aside = None if is_asked_to_replace else store.set_aside_changed_file()
        if aside:
            has_record = store.main.read_file_record() is not None
            state = "was damaged or edited" if has_record else "may have been edited"
            driver.progress.note(f"{store.output} {state}; it is kept as {aside}.")
        # Before the file appears, or a job stopped in between would take it for someone else's.
        record = FileRecord.of(file, driver.options.fill, summary, remainders.base_name)
        store.write_file_record(record)


def _write(driver: Driver, schema: pa.Schema, file: IO[bytes]) -> None:
    name = driver.store.output.name.lower()
    if name.endswith(".parquet"):
        single_file.write_parquet(_tables(driver), file, schema)
    elif name.endswith(".jsonl"):
        single_file.write_json_lines(_tables(driver), file)
    else:
        matrix = driver.job.settings.npy_matrix
        assert matrix
        shape = (driver.tally.counts["rows"], matrix.width)
        tables = _tables(driver, [matrix.column, "_file", "_row", "_error"])
        single_file.write_npy(tables, file, matrix.column, shape, matrix.dtype, driver.options.fill)


def _tables(driver: Driver, columns: list[str] | None = None) -> Iterator[pa.Table]:
    for part in driver.parts():
        try:
            yield from part.tables(columns)
        except FileNotFoundError:
            raise JobError(
                f"A part of {driver.store.output} has gone; run the same command to mend it."
            ) from None
