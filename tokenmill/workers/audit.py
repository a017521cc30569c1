"""Make a donor of a part that an earlier release stored, with the rows whose results still stand.

Every row is tokenized again, which is cheap, and only a few are computed.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.io.location import Location
from tokenmill.io.output.donor_index import NEVER_DONATED
from tokenmill.io.output.ledger import LINE, Ledger
from tokenmill.io.output.part_file import Part, read_part
from tokenmill.io.output.read_back import READ_ERRORS, NotResultsError, row_starts, without_failed
from tokenmill.io.output.receipt import Receipt
from tokenmill.io.output.store import Store
from tokenmill.io.source.loose_rows import as_text
from tokenmill.io.stored_schema import decode_schema
from tokenmill.tasks.base import Task
from tokenmill.tasks.results import PARENT, flattened, hidden_columns, numbers
from tokenmill.tasks.totals import Totals
from tokenmill.workers.older_rows import UNKNOWN, KeptRows, StagedRows
from tokenmill.workers.part import is_sampled, output_schema
from tokenmill.workers.rows import ShardRows

_ROWS_SAMPLED = 4
_FIRST_VERSION_WITH_TOOLS = 3  # before it, a chat's tools and tool calls were rendered otherwise

# The counts in a donor's receipt that say what its audit found.
UNKNOWN_ROWS = "unknown_rows"  # whose content is in neither the part nor an unchanged input
RECOUNTED_ROWS = "recounted_rows"  # that have another count of tokens today
DIFFERING_SAMPLES = "differing_samples"  # whose results differ by more than the precision's error
OUTDATED_ROWS = "outdated_rows"  # whose results were good, and are not donated for any such cause


class Adoption(NamedTuple):
    """What the audits of all an output's parts have in common."""

    store: Store
    owner: str
    identity: str  # of the job that takes the donors
    listing: str  # a hash of its inputs' names and dates
    rows: KeptRows | StagedRows
    totals: Totals  # of the older job, as far as they are known
    sample_every: int
    longest_sampled: int  # in tokens
    is_npy: bool  # then parts of format 1 have only vectors


class _Slice(NamedTuple):
    """Rows that are audited together."""

    source: ShardRows
    rows: np.ndarray  # of the source
    stored: pa.Table  # [result]
    parents: np.ndarray  # [result]: its place among the rows
    starts: np.ndarray  # [row]: its first result

    @staticmethod
    def of(source: ShardRows, run: range, stored: pa.Table, starts: np.ndarray) -> "_Slice":
        """`stored` and `starts` are of all the source's rows."""
        bounds = np.append(starts, len(stored))[run.start : run.stop + 1]
        parents = np.arange(len(run)).repeat(np.diff(bounds))
        results = stored.slice(bounds[0], len(parents))
        return _Slice(source, np.array(run), results, parents, bounds[:-1] - bounds[0])


