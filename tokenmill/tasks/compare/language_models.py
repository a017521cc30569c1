"""Compare language models token by token, as llama-perplexity's --kl-divergence does."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import UNSET, UnsetType

from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.progress import file_size
from tokenmill.tasks.agreement import within
from tokenmill.tasks.compare.candidates import (
    PER_CANDIDATE,
    WORST_ROWS_CAPTION,
    Candidate,
    check_vocabularies,
    histograms,
    short_names,
)
from tokenmill.tasks.perplexity.settings import ScoreSettings
from tokenmill.tasks.perplexity.summary import (
    PerplexitySummary,
    exp,
    present_protocol,
    shading_caption,
    standard_error,
)
from tokenmill.tasks.perplexity.task import PerplexityTask, Scored
from tokenmill.tasks.presentation import Presentation, Scatter, Table, number
from tokenmill.tasks.resolve import Resolved
from tokenmill.tasks.results import flattened, list_column, matrix_column
from tokenmill.tasks.totals import Totals

# What is summed over tokens, for each candidate.
_SUMS = (
    "log_ratio",
    "log_ratio_squares",
    "kl",
    "kl_squares",
    "same_top",
    "delta_p",
    "delta_p_squares",
)
_ROW_SUMS = "\0sums"
_TOKEN_KL = "\0token_kl"
_KL_QUANTILES = (0.5, 0.9, 0.99, 0.999, 1)
_HEADER = [
    "Model",
    "Size",
    "Perplexity",
    "Ratio",
    "Mean KL",
    "99% KL",
    "99.9% KL",
    "Same top",
    "Mean Δp",
    "RMS Δp",
]


class LanguageCandidate(Candidate, kw_only=True):
    perplexity: float | UnsetType = UNSET
    ratio: float | UnsetType = UNSET
    ratio_stderr: float | UnsetType | None = UNSET
    mean_kl: float | UnsetType = UNSET
    kl_stderr: float | UnsetType | None = UNSET
    kl_quantiles: dict[str, float] | UnsetType | None = UNSET
    top_agreement: float | UnsetType = UNSET
    mean_delta_p: float | UnsetType = UNSET
    rms_delta_p: float | UnsetType = UNSET


class LanguageComparison(PerplexitySummary, kw_only=True):
    model_bytes: int
    candidates: list[LanguageCandidate]


class CompareLanguageModels(PerplexityTask):
    """A token's measures, for each model, are its NLL, the KL and whether the top token agrees."""

    based_on = "perplexity"
    restores_hidden_columns = False  # its quantiles need each token's KL

    @classmethod
    def resolve(cls, models: Sequence[ModelFile], options: Any) -> Resolved:
        resolved = super().resolve(models, options)
        assert isinstance(resolved.settings, ScoreSettings)
        check_vocabularies(models, resolved.text)
        for other in models[1:]:  # each runs with the base's settings, and must be able to
            super().resolve([other], replace(options, context=resolved.settings.context))
        return resolved

    def fields(self) -> dict[str, pa.DataType]:
        own = dict.fromkeys(("candidate_perplexity", "kl", "top_agreement"), PER_CANDIDATE)
        return super().fields() | own

    def columns(self, scored: Scored) -> dict[str, pa.Array]:
        candidates = len(self.models) - 1
        count = len(scored.measures)
        sums = np.zeros((count, candidates * len(_SUMS)))
        perplexities: list[list[float] | None] = [None] * count
        mean_kls: list[list[float] | None] = [None] * count
        agreements: list[list[float] | None] = [None] * count
        token_kls = scored.measures.values[:, 1:, 1].ravel()
        for index, measures in enumerate(scored.measures.rows()):
            sums[index] = _token_terms(measures).sum(axis=2).ravel()
            if len(measures):
                nll, kl, same_top = measures[:, 1:].mean(axis=0).T.tolist()
                perplexities[index] = [exp(value) for value in nll]
                mean_kls[index] = kl
                agreements[index] = same_top
        return super().columns(scored) | {
            "candidate_perplexity": pa.array(perplexities, PER_CANDIDATE),
            "kl": pa.array(mean_kls, PER_CANDIDATE),
            "top_agreement": pa.array(agreements, PER_CANDIDATE),
            _ROW_SUMS: matrix_column(sums),
            _TOKEN_KL: list_column(token_kls, candidates * scored.measures.lengths),
        }

    def values_agree(self, a: pa.Table, b: pa.Table, error: float) -> bool:
        """`top_agreement` is left out: any error at all can break a tie the other way."""
        our_nlls = np.log(flattened(a["candidate_perplexity"]))
        their_nlls = np.log(flattened(b["candidate_perplexity"]))
        return (
            super().values_agree(a, b, error)
            and within(our_nlls, their_nlls, error)
            and within(flattened(a["kl"]), flattened(b["kl"]), error)
        )

    def count(self, results: pa.Table, totals: Totals, groups: Sequence[str] | None) -> np.ndarray:
        super().count(results, totals, groups)
        candidates = len(self.models) - 1
        sums = flattened(results[_ROW_SUMS]).reshape(-1, candidates, len(_SUMS))
        token_kls = flattened(results[_TOKEN_KL]).reshape(-1, candidates)
        for candidate in range(candidates):
            for index, name in enumerate(_SUMS):
                totals.add_real(f"{candidate}/{name}", sums[:, candidate, index])
            totals.add_to_histogram(f"kl{candidate}", token_kls[:, candidate])
        return np.array([max(kls) if kls else math.nan for kls in results["kl"].to_pylist()])

    def summarize(self, totals: Totals, sample: pa.ChunkedArray | None) -> LanguageComparison:
        base = super().summarize(totals, sample)
        candidates = []
        for index, model in enumerate(self.models[1:]):
            candidates.append(_candidate(index, model, base, totals))
        return LanguageComparison(
            **msgspec.structs.asdict(base), model_bytes=self.models[0].size, candidates=candidates
        )

    @classmethod
    def present(cls, summary: Mapping[str, Any]) -> Presentation:
        own = msgspec.convert(summary, LanguageComparison)
        base, *names = short_names(summary["model"], own.candidates)
        base_row = [base, file_size(own.model_bytes), number(own.perplexity, ",.3f", own.stderr)]
        rows = [base_row + [""] * (len(_HEADER) - len(base_row))]
        points = [(base, own.model_bytes, 0.0)]
        for name, candidate in zip(names, own.candidates, strict=True):
            rows.append([name, *_cells(candidate)])
            points.append((name, candidate.bytes, candidate.mean_kl or 0.0))
        shown = present_protocol(own)
        shown.tables = [Table(_HEADER, rows, noun="models")]
        shown.histograms = histograms(names, own.candidates, "KL divergence of a token")
        shown.scatter = Scatter("Mean KL divergence", points)
        shown.worst_rows_caption = f"{WORST_ROWS_CAPTION} {shading_caption('the base model')}"
        return shown


