"""What every task provides. The scheduler, the workers and the reports know tasks only by this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.backends import open_backend
from tokenmill.core.backends.base import Backend
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.text.tokenizer import TextSettings, Tokenizer
from tokenmill.io.source.loose_rows import as_text
from tokenmill.io.source.reading import Reading
from tokenmill.tasks.agreement import allowed_error
from tokenmill.tasks.presentation import Excerpt, Presentation
from tokenmill.tasks.resolve import Resolved
from tokenmill.tasks.results import results_table
from tokenmill.tasks.settings import Settings
from tokenmill.tasks.totals import Totals

SAMPLE_ROWS = 4096  # about this many rows, chosen by their hashes, keep a task's `sampled_column`
_EXCERPT_CHARACTERS = 1200


class Rows(NamedTuple):
    # Texts, chats or token ids; a RowError for one that was unreadable. A job gives `Texts`.
    values: Sequence[Any]
    second_values: Sequence[Any] | None = None  # of the second column: queries, or prompts
    precomputed: dict[int, np.ndarray] | None = None  # long rows' sections, end to end, by row


@dataclass
class Prepared:
    """Rows as the model will read them. A task's subclass adds their tokens."""

    n_tokens: np.ndarray  # [row]: summed over its results; 0 for a row with an error
    errors: dict[int, str]  # by row


def rows_without(errors: Collection[int] | np.ndarray, count: int) -> np.ndarray:
    """Of that many rows, the numbers of those that have no error."""
    if not len(errors):
        return np.arange(count)
    is_good = np.ones(count, bool)
    is_good[list(errors)] = False
    return is_good.nonzero()[0]