class Audit:
    def __init__(self, task: Task, part: Part, adoption: Adoption) -> None:
        self._task = task
        self._part = part
        self._adoption = adoption
        self._kept = decode_schema(part.receipt.kept)
        self._schema = output_schema(task, self._kept)
        self._older = part.ledger() if part.receipt.format > 1 else None
        self._has_only_vectors = adoption.is_npy and self._older is None
        self._counts: Counter[str] = Counter()
        self._lines = [np.zeros(0, LINE)]
        self._hidden: list[pa.Table] = []
        self._rows_with_results = 0  # whose content is known
        # The sample takes the first good row from each of these on.
        self._wanted = np.linspace(0, part.receipt.rows - 1, _ROWS_SAMPLED).astype(int)

    def commit(self, location: Location) -> Part | None:
        """None if the older part is damaged. Another share of an array may commit it first."""
        adoption = self._adoption
        if not read_part(location, verify=True):
            with suppress(NotResultsError):
                return adoption.store.commit_part(
                    location, adoption.owner, self._schema, self._tables(), self._records
                )
        return read_part(location, verify=True)

    def _records(self) -> tuple[Receipt, Ledger]:
        counts = self._counts
        if counts["rows"] != self._part.receipt.rows:
            raise NotResultsError
        lines = np.concatenate(self._lines)
        if counts[RECOUNTED_ROWS] or counts[DIFFERING_SAMPLES]:
            lines["arithmetic_version"] = NEVER_DONATED
            counts[OUTDATED_ROWS] = self._rows_with_results
        older = self._part.receipt
        receipt = Receipt(
            job=self._adoption.identity,
            unit=self._adoption.listing,
            number=older.number,
            counts=dict(counts),
            kept=older.kept,
        )
        if self._older:
            return receipt, Ledger(lines, self._older.hidden)
        return receipt, Ledger(lines, pa.concat_tables(self._hidden or [pa.table({})]))

    def _tables(self) -> Iterator[pa.Table]:
        for stored in self._stored_tables():
            starts = row_starts(stored)
            source = self._adoption.rows.read(self._task, self._kept, stored, starts)
            runs = source.slices(self._task, 0, len(source))
            tables = [self._audit(_Slice.of(source, run, stored, starts)) for run in runs]
            yield pa.concat_tables(tables)

    def _stored_tables(self) -> Iterator[pa.Table]:
        """No row's chunks lie in two row groups."""
        try:
            for table in filter(len, self._part.tables()):
                table.validate(full=True)
                # Parquet gives seconds back as milliseconds.
                yield table.cast(self._schema)
        except READ_ERRORS as error:
            raise NotResultsError from error

    def _audit(self, some: _Slice) -> pa.Table:
        """Note the rows in the ledger, and give their results as the donor has them."""
        task = self._task
        prepared = task.prepare(some.source.rows(some.rows))
        today, has_as_many = _side_by_side(task.outline(prepared), some)
        if self._has_only_vectors:
            some = some._replace(stored=_completed(some.stored, today))
        lines = self._lines_of(some)
        errors = _errors(some.stored, some.starts)
        errors_today = _errors(today, some.starts)
        is_known = (errors_today != UNKNOWN) & (lines["hash"] == some.source.hashes[some.rows])
        stands = is_known & (errors == errors_today) & ~self._has_older_tools(some, lines)
        is_good = stands & ~lines["failed"]

        n_tokens = np.add.reduceat(np.nan_to_num(numbers(some.stored["n_tokens"])), some.starts)
        is_recounted = is_good & ~(has_as_many & (n_tokens == prepared.n_tokens))
        is_incomplete = is_good & self._lacks_a_value(some)
        self._compare_sample(some, is_good & ~is_incomplete, task.fragile_rows(prepared))

        has_result = is_known & ~lines["failed"]
        self._rows_with_results += int(has_result.sum())
        counts = self._counts
        counts["rows"] += len(lines)
        counts["results"] += len(some.stored)
        counts["tokens"] += int(prepared.n_tokens.sum())
        counts[UNKNOWN_ROWS] += int(np.count_nonzero(~is_known))
        counts[RECOUNTED_ROWS] += int(is_recounted.sum())
        counts[OUTDATED_ROWS] += int(np.count_nonzero(has_result & ~stands))
        lines["arithmetic_version"][~stands | is_incomplete] = NEVER_DONATED
        self._lines.append(lines)
        if not self._older:
            self._hidden.append(self._hidden_columns(some, today))
        return some.stored

    def _lines_of(self, some: _Slice) -> np.ndarray:
        if self._older:
            first_row = self._counts["rows"]
            return self._older.lines[first_row : first_row + len(some.rows)].copy()
        lines = np.zeros(len(some.rows), LINE)
        lines["hash"] = some.source.hashes[some.rows]
        lines["results"] = np.bincount(some.parents)
        lines["failed"] = some.stored["_error"].take(some.starts).is_valid().to_numpy()
        lines["arithmetic_version"] = self._part.receipt.arithmetic_version
        return lines

    def _hidden_columns(self, some: _Slice, today: pa.Table) -> pa.Table:
        results = some.stored
        for name in hidden_columns(today):
            results = results.append_column(name, today[name])
        groups = None
        if some.source.groups is not None:
            values = some.source.groups.take(some.rows[some.parents])
            groups = [as_text(value) or "" for value in values]
        results = self._task.with_estimates(results, self._adoption.totals, groups)
        return results.select(hidden_columns(today)).combine_chunks()

    # Rows that are computed again, whatever the others show

    def _has_older_tools(self, some: _Slice, lines: np.ndarray) -> np.ndarray:
        """[row]. Such a chat's tokens can have changed at an equal count."""
        if self._task.reading.input_type != "chat":
            return np.zeros(len(lines), bool)
        has_more = list(map(_has_more_than_text, some.source.rows(some.rows).values))
        return (lines["arithmetic_version"] < _FIRST_VERSION_WITH_TOOLS) & has_more

    def _lacks_a_value(self, some: _Slice) -> np.ndarray:
        """[row]: whether its stored result is not all that today's would be."""
        task = self._task
        matrix = task.settings.npy_matrix
        if self._has_only_vectors and matrix:  # a row that failed may have the value of --fill
            column = some.stored[matrix.column]
            vectors = flattened(column).reshape(-1, matrix.width)
            is_filled = column.is_valid().to_numpy().copy()
            is_filled[is_filled] = np.isnan(vectors[:, 0]) | (vectors == vectors[:, :1]).all(axis=1)
            return is_filled
        if task.sampled_column:  # format 1 chose other rows for it
            is_wanted = is_sampled(some.source.hashes[some.rows], self._adoption.sample_every)
            return is_wanted & some.stored[task.sampled_column].is_null().to_numpy()
        return np.zeros(len(some.rows), bool)

    # The sample

    def _compare_sample(self, some: _Slice, is_good: np.ndarray, fragile: list[int]) -> None:
        """A row so long that several workers would compute it is judged by its tokens alone."""
        is_short = some.source.costs(self._task)[some.rows] <= self._adoption.longest_sampled
        candidates = np.flatnonzero(is_good & is_short)
        places = np.searchsorted(candidates, self._wanted - self._counts["rows"])
        is_reached = places < len(candidates)
        self._wanted = self._wanted[~is_reached]
        sample = np.union1d(candidates[places[is_reached]], np.intersect1d(candidates, fragile))
        if not len(sample):
            return
        computed = self._task.compute(some.source.rows(some.rows[sample.astype(int)]))
        stored = some.stored.filter(np.isin(some.parents, sample))
        if not self._agree(stored, computed):
            self._counts[DIFFERING_SAMPLES] += 1

    def _agree(self, stored: pa.Table, computed: pa.Table) -> bool:
        """Today's values stand in for those that were not stored."""
        task = self._task
        if len(stored) != len(computed):
            return False
        columns = {}
        for name in ("_error", "n_tokens", *task.fields()):
            column = stored[name]
            if name == task.sampled_column:
                column = computed[name]
            elif self._adoption.is_npy and pa.types.is_floating(column.type):
                column = pc.coalesce(column, computed[name])
            columns[name] = column
        return task.agree(pa.table(columns), computed, task.arithmetic[0].precision)