def _token_terms(measures: np.ndarray) -> np.ndarray:
    """[candidate, sum, token], in the order of _SUMS."""
    nll, kl, same_top = measures.transpose(2, 1, 0)  # each [model, token]
    log_ratio = nll[1:] - nll[0]
    delta_p = np.exp(-nll[1:]) - np.exp(-nll[0])
    terms = [log_ratio, log_ratio**2, kl[1:], kl[1:] ** 2, same_top[1:], delta_p, delta_p**2]
    return np.ascontiguousarray(np.stack(terms, axis=1))


def _candidate(
    index: int, model: ModelFile, base: PerplexitySummary, totals: Totals
) -> LanguageCandidate:
    if base.perplexity is None:
        return LanguageCandidate(model=model.label, bytes=model.size)
    count = base.n_scored
    sums = {name: totals.real(f"{index}/{name}") for name in _SUMS}
    ratio = exp(sums["log_ratio"] / count)
    error = standard_error(sums["log_ratio"], sums["log_ratio_squares"], count)
    return LanguageCandidate(
        model=model.label,
        bytes=model.size,
        perplexity=base.perplexity * ratio,
        ratio=ratio,
        ratio_stderr=None if error is None else ratio * error,
        mean_kl=sums["kl"] / count,
        kl_stderr=standard_error(sums["kl"], sums["kl_squares"], count),
        kl_quantiles=totals.quantiles(f"kl{index}", _KL_QUANTILES),
        top_agreement=sums["same_top"] / count,
        mean_delta_p=sums["delta_p"] / count,
        rms_delta_p=math.sqrt(sums["delta_p_squares"] / count),
        histogram=totals.coarse_histogram(f"kl{index}"),
    )


def _cells(candidate: LanguageCandidate) -> list[str]:
    quantiles = candidate.kl_quantiles or {}
    return [
        file_size(candidate.bytes),
        number(candidate.perplexity, ",.3f"),
        number(candidate.ratio, error=candidate.ratio_stderr),
        number(candidate.mean_kl, ".3g"),
        number(quantiles.get("0.99"), ".3g"),
        number(quantiles.get("0.999"), ".3g"),
        number(candidate.top_agreement, ".2%"),
        number(candidate.mean_delta_p, ".2%"),
        number(candidate.rms_delta_p, ".2%"),
    ]
