"""A whole task in one file: the length of each row's pooled vector, times an option."""

from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa

from tokenmill.core.inference.pooling import pool
from tokenmill.core.models.batch import Sequences
from tokenmill.errors import RowError
from tokenmill.options import Options, option
from tokenmill.tasks.agreement import within
from tokenmill.tasks.base import Prepared, Task
from tokenmill.tasks.declaration import Declaration
from tokenmill.tasks.presentation import Presentation, Table
from tokenmill.tasks.resolve import Resolved, Resolver
from tokenmill.tasks.results import numbers, results_table
from tokenmill.tasks.settings import Settings


@dataclass(frozen=True)
class NormOptions(Options):
    factor: int | None = option(int, "Multiply each length by this.")


NORM = Declaration(
    name="norm",
    help="Measure each row's vector.",
    docstring="Measure the vectors of `data`.",
    implementation=f"{__name__}:NormTask",
    options=NormOptions,
    needs_output=False,
)


@dataclass(frozen=True)
class NormSettings(Settings):
    factor: int = 1


@dataclass
class TokenizedRows(Prepared):
    ids: dict[int, np.ndarray]


class NormSummary(msgspec.Struct):
    total_norm: float


class NormTask(Task):
    settings_class = NormSettings

    @classmethod
    def resolve(cls, models, options):
        resolver = Resolver(models[0], options)
        return Resolved(resolver.text(), NormSettings(options.factor or 1), resolver.origins)

    def fields(self):
        return {"norm": pa.float64()}

    def prepare(self, rows):
        prepared = TokenizedRows(np.zeros(len(rows.values), int), {}, {})
        for row, tokenized in enumerate(self.tokenizer.tokenize(rows.values)):
            if isinstance(tokenized, RowError):
                prepared.errors[row] = str(tokenized)
            else:
                prepared.ids[row] = tokenized.framed.ids()
                prepared.n_tokens[row] = len(prepared.ids[row])
        return prepared

    def run(self, prepared):
        sequences = Sequences.of(list(prepared.ids.values()))
        return pool(self.backend, self.backend.transformers[0], sequences, "mean", [])

    def finish(self, prepared, outputs):
        rows = list(prepared.ids)
        norms = np.linalg.norm(outputs.astype(np.float64), axis=1) * self.settings.factor
        columns = {"n_tokens": pa.array(prepared.n_tokens[rows]), "norm": pa.array(norms)}
        return results_table(rows, columns, prepared.errors)

    def values_agree(self, a, b, error):
        return within(numbers(a["norm"]), numbers(b["norm"]), error * numbers(a["norm"]))

    def count(self, results, totals, groups):
        totals.add_real("norm", results["norm"].drop_null().to_pylist())

    def summarize(self, totals, sample):
        return NormSummary(totals.real("norm"))

    @classmethod
    def present(cls, summary):
        return Presentation(tables=[Table(["Total norm"], [[f"{summary['total_norm']:.2f}"]])])