def _side_by_side(outline: pa.Table, some: _Slice) -> tuple[pa.Table, np.ndarray]:
    """A result of the outline for each stored one, and for each row whether it has as many."""
    counts = np.bincount(outline[PARENT].to_numpy())
    firsts = counts.cumsum() - counts
    chunks = np.arange(len(some.parents)) - some.starts[some.parents]
    places = firsts[some.parents] + np.minimum(chunks, counts[some.parents] - 1)
    return outline.take(places), counts == np.bincount(some.parents)


def _completed(stored: pa.Table, today: pa.Table) -> pa.Table:
    """Give vectors today's errors, counts and flags."""
    errors = pc.if_else(pc.equal(today["_error"], UNKNOWN), None, today["_error"])
    columns = []
    for field in stored.schema:
        if field.name == "_error":
            columns.append(errors)
        elif pa.types.is_list(field.type):
            columns.append(without_failed(stored[field.name], errors))
        elif field.name in today.column_names and not pa.types.is_floating(field.type):
            columns.append(today[field.name])
        else:
            columns.append(stored[field.name])
    return pa.Table.from_arrays(columns, schema=stored.schema)


def _errors(results: pa.Table, starts: np.ndarray) -> np.ndarray:
    """[row]: a message, or None."""
    return np.asarray(results["_error"].take(starts).to_numpy())


def _has_more_than_text(value: Any) -> bool:
    """Whether it is a chat with tools, or with a message that is not just a role and a text."""
    if not isinstance(value, dict):
        return False
    if value["tools"]:
        return True
    for message in value["messages"]:
        if not isinstance(message, dict) or set(message) != {"role", "content"}:
            return True
        if not isinstance(message["content"], str):
            return True
    return False
