"""The compare task, for language models and for embedding models."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.tasks.base import Rows, lists, matrix_rows, results
from tokenmill.tasks.embed.task import EmbedTask
from tokenmill.tasks.perplexity.passages import Passage
from tokenmill.tasks.perplexity.task import PerplexityTask, exp, standard_error
from tokenmill.tasks.totals import Totals

SAMPLED_VECTORS = "sampled_vectors"
NEIGHBOURS, NEIGHBOUR_SAMPLE = 10, 4096
_SUMS = (
    "log_ratio",
    "log_ratio_squares",
    "kl",
    "kl_squares",
    "same_top",
    "delta_p",
    "delta_p_squares",
)
_ROW_SUMS, _TOKEN_KL = "\0sums", "\0token_kl"
_PER_CANDIDATE = pa.list_(pa.float64())


def _token_terms(measures: np.ndarray) -> np.ndarray:
    """[candidate, sum, token], in the order of _SUMS."""
    nll, kl, same_top = measures.transpose(2, 1, 0)
    log_ratio, delta_p = nll[1:] - nll[0], np.exp(-nll[1:]) - np.exp(-nll[0])
    return np.ascontiguousarray(
        np.stack(
            [log_ratio, log_ratio**2, kl[1:], kl[1:] ** 2, same_top[1:], delta_p, delta_p**2],
            axis=1,
        )
    )


def _flat(column: pa.ChunkedArray, *shape: int) -> np.ndarray:
    return np.asarray(column.combine_chunks().flatten().to_numpy()).reshape(-1, *shape)


class CompareLanguageModels(PerplexityTask):
    def fields(self) -> dict[str, pa.DataType]:
        return super().fields() | dict.fromkeys(
            ("candidate_perplexity", "kl", "top_agreement"), _PER_CANDIDATE
        )

    def columns(
        self, rows: Rows, found: dict[int, tuple[Passage, np.ndarray]]
    ) -> dict[str, pa.Array]:
        measures, others = [m for _, m in found.values()], len(self.models) - 1
        sums = np.array([_token_terms(m).sum(axis=2) for m in measures]).reshape(
            len(found), others * len(_SUMS)
        )
        means = [m[:, 1:].mean(axis=0).T.tolist() if len(m) else [None] * 3 for m in measures]
        return super().columns(rows, found) | {
            "candidate_perplexity": pa.array(
                [nll and [exp(x) for x in nll] for nll, _, _ in means], _PER_CANDIDATE
            ),
            "kl": pa.array([kl for _, kl, _ in means], _PER_CANDIDATE),
            "top_agreement": pa.array([same for _, _, same in means], _PER_CANDIDATE),
            _ROW_SUMS: matrix_rows(sums),
            _TOKEN_KL: lists(
                np.concatenate([[], *(m[:, 1:, 1].ravel() for m in measures)]),
                [len(m) * others for m in measures],
            ),
        }

    def count(self, results: pa.Table, totals: Totals, groups: Sequence[str] | None) -> np.ndarray:
        super().count(results, totals, groups)
        others = len(self.models) - 1
        sums, token_kl = (
            _flat(results[_ROW_SUMS], others, len(_SUMS)),
            _flat(results[_TOKEN_KL], others),
        )
        for candidate in range(others):
            for index, name in enumerate(_SUMS):
                totals.add_real(f"{candidate}/{name}", sums[:, candidate, index].tolist())
            totals.add_to_histogram(f"kl{candidate}", token_kl[:, candidate])
        return np.array([max(row) if row else math.nan for row in results["kl"].to_pylist()])

    def summarize(self, totals: Totals) -> dict[str, Any]:
        summary = super().summarize(totals)
        count, candidates = summary["n_scored"], []
        for number, model in enumerate(self.job.models[1:]):
            candidates.append({"model": model.label, "bytes": model.size})
            if count:
                sums = {name: totals.real(f"{number}/{name}") for name in _SUMS}
                ratio = exp(sums["log_ratio"] / count)
                error = standard_error(sums["log_ratio"], sums["log_ratio_squares"], count)
                candidates[-1] |= {
                    "perplexity": summary["perplexity"] * ratio,
                    "ratio": ratio,
                    "ratio_stderr": error and ratio * error,
                    "mean_kl": sums["kl"] / count,
                    "kl_stderr": standard_error(sums["kl"], sums["kl_squares"], count),
                    "kl_quantiles": totals.quantiles(f"kl{number}", (0.5, 0.9, 0.99, 0.999, 1)),
                    "top_agreement": sums["same_top"] / count,
                    "mean_delta_p": sums["delta_p"] / count,
                    "rms_delta_p": math.sqrt(sums["delta_p_squares"] / count),
                    "histogram": totals.coarse_histogram(f"kl{number}"),
                }
        return summary | {"model_bytes": self.job.models[0].size, "candidates": candidates}


class CompareEmbeddings(EmbedTask):
    def fields(self) -> dict[str, pa.DataType]:
        return {
            "cosine": _PER_CANDIDATE,
            "truncated": pa.bool_(),
            SAMPLED_VECTORS: pa.list_(pa.float32()),
        }

    def compute(self, rows: Rows) -> pa.Table:
        from tokenmill.core.inference.pooling import cosines

        found = [self.embedder.embed(rows.values, model) for model in range(len(self.models))]
        errors = {row: error for one in reversed(found) for row, error in one.errors.items()}
        base, *others = vectors = [one.vectors[~np.isin(one.rows, list(errors))] for one in found]
        good = ~np.isin(found[0].rows, list(errors))
        columns = {name: column.filter(good) for name, column in self.lengths(found[0]).items()}
        columns["cosine"] = matrix_rows(np.column_stack([cosines(base, other) for other in others]))
        return results(
            found[0].rows[good],
            columns | {SAMPLED_VECTORS: matrix_rows(np.hstack(vectors))},
            errors,
        )

    def count(self, results: pa.Table, totals: Totals, groups: Sequence[str] | None) -> np.ndarray:
        super().count(results, totals, groups)
        for candidate, cosines in enumerate(_flat(results["cosine"], len(self.models) - 1).T):
            totals.add_real(f"{candidate}/cosine", cosines.tolist())
            totals.add_to_histogram(f"drift{candidate}", 1 - cosines)
        return np.array(
            [1 - min(row) if row else math.nan for row in results["cosine"].to_pylist()]
        )

    def summarize(self, totals: Totals) -> dict[str, Any]:
        count, candidates = totals.counts["rows"] - totals.counts["failed_rows"], []
        for number, model in enumerate(self.job.models[1:]):
            candidates.append({"model": model.label, "bytes": model.size})
            if drifts := totals.quantiles(f"drift{number}", (0.5, 0.99, 1)):
                candidates[-1] |= {
                    "mean_cosine": totals.real(f"{number}/cosine") / count,
                    "worst_cosine": 1 - drifts["1"],
                    "drift_quantiles": drifts,
                    "histogram": totals.coarse_histogram(f"drift{number}"),
                }
        return super().summarize(totals) | {
            "model_bytes": self.job.models[0].size,
            "candidates": candidates,
        }

    def neighbour_agreement(self, sampled: pa.ChunkedArray) -> list[float | None]:
        """The share of each sampled row's nearest neighbours, by cosine, that a candidate keeps."""
        vectors = _flat(sampled, len(self.models), self.settings.dimensions)
        # A repeated text would tie with its copies, so each counts once.
        vectors = vectors[np.sort(np.unique(vectors[:, 0], axis=0, return_index=True)[1])]
        if (count := min(NEIGHBOURS, (len(vectors) - 1) // 2)) < 1:
            return [None] * (len(self.models) - 1)
        nearest = []
        for own in vectors.swapaxes(0, 1):
            own = own / np.maximum(np.linalg.norm(own, axis=1, keepdims=True), 1e-12)
            distances = -own @ own.T
            np.fill_diagonal(distances, np.inf)
            nearest.append(np.argpartition(distances, count - 1, axis=1)[:, :count].copy())
        return [
            float((nearest[0][:, :, None] == other[:, None]).any(axis=2).mean())
            for other in nearest[1:]
        ]
