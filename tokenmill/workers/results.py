"""Make a shard's results, a slice at a time. Only content that is new is computed, and once."""

import math
from collections.abc import Generator
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.core.arithmetic import ARITHMETIC_VERSION
from tokenmill.core.ragged import ranges
from tokenmill.io.output.donor_index import OpenIndex
from tokenmill.io.source.hashes import find_hashes
from tokenmill.system.overlap import overlapped
from tokenmill.tasks.base import Prepared, Task
from tokenmill.tasks.results import PARENT, take_results
from tokenmill.workers.reuse import Reuse
from tokenmill.workers.rows import Sections, ShardRows

_MOST_HOST_THREADS = 4


class ShardResults:
    def __init__(self, task: Task, source: ShardRows) -> None:
        self._task = task
        self._source = source
        rows = np.arange(len(source))
        firsts = find_hashes(source.hashes, source.hashes)
        self._originals = np.where(firsts < 0, rows, firsts)  # the first with each row's content
        self._slices = [rows[run.start : run.stop] for run in source.slices(task, 0, len(source))]
        self._reuse = Reuse(source.hashes)

    def reuse_from(self, donors: OpenIndex, seconds_per_token: float) -> None:
        seconds = self._source.costs(self._task) * seconds_per_token
        self._reuse.search(donors, seconds.sum())
        for rows in self._slices:
            self._reuse.give_up_scattered(self._only_originals(rows), seconds[rows].sum())

    @property
    def is_reused(self) -> np.ndarray:
        """[row]"""
        return self._reuse.is_reused[self._originals]

    @property
    def arithmetic_versions(self) -> np.ndarray:
        """[row]"""
        of_donors = self._reuse.arithmetic_versions[self._originals]
        return np.where(self.is_reused, of_donors, ARITHMETIC_VERSION)

    def rows_to_compute(self) -> np.ndarray:
        return self._only_originals(np.flatnonzero(~self.is_reused))

    def _only_originals(self, rows: np.ndarray) -> np.ndarray:
        return rows[self._originals[rows] == rows]

    def tables(self, sections: Sections | None = None) -> Generator[pa.Table, None, None]:
        """Each row's results, in order."""
        is_reused = self.is_reused
        originals = [self._only_originals(rows) for rows in self._slices]
        fresh = [rows[~is_reused[rows]] for rows in originals]
        copies = _Copies(self._originals)
        with closing(self._computed(fresh, sections)) as tables:
            for number, computed in enumerate(tables):
                new = self._with_reused(computed, originals[number])
                yield copies.results_of(self._slices[number], new)

    def _computed(
        self, slices: list[np.ndarray], sections: Sections | None
    ) -> Generator[pa.Table, None, None]:
        """The back end runs on this thread, where an interrupt can stop it."""
        task = self._task

        def prepare(rows: np.ndarray) -> tuple[np.ndarray, Prepared]:
            return rows, task.prepare(self._source.rows(rows, sections))

        def finish(done: tuple[np.ndarray, Prepared, Any]) -> pa.Table:
            rows, prepared, outputs = done
            table = task.finish(prepared, outputs)
            return table.set_column(0, PARENT, pa.array(rows[table[PARENT].to_numpy()]))

        threads = _host_threads(task)
        with closing(overlapped(prepare, slices, threads)) as ready:
            done = ((rows, prepared, task.run(prepared)) for rows, prepared in ready)
            yield from overlapped(finish, done, min(threads, 1))

    def _with_reused(self, computed: pa.Table, rows: np.ndarray) -> pa.Table:
        stored_columns = ["_error", "n_tokens", *self._task.fields()]
        tables = [computed]
        for stored in self._reuse.results(rows, stored_columns):
            restored = self._task.with_chunk_texts(stored, self._source.rows)
            tables.append(restored.select(computed.column_names).cast(computed.schema))
        if len(tables) == 1:
            return computed
        merged = pa.concat_tables(tables)
        return take_results(merged, np.argsort(merged[PARENT].to_numpy(), kind="stable"))


def _host_threads(task: Task) -> int:
    """Those that tokenize the next slices, one each, while the back end runs this one."""
    if task.threads == 1:
        return 0
    return min(math.ceil(task.threads / 4), _MOST_HOST_THREADS)


class _Copies:
    """Holds each result until the last row that repeats its text has had it."""

    def __init__(self, originals: np.ndarray) -> None:
        self._originals = originals
        self._last_copies = np.zeros_like(originals)  # for an original: the last row that needs it
        np.maximum.at(self._last_copies, originals, np.arange(len(originals)))
        self._held = pa.table({})

    def results_of(self, rows: np.ndarray, new: pa.Table) -> pa.Table:
        """Of the next slice's `rows`, given the `new` results of the originals among them."""
        held = pa.concat_tables([self._held, new]) if len(self._held) else new
        held_rows = held[PARENT].to_numpy()
        begins = np.searchsorted(held_rows, self._originals[rows], "left")
        counts = np.searchsorted(held_rows, self._originals[rows], "right") - begins

        self._held = held.filter(self._last_copies[held_rows] > rows[-1])
        parents = pa.array(rows.repeat(counts))
        return take_results(held, ranges(begins, counts)).set_column(0, PARENT, parents)
