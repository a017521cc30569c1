"""Take a shard's results from donors: earlier parts of the job that hold the same content."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.core.ragged import offsets_of, ranges
from tokenmill.io.location import Location
from tokenmill.io.output.donor_index import OpenIndex, is_donated
from tokenmill.io.output.ledger import first_results
from tokenmill.io.output.part_file import read_hidden, read_lines, receipt_of
from tokenmill.io.source.hashes import find_hashes
from tokenmill.tasks.results import PARENT, take_results

# The rows of a shuffled corpus lie all over the donors, and reading them would take longer than
# computing them. So a shard reads only about this much of ledgers, and a slice of results.
_LEAST_BYTES_ALLOWED = 256 << 20
_BYTES_READ_IN_A_SECOND = 200e6


class _Donor:
    def __init__(self, location: Location) -> None:
        self._location = location
        with location.open() as file:
            self._metadata = pq.read_metadata(file)
            self._receipt = receipt_of(self._metadata)
            self.lines = read_lines(file, self._receipt)
        groups = [self._metadata.row_group(n) for n in range(self._metadata.num_row_groups)]
        self.group_starts = offsets_of([group.num_rows for group in groups])
        self.group_bytes = np.array([group.total_byte_size for group in groups])
        self._hidden: pa.Table | None = None

    def read_group(self, group: int, columns: list[str]) -> pa.Table:
        """With its hidden columns."""
        with self._location.open() as file:
            if self._hidden is None:
                self._hidden = read_hidden(file, self._receipt)
            parquet = pq.ParquetFile(file, metadata=self._metadata, pre_buffer=False)
            table = parquet.read_row_group(group, columns, use_threads=False)
        hidden = self._hidden.slice(self.group_starts[group], len(table))
        for name in hidden.column_names:
            table = table.append_column(name, hidden[name])
        return table


class _Group(NamedTuple):
    """A donor's row group, and the rows of the shard whose results begin there."""

    donor: int
    number: int
    rows: np.ndarray


class Reuse:
    """Where the donors hold one shard's rows."""

    def __init__(self, hashes: np.ndarray) -> None:
        rows = len(hashes)
        self._hashes = hashes
        self._donors: list[_Donor] = []
        self._donor_of = np.full(rows, -1)
        self._first_result = np.zeros(rows, np.int64)  # in its donor
        self._results = np.zeros(rows, np.int64)
        self.arithmetic_versions = np.zeros(rows, np.int64)
        self._last_group: dict[tuple[int, int], pa.Table] = {}  # neighbouring slices share one

    @property
    def is_reused(self) -> np.ndarray:
        return self._donor_of >= 0

    def search(self, index: OpenIndex, nominal_seconds: float) -> None:
        """The part that holds most rows is asked first, and gives all that it can."""
        holders = index.parts_holding(self._hashes)
        parts, counts = np.unique(holders[holders >= 0], return_counts=True)
        bytes_left = _bytes_allowed(nominal_seconds)
        for part in parts[np.argsort(-counts, kind="stable")].tolist():
            if bytes_left < 0:
                return
            if not self.is_reused[holders == part].all():
                donor = _Donor(index.location(part))
                self._take_from(donor, index.with_failed_rows)
                bytes_left -= donor.lines.nbytes

    def _take_from(self, donor: _Donor, with_failed_rows: bool) -> None:
        usable = np.flatnonzero(is_donated(donor.lines, with_failed_rows))
        missing = np.flatnonzero(~self.is_reused)
        places = find_hashes(self._hashes[missing], donor.lines["hash"][usable])
        rows = missing[places >= 0]
        lines = usable[places[places >= 0]]
        self._donor_of[rows] = len(self._donors)
        self._first_result[rows] = first_results(donor.lines)[lines]
        self._results[rows] = donor.lines["results"][lines]
        self.arithmetic_versions[rows] = donor.lines["arithmetic_version"][lines]
        self._donors.append(donor)

    def give_up_scattered(self, rows: np.ndarray, nominal_seconds: float) -> None:
        """Of a slice's rows, those that cost most to read are computed instead."""
        bytes_left = _bytes_allowed(nominal_seconds)
        for group in sorted(self._groups(rows), key=lambda group: -len(group.rows)):
            if bytes_left < 0:
                self._donor_of[group.rows] = -1
            bytes_left -= self._donors[group.donor].group_bytes[group.number]

    def _groups(self, rows: np.ndarray) -> Iterator[_Group]:
        reused = rows[self._donor_of[rows] >= 0]
        for donor in np.unique(self._donor_of[reused]).tolist():
            own = reused[self._donor_of[reused] == donor]
            starts = self._donors[donor].group_starts
            numbers = np.searchsorted(starts, self._first_result[own], "right") - 1
            for number in np.unique(numbers).tolist():
                yield _Group(donor, number, own[numbers == number])

    def results(self, rows: np.ndarray, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Of those rows that are reused, in no order. PARENT is each one's row of the shard."""
        for group in self._groups(rows):
            starts = self._donors[group.donor].group_starts
            firsts = self._first_result[group.rows]
            counts = self._results[group.rows]
            # A row's chunks may go on in the next groups.
            stop = int(np.searchsorted(starts, (firsts + counts).max()))
            tables = [self._read(group.donor, n, list(columns)) for n in range(group.number, stop)]
            places = ranges(firsts - starts[group.number], counts)
            table = take_results(pa.concat_tables(tables), places)
            yield table.append_column(PARENT, pa.array(group.rows.repeat(counts)))

    def _read(self, donor: int, group: int, columns: list[str]) -> pa.Table:
        key = (donor, group)
        if key not in self._last_group:
            self._last_group = {key: self._donors[donor].read_group(group, columns)}
        return self._last_group[key]


def _bytes_allowed(nominal_seconds: float) -> float:
    return max(_LEAST_BYTES_ALLOWED, nominal_seconds * _BYTES_READ_IN_A_SECOND)
