"""Score rows with a language model: lay windows over each, decode them, and sum the NLLs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.ragged import Ragged, runs_within
from tokenmill.errors import NOT_FINITE, JobError, RowError
from tokenmill.io.source.reading import Reading
from tokenmill.tasks.agreement import rows_with_more_bits, within
from tokenmill.tasks.base import Prepared, Rows, Task, rows_without
from tokenmill.tasks.perplexity import PerplexityOptions
from tokenmill.tasks.perplexity.corpus import WINDOW_READING, window_passage, window_tables
from tokenmill.tasks.perplexity.passages import (
    NO_TEXT,
    Passage,
    PassageMaker,
    Passages,
    document_passages,
)
from tokenmill.tasks.perplexity.resolve import PerplexityResolver
from tokenmill.tasks.perplexity.settings import ScoreSettings
from tokenmill.tasks.perplexity.summary import (
    PerplexitySummary,
    bits_per_byte,
    perplexity_of,
    present_perplexity,
    squares_behind,
    summarize_perplexity,
)
from tokenmill.tasks.perplexity.windows import Windows
from tokenmill.tasks.presentation import Excerpt, Presentation
from tokenmill.tasks.resolve import Resolved
from tokenmill.tasks.results import list_column, numbers, results_table
from tokenmill.tasks.totals import Totals

MAX_GROUPS = 100_000
_TOTALS_OF_A_GROUP = 6  # at most
_SLICES_DECODED = 4  # the tokens of the windows that are decoded at once, in slices
_EXCERPT_TOKENS = 300
_EXCERPT_HISTORY = 30  # tokens shown before the first that is scored

_SQUARES = "\0squares"
_BYTES = "\0bytes"
_WORDS = "\0words"
_SUMMED_COLUMNS = {"nll": "nll", "squares": _SQUARES, "n_scored": "n_scored", "bytes": _BYTES}


@dataclass
class PreparedPassages(Prepared):
    source: Rows
    rows: np.ndarray  # [passage]: those without an error
    passages: Passages


class Scored(NamedTuple):
    """The passages whose measures are finite."""

    prepared: PreparedPassages
    kept: np.ndarray  # their numbers
    measures: Ragged  # for each [token that counts, model, measure]; the first measure is the NLL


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
        return max(1 << 13, 8 * self.threads * self.settings.context, self.backend.tokens_at_once)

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
        errors: dict[int, str] = {}
        passages = self._of_plain_texts(rows)
        if passages is None:
            good = []
            for row, passage in enumerate(self._of_each_row(rows)):
                if isinstance(passage, RowError):
                    errors[row] = str(passage)
                else:
                    good.append(passage)
            passages = Passages.of(good)
        good_rows = rows_without(errors, len(rows.values))
        n_tokens = np.zeros(len(rows.values), np.int64)
        n_tokens[good_rows] = passages.tokens.lengths
        return PreparedPassages(n_tokens, errors, rows, good_rows, passages)

    def _of_plain_texts(self, rows: Rows) -> Passages | None:
        scores_all = rows.second_values is None and self.settings.chat_turns == "all"
        if self.settings.protocol != "document" or not scores_all:
            return None
        texts = self.tokenizer.plain_texts(rows.values)
        if texts is None:
            return None
        return document_passages(self.tokenizer, self.settings, texts)

    def _of_each_row(self, rows: Rows) -> list[Passage | RowError]:
        if not self.settings.joined:
            maker = PassageMaker(self.tokenizer, self.settings)
            return maker.of_rows(list(rows.values), rows.second_values)
        windows = zip(rows.values, rows.second_values or [], strict=True)
        return [window_passage(self.tokenizer, ids, n_scored) for ids, n_scored in windows]

    def run(self, prepared: PreparedPassages) -> Ragged:
        """[scored token, model, measure] for each passage."""
        passages = prepared.passages
        precomputed = prepared.source.precomputed
        if not precomputed:
            return Ragged.with_lengths(self.decode(passages, passages.windows), passages.n_scored)
        is_known = np.isin(prepared.rows, list(precomputed))
        unknown = passages.windows.selected(~is_known[passages.windows.passage])
        decoded = self.decode(passages, unknown)
        measures = np.empty((passages.n_scored.sum(), *decoded.shape[1:]))
        measures[~is_known.repeat(passages.n_scored)] = decoded
        outputs = Ragged.with_lengths(measures, passages.n_scored)
        for passage in np.flatnonzero(is_known).tolist():
            outputs.row(passage)[:] = precomputed[prepared.rows[passage]]
        return outputs

    def decode(self, passages: Passages, windows: Windows) -> np.ndarray:
        """[scored token, model, measure] for those of their windows, end to end."""
        from tokenmill.core.inference.scoring import measure_windows

        decoded = [self._blank_measures(0)]
        # Windows overlap, so only some of them are cut out of their passages at a time.
        for part in runs_within(windows.end - windows.start, _SLICES_DECODED * self.slice_tokens):
            some = windows.selected(part)
            tokens = some.cut(passages.tokens, passages.bos)
            decoded.append(measure_windows(self.backend, tokens, some.n_scored))
        return np.concatenate(decoded)

    def _blank_measures(self, tokens: int) -> np.ndarray:
        measures = 1 if len(self.models) == 1 else 3
        return np.zeros((tokens, len(self.models), measures))

    def finish(self, prepared: PreparedPassages, outputs: Ragged) -> pa.Table:
        (overflows,) = (~np.isfinite(outputs.values).all(axis=(1, 2))).nonzero()
        failed = outputs.rows_at(overflows)
        errors = prepared.errors | dict.fromkeys(prepared.rows[failed].tolist(), NOT_FINITE)
        kept = rows_without(failed, len(outputs))
        measures = prepared.passages.that_count(outputs).subset(kept)
        columns = self.columns(Scored(prepared, kept, measures))
        return results_table(prepared.rows[kept], columns, errors)

    def columns(self, scored: Scored) -> dict[str, pa.Array]:
        prepared, kept, measures = scored
        passages = prepared.passages
        token_nlls = measures.values[:, 0, 0]
        counts = measures.lengths
        nlls = Ragged(token_nlls, measures.offsets).sums()
        squares = Ragged(np.square(token_nlls), measures.offsets).sums()
        sizes = passages.n_bytes[kept]
        has_no_size = (sizes == NO_TEXT) | (counts == 0)
        known_sizes = np.where(has_no_size, 0, sizes)
        perplexities = list(map(perplexity_of, nlls.tolist(), counts.tolist()))
        bits = list(map(bits_per_byte, nlls.tolist(), known_sizes.tolist()))
        columns = {
            "n_tokens": pa.array(passages.tokens.lengths[kept]),
            "perplexity": pa.array(perplexities, pa.float64()),
            "nll": pa.array(nlls),
            "n_scored": pa.array(counts),
            "bits_per_byte": pa.array(bits, pa.float64()),
            _SQUARES: pa.array(squares),
            _BYTES: pa.array(sizes, mask=has_no_size),
        }
        if self.settings.protocol == "lm-eval":
            values = prepared.source.values
            words = [self._words(values[row]) for row in prepared.rows[kept].tolist()]
            columns[_WORDS] = pa.array(words, pa.int64())
        if self.settings.per_token:
            targets = passages.that_count(passages.scored_tokens()).subset(kept)
            columns["token_ids"] = list_column(targets.values, counts)
            columns["token_logprobs"] = list_column(-token_nlls.astype(np.float32), counts)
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

    def join(self, values: Iterator[Any]) -> Iterator[tuple[pa.Table, float]]:
        return window_tables(self.tokenizer, self.settings, values)

    def run_section(self, prepared: PreparedPassages, index: int, count: int) -> np.ndarray:
        if prepared.errors:
            return np.zeros(0)
        windows = prepared.passages.windows
        start = len(windows.start) * index // count
        stop = len(windows.start) * (index + 1) // count
        return self.decode(prepared.passages, windows.selected(slice(start, stop)))

    def outline(self, prepared: PreparedPassages) -> pa.Table:
        n_scored = prepared.passages.n_scored
        measures = self._blank_measures(n_scored.sum())
        return self.finish(prepared, Ragged.with_lengths(measures, n_scored))

    def with_estimates(
        self, results: pa.Table, totals: Totals, groups: Sequence[str] | None
    ) -> pa.Table:
        """Squares go by a row's NLL alone, so that rows with the same text get the same."""
        ratios: float | list[float] = _squares_per_nat(totals, "")
        if groups is not None:
            ratios = [_squares_per_nat(totals, f"group/{group}/") for group in groups]
        squares = pa.array(numbers(results["nll"]) * ratios, from_pandas=True)  # NaN is null
        return results.set_column(results.column_names.index(_SQUARES), _SQUARES, squares)

    def totals_behind(self, summary: Mapping[str, Any]) -> Totals:
        by_prefix = {"": summary}
        for group, figures in summary.get("groups", {}).items():
            by_prefix[f"group/{group}/"] = figures
        totals = Totals()
        for prefix, figures in by_prefix.items():
            totals.add_real(prefix + "nll", [figures["nll"]])
            totals.add_real(prefix + "squares", [squares_behind(figures)])
        return totals

    def fragile_rows(self, prepared: PreparedPassages) -> list[int]:
        from tokenmill.core.inference.routing import route_windows
        from tokenmill.core.inference.scoring import model_inputs

        passages = prepared.passages
        windows = passages.windows
        sequences = model_inputs(windows.cut(passages.tokens, passages.bos), windows.n_scored)
        routes = route_windows(self.arithmetic[0], sequences)
        return rows_with_more_bits(routes, prepared.rows[windows.passage])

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
            totals.add_real(name, values)
            for group, rows in members.items():
                totals.add_real(f"group/{group}/{name}", values[rows])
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
        passages = self.prepare(row).passages
        ids = passages.tokens.row(0)
        first = int(passages.windows.first[0])
        nlls = self.decode(passages, passages.windows.selected(slice(1)))[:, 0, 0]
        start = max(0, first - _EXCERPT_HISTORY)
        stop = first + min(len(nlls), _EXCERPT_TOKENS)
        tokens = []
        for position, spelling in enumerate(self.tokenizer.spell(ids[start:stop]), start):
            scored = position - first
            counts = scored >= 0 and (passages.counted is None or passages.counted[scored])
            tokens.append((spelling, float(nlls[scored]) if counts else None))
        return Excerpt(tokens, is_cut=stop < len(ids))


def _squares_per_nat(totals: Totals, prefix: str) -> float:
    nll = totals.real(prefix + "nll")
    return totals.real(prefix + "squares") / nll if nll else 0.0
