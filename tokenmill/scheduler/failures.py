"""The errors that end a job whose rows or files have failed."""

from collections.abc import Mapping, Sequence

import pyarrow.compute as pc

from tokenmill.errors import NULL, JobError
from tokenmill.io.output.part_file import Part
from tokenmill.options import Options
from tokenmill.scheduler.inventory import Tally

_FILES_NAMED = 20
# Until its last row is read, a job may have several times the rows that its bytes suggest.
_MARGIN_ON_ROWS = 4
_FEWEST_ROWS_ASSUMED = 100_000


def bad_files(reasons: Mapping[str, str]) -> JobError:
    listed = [reasons[name] for name in sorted(reasons)[:_FILES_NAMED]]
    if len(reasons) > _FILES_NAMED:
        listed.append(f"`tokenmill status` lists the {len(reasons) - _FILES_NAMED:,} others.")
    count = "1 input file is" if len(reasons) == 1 else f"{len(reasons):,} input files are"
    details = " ".join(listed)
    return JobError(
        f"{count} bad, and the rest is computed; mend or --exclude each, then run the same "
        f"command. {details}"
    ).quoting(details)


def read_differently() -> JobError:
    return JobError(
        "An input was not read the same way twice, so some of its parts do not fit together; run "
        "the same command to mend them."
    )


def too_many_errors(failed: int, rows: int, options: Options, detail: str) -> JobError:
    return JobError(
        f"{failed:,} rows failed, more than the {options.allowed_errors(rows):,} allowed "
        f"({detail}); raise --max-errors to resume."
    )


def must_be_too_many(tally: Tally, options: Options) -> bool:
    """Of the failed rows of a job that is not all read. A bad file's must not stop the others."""
    most_rows = max(_MARGIN_ON_ROWS * (tally.estimated_rows or 0), _FEWEST_ROWS_ASSUMED)
    return tally.failed_in_good_units > options.allowed_errors(most_rows)


def too_many_of(tally: Tally, rows: int, parts: Sequence[Part], options: Options) -> JobError:
    first = _first_error([part for part in parts if part.receipt.unit not in tally.bad_units])
    return too_many_errors(tally.failed_in_good_units, rows, options, first).quoting(first)


def check_failed_rows(tally: Tally, parts: Sequence[Part], options: Options) -> None:
    """Once all rows have been read."""
    rows = tally.counts["rows"]
    if tally.failed_in_good_units > options.allowed_errors(rows):
        raise too_many_of(tally, rows, parts, options)
    if rows and tally.counts["failed_rows"] == rows:
        first = _first_error(parts)
        raise JobError(f"No row could be computed ({first}).").quoting(first)


def _first_error(parts: Sequence[Part]) -> str:
    for part in parts:
        if part.receipt.failed_rows == part.receipt.counts.get("null_rows", 0):
            continue
        for table in part.tables(["_file", "_row", "_error"]):
            for row in table.filter(pc.not_equal(table["_error"], NULL)).to_pylist():
                return f"row {row['_row']} of {row['_file'] or 'the input'}: {row['_error']}"
    return NULL