class Task(ABC):
    """The class settles a job before it starts. An instance computes rows and sums them up."""

    settings_class: ClassVar[type[Settings]]
    # The task whose work each model does, and so whose options `load(OUT)` restores, if another.
    based_on: ClassVar[str | None] = None
    # A result column that only a sample of the rows keep, for `summarize`.
    sampled_column: ClassVar[str | None] = None
    # Whether results that were stored without their hidden columns can be given those again.
    restores_hidden_columns: ClassVar[bool] = True

    def __init__(
        self,
        settings: Settings,
        text: TextSettings,
        reading: Reading,
        models: Sequence[ModelFile],
        arithmetic: Sequence[Arithmetic],
        device: str,
        threads: int,
    ) -> None:
        self.settings = settings
        self.reading = reading
        self.models = models
        self.arithmetic = arithmetic
        self.device = device
        self.threads = threads
        self.tokenizer = Tokenizer(models[0], text)

    @cached_property
    def backend(self) -> Backend:
        from tokenmill.core.precision.device_check import check_device  # which loads the kernels

        backend = open_backend(self.device, self.models, self.arithmetic, self.threads)
        check_device(backend, self.device)
        return backend

    # Settling a job. `options` is of the class that the task declares.

    @classmethod
    def variant(cls, models: Sequence[ModelFile], options: Any) -> type["Task"]:
        """The class that does the work, for a task that has one for each kind of model."""
        return cls

    @classmethod
    def stored_variant(cls, stored: Mapping[str, Any]) -> type["Task"]:
        """The `variant` that wrote a fingerprint or a summary."""
        return cls

    @classmethod
    def input_columns(cls, reading: Reading, options: Any) -> Reading:
        """The `reading` of the common options, with the task's own columns and defaults."""
        return reading

    @classmethod
    def document_defaults(cls, one_result_a_row: bool) -> dict[str, Any]:
        """Options whose default differs where rows are whole documents."""
        return {}

    @classmethod
    @abstractmethod
    def resolve(cls, models: Sequence[ModelFile], options: Any) -> Resolved:
        """Settle every setting, or raise a RequestError."""

    @classmethod
    def products_per_token(cls, models: Sequence[ModelFile], settings: Any) -> int:
        """Multiplications for each token of the input, by all the models together."""
        return sum(model.transformer.products_per_token for model in models)

    @classmethod
    def choose_arithmetic(
        cls, model: ModelFile, settings: Any, precision: str, device: str, threads: int
    ) -> Arithmetic:
        """For `fast` or `auto`. A task that can check its results may choose cheaper formats."""
        return Arithmetic(precision)

    # Computing rows.

    @property
    def slice_tokens(self) -> int:
        """How many are computed at a time. It bounds a worker's memory."""
        return max(1 << 17, self.backend.tokens_at_once)

    @abstractmethod
    def fields(self) -> dict[str, pa.DataType]:
        """The result columns, after `_file`, `_row`, `_error` and `n_tokens`."""

    @abstractmethod
    def prepare(self, rows: Rows) -> Prepared:
        """Tokenize. This needs no back end."""

    @abstractmethod
    def run(self, prepared: Any) -> Any:
        """The back end's outputs, as NumPy arrays."""

    @abstractmethod
    def finish(self, prepared: Any, outputs: Any) -> pa.Table:
        """One or more results for each row, in order, as `results_table` makes them."""

    def compute(self, rows: Rows) -> pa.Table:
        prepared = self.prepare(rows)
        return self.finish(prepared, self.run(prepared))

    def warm_up(self) -> None:
        """Load the weights, the kernels and the tokenizer, so that faults show at the start."""
        row = [0, 0] if self.reading.input_type == "ids" else "a b"
        second_values = [row] if self.reading.second_column else None
        self.compute(Rows([row], second_values))

    def with_chunk_texts(self, stored: pa.Table, read: Callable[[np.ndarray], Rows]) -> pa.Table:
        """Results from a part, with their CHUNK_TEXT again. `read` gives rows by their PARENT."""
        return stored

    # Only for settings that are `joined`, or that have `window_tokens`.

    @property
    def shard_reading(self) -> Reading:
        """How the rows that shards cover are read: the inputs, or the tables from `join`."""
        return self.reading

    def join(self, values: Iterator[Any]) -> Iterator[tuple[pa.Table, float]]:
        """Make new rows of the whole corpus. The output keeps their column `first_token`.

        Each table comes with the fraction of all such rows that have been made so far.
        """
        raise NotImplementedError

    def run_section(self, prepared: Any, index: int, count: int) -> np.ndarray:
        """One of `count` sections of the outputs for one long row. See `Rows.precomputed`."""
        raise NotImplementedError

    # Checking results that were computed elsewhere, or by another version.

    def outline(self, prepared: Any) -> pa.Table:
        """Results as `finish` lays them out, without the model. Their floats mean nothing.

        This one does for a task with one result for each row, and no hidden column.
        """
        rows = rows_without(prepared.errors, len(prepared.n_tokens))
        return results_table(rows, {"n_tokens": pa.array(prepared.n_tokens[rows])}, prepared.errors)

    def with_estimates(
        self, results: pa.Table, totals: Totals, groups: Sequence[str] | None
    ) -> pa.Table:
        """Share a job's totals out to the hidden columns that only the model could fill."""
        return results

    def totals_behind(self, summary: Mapping[str, Any]) -> Totals:
        """As much of a finished job's totals as `with_estimates` needs."""
        return Totals()

    def fragile_rows(self, prepared: Any) -> list[int]:
        """Those whose tokens earn them more bits than the job's arithmetic names."""
        return []

    def agree(self, a: pa.Table, b: pa.Table, precision: str) -> bool:
        """Whether two tables of results for the same rows differ only by the precision's error."""
        exact = ["n_tokens"]
        for name, kind in self.fields().items():
            if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
                exact.append(name)
        good = a["_error"].is_null()
        if not good.equals(b["_error"].is_null()):
            return False
        if not all(a[name].equals(b[name]) for name in exact):
            return False
        return self.values_agree(a.filter(good), b.filter(good), allowed_error(precision))

    @abstractmethod
    def values_agree(self, a: pa.Table, b: pa.Table, error: float) -> bool:
        """For results without errors, whose whole numbers are equal. See `allowed_error`."""

    # Summing up.

    def count(
        self, results: pa.Table, totals: Totals, groups: Sequence[str] | None
    ) -> np.ndarray | None:
        """Add to the totals that every task has. May return how bad each result is, or NaN."""
        return None

    @abstractmethod
    def summarize(self, totals: Totals, sample: pa.ChunkedArray | None) -> msgspec.Struct:
        """The task's own part of the summary. `sample` is what `sampled_column` holds."""

    @classmethod
    def present(cls, summary: Mapping[str, Any]) -> Presentation:
        """What people are shown of the task's part of a whole summary."""
        return Presentation()

    def excerpt(self, row: Rows) -> Excerpt:
        """The start of one of the worst rows."""
        text = as_text(row.values[0]) or ""
        return Excerpt([(text[:_EXCERPT_CHARACTERS], None)])
