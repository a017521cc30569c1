"""What every task provides. A task computes rows on a worker, and sums them up on the driver."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.core.backends import open_backend
from tokenmill.core.backends.base import Backend
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.text.tokenizer import Tokenizer
from tokenmill.job.job import Job
from tokenmill.tasks.totals import Totals

PARENT = "\0parent"  # in a table of results: the input that each one belongs to


class Rows(NamedTuple):
    values: Sequence[Any]
    seconds: Sequence[Any] | None = None  # queries, or prompts
    measured: dict[int, np.ndarray] | None = None  # long rows that other workers have decoded


class Task(ABC):
    slice_tokens = 1 << 17  # computed at a time; it bounds a worker's memory

    def __init__(self, job: Job, models: Sequence[ModelFile], threads: int = 1) -> None:
        self.job, self.models, self.threads = job, models, threads
        self.tokenizer = Tokenizer(models[0], job.text)

    @cached_property
    def backend(self) -> Backend:
        arithmetic = [model.arithmetic for model in self.job.models]
        return open_backend("cpu", self.models, arithmetic, self.threads)

    @abstractmethod
    def fields(self) -> dict[str, pa.DataType]:
        """The result columns, after `_file`, `_row`, `_error` and `n_tokens`."""

    @abstractmethod
    def compute(self, rows: Rows) -> pa.Table:
        """One or more results for each row, in order, as `results` makes them."""

    @abstractmethod
    def count(
        self, results: pa.Table, totals: Totals, groups: Sequence[str] | None
    ) -> np.ndarray | None:
        """Add results to the totals. May return how bad each is, or NaN, for a report."""

    @abstractmethod
    def summarize(self, totals: Totals) -> dict[str, Any]:
        """The task's own part of the summary."""


def results(
    parents: Sequence[int] | np.ndarray, columns: dict[str, pa.Array], errors: dict[int, str]
) -> pa.Table:
    """The good results, with a row of nulls in its place for each error."""
    good = pa.table(
        {PARENT: pa.array(parents, pa.int64()), "_error": pa.nulls(len(parents), pa.string())}
        | columns
    )
    if not errors:
        return good
    failed = {name: pa.nulls(len(errors), good[name].type) for name in good.column_names}
    failed |= {
        PARENT: pa.array(errors, pa.int64()),
        "_error": pa.array(errors.values(), pa.string()),
    }
    order = np.argsort(np.concatenate([np.asarray(parents, int), list(errors)]), kind="stable")
    return pa.concat_tables([good, pa.table(failed)]).take(order)


def lists(values: pa.Array | np.ndarray, lengths: Sequence[int] | np.ndarray) -> pa.Array:
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values)


def matrix_rows(matrix: np.ndarray) -> pa.Array:
    return lists(matrix.ravel(), np.full(len(matrix), matrix.shape[1]))


def numbers(column: pa.ChunkedArray) -> np.ndarray:
    """As float64, with NaN for null."""
    return np.array(column.to_numpy(), np.float64)
