"""Score rows with a language model: lay windows over each, decode them, and sum the NLLs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.ragged import Ragged
from tokenmill.errors import NOT_FINITE, JobError, RowError
from tokenmill.io.source.reading import Reading
from tokenmill.tasks.agreement import rows_with_more_bits, within
from tokenmill.tasks.base import Prepared, Rows, Task
from tokenmill.tasks.perplexity import PerplexityOptions
from tokenmill.tasks.perplexity.corpus import WINDOW_READING, window_passage, window_tables
from tokenmill.tasks.perplexity.passages import Passage, Passages
from tokenmill.tasks.perplexity.resolve import PerplexityResolver
from tokenmill.tasks.perplexity.settings import ScoreSettings
from tokenmill.tasks.perplexity.summary import (
    PerplexitySummary,
    bits_per_byte,
    perplexity_of,
    present_perplexity,
    summarize_perplexity,
)
from tokenmill.tasks.presentation import Excerpt, Presentation
from tokenmill.tasks.resolve import Resolved
from tokenmill.tasks.results import list_column, numbers, results_table
from tokenmill.tasks.totals import Totals

MAX_GROUPS = 100_000
_TOTALS_OF_A_GROUP = 6  # at most
_WINDOWS_AT_ONCE = 256  # for each thread
_EXCERPT_TOKENS = 300
_EXCERPT_HISTORY = 30  # tokens shown before the first that is scored

_SQUARES = "\0squares"
_BYTES = "\0bytes"
_WORDS = "\0words"
_SUMMED_COLUMNS = {"nll": "nll", "squares": _SQUARES, "n_scored": "n_scored", "bytes": _BYTES}


@dataclass
class PreparedPassages(Prepared):
    rows: Rows
    passages: dict[int, Passage]  # by row, for those without an error


class Scored(NamedTuple):
    value: Any  # the row
    passage: Passage
    measures: np.ndarray  # [token that counts, model, measure]; the first measure is the NLL


class PerplexityTask(Task):
    settings_class = ScoreSettings
    settings: ScoreSettings

    @classmethod
    def input_columns(cls, reading: Reading, options: Any) -> Reading:
        own = PerplexityOptions.taken_from(options)
        if own.text_unit is None and own.input_type in (None, "text"):
            reading = replace(reading, text_unit="file")
        return replace(
            reading,
            second_column=own.prompt_column,
            group_column=own.group_by,
            verbatim=own.protocol == "llama.cpp",
        )

    @classmethod
    def resolve(cls, models: Sequence[ModelFile], options: Any) -> Resolved:
        return PerplexityResolver(models[0], PerplexityOptions.taken_from(options)).resolve()

    @classmethod
    def products_per_token(cls, models: Sequence[ModelFile], settings: ScoreSettings) -> int:
        products = super().products_per_token(models, settings)
        for model in models:
            assert model.transformer.output
            products += model.transformer.output.size
        return products * settings.context // settings.stride

    @classmethod
    def choose_arithmetic(
        cls, model: ModelFile, settings: ScoreSettings, precision: str, device: str, threads: int
    ) -> Arithmetic:
        from tokenmill.core.precision.ladder import choose_arithmetic

        return choose_arithmetic(model, precision, None, device, threads)

    @property
    def slice_tokens(self) -> int:
        return max(1 << 13, 8 * self.threads * self.settings.context)

    def fields(self) -> dict[str, pa.DataType]:
        fields = {
            "perplexity": pa.float64(),
            "nll": pa.float64(),
            "n_scored": pa.int64(),
            "bits_per_byte": pa.float64(),
        }
        if self.settings.per_token:
            fields |= {"token_ids": pa.list_(pa.int32()), "token_logprobs": pa.list_(pa.float32())}
        return fields

    def prepare(self, rows: Rows) -> PreparedPassages:
        prepared = PreparedPassages(np.zeros(len(rows.values), int), {}, rows, {})
        for row, passage in enumerate(self._passages(rows)):
            if isinstance(passage, RowError):
                prepared.errors[row] = str(passage)
            else:
                prepared.passages[row] = passage
                prepared.n_tokens[row] = len(passage.ids)
        return prepared

    def _passages(self, rows: Rows) -> list[Passage | RowError]:
        if not self.settings.joined:
            return Passages(self.tokenizer, self.settings).of_rows(rows.values, rows.second_values)
        windows = zip(rows.values, rows.second_values or [], strict=True)
        return [window_passage(self.tokenizer, ids, n_scored) for ids, n_scored in windows]

    def run(self, prepared: PreparedPassages) -> dict[int, np.ndarray]:
        """[scored token, model, measure] by row."""
        precomputed = prepared.rows.precomputed or {}
        rows = [row for row in prepared.passages if row not in precomputed]
        decoded = self.decode([prepared.passages[row] for row in rows])
        return precomputed | dict(zip(rows, decoded, strict=True))

    def decode(self, passages: Sequence[Passage]) -> list[np.ndarray]:
        """[scored token, model, measure] for each passage."""
        measures = 1 if len(self.models) == 1 else 3
        no_tokens = np.zeros((0, len(self.models), measures))
        by_window = self._decode_windows(passages)
        decoded = []
        for passage in passages:
            own = islice(by_window, len(passage.windows))
            decoded.append(np.concatenate([no_tokens, *own]))
        return decoded

    def _decode_windows(self, passages: Sequence[Passage]) -> Iterator[np.ndarray]:
        """Windows overlap, so only some of them are cut out of their passages at a time."""
        from tokenmill.core.inference.scoring import measure_windows

        every = ((passage, window) for passage in passages for window in passage.windows)
        while some := list(islice(every, _WINDOWS_AT_ONCE * self.threads)):
            windows = Ragged.of([window.cut(passage.ids, passage.bos) for passage, window in some])
            n_scored = np.array([window.n_scored for _, window in some])
            measures = measure_windows(self.backend, windows, n_scored)
            yield from Ragged.with_lengths(measures, n_scored).rows()

    def finish(self, prepared: PreparedPassages, outputs: dict[int, np.ndarray]) -> pa.Table:
        errors = dict(prepared.errors)
        scored = {}
        for row, passage in prepared.passages.items():
            measures = outputs[row]
            if not np.isfinite(measures).all():
                errors[row] = NOT_FINITE
                continue
            if passage.counted is not None:
                measures = measures[passage.counted]
            scored[row] = Scored(prepared.rows.values[row], passage, measures)
        return results_table(list(scored), self.columns(list(scored.values())), errors)

    def columns(self, scored: list[Scored]) -> dict[str, pa.Array]:
        token_nlls = [np.ascontiguousarray(row.measures[:, 0, 0]) for row in scored]
        nlls = [float(own.sum()) for own in token_nlls]
        squares = [float(np.square(own).sum()) for own in token_nlls]
        counts = [len(own) for own in token_nlls]
        sizes = [row.passage.n_bytes if len(row.measures) else None for row in scored]
        columns = {
            "n_tokens": pa.array([len(row.passage.ids) for row in scored], pa.int64()),
            "perplexity": pa.array(list(map(perplexity_of, nlls, counts)), pa.float64()),
            "nll": pa.array(nlls, pa.float64()),
            "n_scored": pa.array(counts, pa.int64()),
            "bits_per_byte": pa.array(list(map(bits_per_byte, nlls, sizes)), pa.float64()),
            _SQUARES: pa.array(squares, pa.float64()),
            _BYTES: pa.array(sizes, pa.int64()),
        }
        if self.settings.protocol == "lm-eval":
            columns[_WORDS] = pa.array([self._words(row.value) for row in scored], pa.int64())
        if self.settings.per_token:
            targets = [row.passage.targets for row in scored]
            ids = np.concatenate([np.zeros(0, np.int32), *targets])
            logprobs = -np.concatenate([[], *token_nlls]).astype(np.float32)
            columns["token_ids"] = list_column(ids, counts)
            columns["token_logprobs"] = list_column(logprobs, counts)
        return columns

    def _words(self, value: Any) -> int | None:
        """As lm-evaluation-harness counts them."""
        return len(re.split(r"\s+", value)) if self.tokenizer.is_text(value) else None

    def warm_up(self) -> None:
        if self.settings.joined:
            self.compute(Rows([[0, 0]], [1]))
        else:
            super().warm_up()

    @property
    def shard_reading(self) -> Reading:
        return WINDOW_READING if self.settings.joined else self.reading

    def join(self, values: Iterator[Any]) -> Iterator[pa.Table]:
        return window_tables(self.tokenizer, self.settings, values)

    def run_section(self, prepared: PreparedPassages, index: int, count: int) -> np.ndarray:
        if prepared.errors:
            return np.zeros(0)
        passage = prepared.passages[0]
        start = len(passage.windows) * index // count
        stop = len(passage.windows) * (index + 1) // count
        return self.decode([replace(passage, windows=passage.windows[start:stop])])[0]

    def fragile_rows(self, prepared: PreparedPassages) -> list[int]:
        from tokenmill.core.inference.routing import route_windows
        from tokenmill.core.inference.scoring import model_inputs

        rows = []
        windows = []
        n_scored = []
        for row, passage in prepared.passages.items():
            for window in passage.windows:
                rows.append(row)
                windows.append(window.cut(passage.ids, passage.bos))
                n_scored.append(window.n_scored)
        sequences = model_inputs(Ragged.of(windows), np.array(n_scored, int))
        routes = route_windows(self.arithmetic[0], sequences)
        return rows_with_more_bits(routes, np.array(rows, int))

    def values_agree(self, a: pa.Table, b: pa.Table, error: float) -> bool:
        if self.settings.per_token and a["token_ids"].to_pylist() != b["token_ids"].to_pylist():
            return False
        return within(numbers(a["nll"]), numbers(b["nll"]), error * numbers(a["n_scored"]))

    def count(
        self, results: pa.Table, totals: Totals, groups: Sequence[str] | None
    ) -> np.ndarray | None:
        members: dict[str, list[int]] = {}
        for row, group in enumerate(groups or ()):
            members.setdefault(group, []).append(row)
        for group, rows in members.items():
            totals.counts[f"group_rows/{group}"] += len(rows)
        for name, column in _SUMMED_COLUMNS.items():
            values = np.nan_to_num(numbers(results[column]))
            totals.add_real(name, values.tolist())
            for group, rows in members.items():
                totals.add_real(f"group/{group}/{name}", values[rows].tolist())
        if len(totals.counts) > _TOTALS_OF_A_GROUP * MAX_GROUPS:
            raise JobError(
                f"--group-by has more than {MAX_GROUPS:,} values; group the output's rows instead."
            )
        if _WORDS in results.column_names:
            totals.counts["words"] += int(np.nansum(numbers(results[_WORDS])))
        perplexities = numbers(results["perplexity"])
        totals.add_to_histogram("perplexity", perplexities[~np.isnan(perplexities)])
        return perplexities

    def summarize(self, totals: Totals, sample: pa.ChunkedArray | None) -> PerplexitySummary:
        return summarize_perplexity(self.settings, totals, bool(self.reading.group_column))

    @classmethod
    def present(cls, summary: Mapping[str, Any]) -> Presentation:
        return present_perplexity(summary)

    def excerpt(self, row: Rows) -> Excerpt:
        """The row's first window, decoded again for each token's NLL."""
        passage = self.prepare(row).passages[0]
        window = passage.windows[0]
        nlls = self.decode([replace(passage, windows=[window])])[0][:, 0, 0]
        start = max(0, window.first - _EXCERPT_HISTORY)
        stop = window.first + min(len(nlls), _EXCERPT_TOKENS)
        tokens = []
        for position, spelling in enumerate(self.tokenizer.spell(passage.ids[start:stop]), start):
            scored = position - window.first
            counts = scored >= 0 and (passage.counted is None or passage.counted[scored])
            tokens.append((spelling, float(nlls[scored]) if counts else None))
        return Excerpt(tokens, is_cut=stop < len(passage.ids))
