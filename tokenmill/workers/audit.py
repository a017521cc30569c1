"""Decide whether a shard's results, stored by an earlier arithmetic version, still stand.

Every row is read and tokenized again, which is cheap, and only a few are computed.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.io.output.manifest import Verdict
from tokenmill.io.output.read_back import first_results
from tokenmill.io.python_values import python_values
from tokenmill.tasks.base import Task
from tokenmill.workers.part import output_schema
from tokenmill.workers.shard import ShardRows

_ROWS_SAMPLED = 4
_FIRST_VERSION_WITH_TOOLS = 3  # before it, a chat's tools and tool calls were rendered otherwise


@dataclass
class _Today:
    """What this release makes of a shard's rows, short of computing them."""

    n_tokens: np.ndarray  # [row]
    failed: np.ndarray  # [row]
    fragile_rows: list[int]  # those that get more bits than the job's arithmetic names


class _DamagedError(Exception):
    """The stored tables cannot be read, or are not a part's."""


class Audit:
    def __init__(
        self,
        task: Task,
        source: ShardRows,
        kept: pa.Schema,
        read_stored: Callable[[], Iterable[pa.Table]],
    ) -> None:
        """The stored tables may lack columns, as a .npy or .jsonl file does."""
        self.task = task
        self.source = source
        self.kept = kept
        self.read_stored = read_stored
        self.schema = output_schema(task, kept)
        self.rows = len(source)

    def verdict(self, arithmetic_version: int) -> Verdict:
        if not self.rows:
            return Verdict()
        knew_tools = arithmetic_version >= _FIRST_VERSION_WITH_TOOLS
        if not knew_tools and self._has_chats_with_more_than_text():
            # Their tokens can have changed at an equal count.
            return Verdict("chats with tools or other fields are now rendered otherwise")
        try:
            return self._compare(self._prepare())
        except _DamagedError:
            return Verdict("its stored results are damaged")

    def _has_chats_with_more_than_text(self) -> bool:
        return any(map(_has_more_than_text, self.source.rows(range(self.rows)).values))

    def _compare(self, today: _Today) -> Verdict:
        outline = self._read_outline()
        starts = first_results(outline)
        # A large kept value stands only beside its row's first result.
        fault = self._compare_rows(outline.take(starts), today)
        if fault:
            return Verdict(fault)
        if "n_tokens" in outline.column_names:
            n_tokens = np.add.reduceat(outline["n_tokens"].fill_null(0).to_numpy(), starts)
            if not np.array_equal(n_tokens, today.n_tokens):
                # A chat's tokens also depend on how its file was read, and not only on the model.
                is_chat = self.task.reading.input_type == "chat"
                return Verdict("its rows now have other tokens", token_counts_differ=not is_chat)
        row_of_result = np.repeat(np.arange(self.rows), np.diff(starts, append=len(outline)))
        if not self._sample_agrees(self._choose_sample(today), row_of_result):
            return Verdict("its results differ from today's by more than the precision's error")
        return Verdict(tokens=int(today.n_tokens.sum()))

    def _prepare(self) -> _Today:
        today = _Today(np.zeros(self.rows, np.int64), np.zeros(self.rows, bool), [])
        for rows in self.source.slices(self.task, 0, self.rows):
            prepared = self.task.prepare(self.source.rows(list(rows)))
            today.n_tokens[rows] = prepared.n_tokens
            today.failed[[rows[place] for place in prepared.errors]] = True
            today.fragile_rows += [rows[place] for place in self.task.fragile_rows(prepared)]
        return today

    def _compare_rows(self, stored: pa.Table, today: _Today) -> str | None:
        """`stored` has each row's first result."""
        if len(stored) != self.rows:
            return "its input is now read as other rows"
        if "_row" not in stored.column_names:
            return None
        if not np.array_equal(stored["_row"].to_numpy(), self.source.row_numbers()):
            return "its input is now read as other rows"
        if not self._keeps_same_values(stored):
            return "its input is now read as other values"
        if not np.array_equal(stored["_error"].is_valid().to_numpy(), today.failed):
            return "other rows fail now"
        return None

    def _keeps_same_values(self, stored: pa.Table) -> bool:
        inputs = self.source.kept_columns(self.kept)
        for name, stored_name in zip(self.kept.names, self.schema.names, strict=False):
            holds_chunks = self.task.settings.chunked and name == self.task.reading.column
            if holds_chunks or stored_name not in stored.column_names:
                continue
            if not _same_values(inputs[name], stored[stored_name]):
                return False
        return True

    # The rows that are computed

    def _choose_sample(self, today: _Today) -> np.ndarray:
        """A row so long that it is split between workers is judged by its count of tokens alone."""
        good = np.flatnonzero(~today.failed)
        candidates = np.setdiff1d(good, list(self.source.shard.split_rows))
        if not len(candidates):
            return candidates
        spread = np.linspace(0, len(candidates) - 1, _ROWS_SAMPLED).astype(int)
        fragile = candidates[np.isin(candidates, today.fragile_rows)]
        return np.union1d(candidates[spread], fragile)

    def _sample_agrees(self, sample: np.ndarray, row_of_result: np.ndarray) -> bool:
        is_sampled = np.isin(row_of_result, sample)
        sampled = self._read_results(is_sampled)
        precision = self.task.arithmetic[0].precision
        for rows in self.source.slices(self.task, 0, self.rows):
            chosen = sample[(sample >= rows.start) & (sample < rows.stop)]
            if not len(chosen):
                continue
            computed = self.task.compute(self.source.rows(chosen.tolist()))
            stored = sampled.filter(np.isin(row_of_result[is_sampled], chosen))
            if len(stored) != len(computed):
                return False
            if not self.task.agree(self._completed(stored, computed), computed, precision):
                return False
        return True

    def _completed(self, stored: pa.Table, computed: pa.Table) -> pa.Table:
        """With today's values in the columns that are not stored for every row."""
        columns = {}
        for name in ("_error", "n_tokens", *self.task.fields()):
            is_stored = name in stored.column_names and name != self.task.sampled_column
            columns[name] = stored[name] if is_stored else computed[name]
        return pa.table(columns)

    # Reading the stored results. The task's own columns can be huge, so they are never held whole.

    def _read_outline(self) -> pa.Table:
        tables = []
        for table in self._stored_tables():
            names = [name for name in table.column_names if name not in self.task.fields()]
            # A column of nulls keeps the count of rows where no other is left.
            tables.append(table.select(names).append_column("", pa.nulls(len(table))))
        if not tables:
            raise _DamagedError
        return pa.concat_tables(tables)

    def _read_results(self, is_wanted: np.ndarray) -> pa.Table:
        tables = []
        position = 0
        for table in self._stored_tables():
            tables.append(table.filter(is_wanted[position : position + len(table)]))
            position += len(table)
        return pa.concat_tables(tables)

    def _stored_tables(self) -> Iterable[pa.Table]:
        try:
            for table in self.read_stored():
                fields = [field for field in self.schema if field.name in table.column_names]
                table.validate(full=True)
                yield table.cast(pa.schema(fields))  # Parquet gives seconds back as milliseconds
        except (pa.ArrowException, OSError, ValueError) as error:
            # Arrow raises OSError for a page that it cannot parse.
            raise _DamagedError from error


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


def _same_values(first: pa.ChunkedArray, second: pa.ChunkedArray) -> bool:
    if first.equals(second):
        return True
    # To Arrow, one NaN is not another.
    spellings = [repr(python_values(column.combine_chunks())) for column in (first, second)]
    return spellings[0] == spellings[1]
