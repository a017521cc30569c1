"""The perplexity task."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.errors import NOT_FINITE, JobError, RowError
from tokenmill.tasks.base import Rows, Task, lists, numbers, results
from tokenmill.tasks.perplexity.passages import Passage, Passages
from tokenmill.tasks.perplexity.windows import Window
from tokenmill.tasks.settings import ScoreSettings
from tokenmill.tasks.totals import Totals

QUANTILES = (0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99)
MAX_GROUPS = 100_000
_SQUARES, _BYTES, _WORDS = "\0squares", "\0bytes", "\0words"
_WINDOWS_AT_ONCE = 256
_LARGEST_EXPONENT = 700


def exp(value: float) -> float:
    return math.exp(min(value, _LARGEST_EXPONENT))


def standard_error(total: float, squares: float, count: int) -> float | None:
    """Of a mean over tokens, which it takes to be independent, as llama-perplexity does."""
    return (
        math.sqrt(max(0, squares / count - (total / count) ** 2) / (count - 1))
        if count > 1
        else None
    )


class PerplexityTask(Task):
    @cached_property
    def settings(self) -> ScoreSettings:
        assert isinstance(self.job.settings, ScoreSettings)
        return self.job.settings

    @cached_property
    def slice_tokens(self) -> int:  # type: ignore[override]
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

    def passages(self, rows: Rows) -> list[Passage | RowError]:
        if not self.settings.joined:
            return Passages(self.tokenizer, self.settings).of_rows(rows.values, rows.seconds)
        return [
            self._staged_window(ids, scored)
            for ids, scored in zip(rows.values, rows.seconds or [], strict=True)
        ]

    def _staged_window(self, value: Any, scored: int) -> Passage | RowError:
        if isinstance(value, RowError):
            return value
        ids = np.array(value, np.int32)
        n_bytes = (
            self.tokenizer.splitter.count_bytes(ids[-scored:])
            if self.tokenizer.is_text("")
            else None
        )
        return Passage(ids, [Window(0, len(ids) - scored, len(ids))], None, n_bytes)

    def decode(self, passages: Sequence[Passage], share: slice = slice(None)) -> list[np.ndarray]:
        """[scored token, model, measure] for each passage, over the given share of its windows."""
        from tokenmill.core.inference.scoring import measure_windows

        def measured() -> Iterator[np.ndarray]:
            windows = (
                (w.cut(p.ids, p.bos), w.end - w.first) for p in passages for w in p.windows[share]
            )
            while some := list(islice(windows, _WINDOWS_AT_ONCE * self.threads)):
                yield from measure_windows(self.backend, some)

        found, nothing = (
            measured(),
            np.zeros((0, len(self.models), 1 if len(self.models) == 1 else 3)),
        )
        return [
            np.concatenate([nothing, *islice(found, len(passage.windows[share]))])
            for passage in passages
        ]

    def measure(self, rows: Rows) -> tuple[dict[int, tuple[Passage, np.ndarray]], dict[int, str]]:
        passages = dict(enumerate(self.passages(rows)))
        errors = {
            index: str(passage)
            for index, passage in passages.items()
            if isinstance(passage, RowError)
        }
        good = {
            index: passage for index, passage in passages.items() if isinstance(passage, Passage)
        }
        known = rows.measured or {}
        decoded = iter(
            self.decode([passage for index, passage in good.items() if index not in known])
        )
        found = {}
        for index, passage in good.items():
            measures = known[index] if index in known else next(decoded)
            if np.isfinite(measures).all():
                found[index] = (
                    passage,
                    measures if passage.counted is None else measures[passage.counted],
                )
            else:
                errors[index] = NOT_FINITE
        return found, errors

    def compute(self, rows: Rows) -> pa.Table:
        found, errors = self.measure(rows)
        return results(list(found), self.columns(rows, found), errors)

    def columns(
        self, rows: Rows, found: dict[int, tuple[Passage, np.ndarray]]
    ) -> dict[str, pa.Array]:
        passages = [passage for passage, _ in found.values()]
        surprises = [np.ascontiguousarray(measures[:, 0, 0]) for _, measures in found.values()]
        sums, counts = [float(row.sum()) for row in surprises], [len(row) for row in surprises]
        sizes = [
            passage.n_bytes if count else None
            for passage, count in zip(passages, counts, strict=True)
        ]
        columns = {
            "n_tokens": pa.array([len(passage.ids) for passage in passages], pa.int64()),
            "perplexity": pa.array(
                [exp(s / n) if n else None for s, n in zip(sums, counts, strict=True)], pa.float64()
            ),
            "nll": pa.array(sums, pa.float64()),
            "n_scored": pa.array(counts, pa.int64()),
            "bits_per_byte": pa.array(
                [s / n / math.log(2) if n else None for s, n in zip(sums, sizes, strict=True)],
                pa.float64(),
            ),
            _SQUARES: pa.array([float(np.square(row).sum()) for row in surprises], pa.float64()),
            _BYTES: pa.array(sizes, pa.int64()),
        }
        if self.settings.protocol == "lm-eval":
            texts = [rows.values[index] for index in found]
            columns[_WORDS] = pa.array(
                [len(re.split(r"\s+", t)) if self.tokenizer.is_text(t) else None for t in texts],
                pa.int64(),
            )
        if self.settings.per_token:
            columns["token_ids"] = lists(
                np.concatenate([np.zeros(0, np.int32), *(p.targets for p in passages)]), counts
            )
            columns["token_logprobs"] = lists(
                -np.concatenate([[], *surprises]).astype(np.float32), counts
            )
        return columns

    def count(
        self, results: pa.Table, totals: Totals, groups: Sequence[str] | None
    ) -> np.ndarray | None:
        sums = {
            name: np.nan_to_num(numbers(results[name]))
            for name in ("nll", _SQUARES, "n_scored", _BYTES)
        }
        members: dict[str, list[int] | slice] = {"": slice(None)}
        for index, group in enumerate(groups or ()):
            members.setdefault(f"group/{group}/", []).append(index)  # type: ignore[union-attr]
        for prefix, rows in members.items():
            for name, values in sums.items():
                totals.add_real(prefix + name.lstrip("\0"), values[rows].tolist())
            if isinstance(rows, list):
                totals.counts[f"group_rows/{prefix[6:-1]}"] += len(rows)
        if len(totals.counts) > 6 * MAX_GROUPS:
            raise JobError(
                f"--group-by has more than {MAX_GROUPS:,} values; group the output's rows instead."
            )
        if _WORDS in results.column_names:
            totals.counts["words"] += int(np.nansum(numbers(results[_WORDS])))
        perplexities = numbers(results["perplexity"])
        totals.add_to_histogram("perplexity", perplexities[~np.isnan(perplexities)])
        return perplexities

    def summarize(self, totals: Totals) -> dict[str, Any]:
        settings, nll = self.settings, totals.real("nll")
        summary = _figures(totals, "") | {
            "protocol": settings.protocol,
            "context": settings.context,
            "stride": settings.stride,
        }
        if settings.protocol == "lm-eval":
            for unit, count in (("word", totals.counts["words"]), ("byte", totals.real("bytes"))):
                summary[f"{unit}_perplexity"] = exp(nll / count) if count else None
        summary |= {
            "quantiles": totals.quantiles("perplexity", QUANTILES),
            "histogram": totals.coarse_histogram("perplexity"),
        }
        if self.job.reading.group_column:
            groups = sorted(totals.under("group_rows").items())
            summary["groups"] = {
                name: {"rows": rows} | _figures(totals, f"group/{name}/") for name, rows in groups
            }
        return summary


def _figures(totals: Totals, prefix: str) -> dict[str, Any]:
    nll, squares, count, size = (
        totals.real(prefix + name) for name in ("nll", "squares", "n_scored", "bytes")
    )
    perplexity, error = (
        exp(nll / count) if count else None,
        standard_error(nll, squares, int(count)),
    )
    return {
        "perplexity": perplexity,
        "stderr": perplexity * error if perplexity and error is not None else None,
        "nll": nll,
        "n_scored": int(count),
        "bits_per_byte": nll / size / math.log(2) if size else None,
    }
