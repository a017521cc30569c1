"""Compare embedding models by each row's cosine, and by the neighbours that they give it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import UNSET, UnsetType

from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.errors import RequestError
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
from tokenmill.tasks.embed.pieces import Pieces
from tokenmill.tasks.embed.settings import EmbedSettings
from tokenmill.tasks.embed.task import EmbedSummary, EmbedTask, length_columns
from tokenmill.tasks.embed.vectors import finish_vectors
from tokenmill.tasks.presentation import Presentation, Scatter, Table, number
from tokenmill.tasks.resolve import Resolved, gives_ids
from tokenmill.tasks.results import flattened, matrix_column, results_table
from tokenmill.tasks.totals import Totals

_SAMPLED_VECTORS = "sampled_vectors"  # every model's, end to end
_NEIGHBOURS = 10
_DRIFT_QUANTILES = (0.5, 0.99, 1)  # a row's drift is 1 less its cosine
_HEADER = ["Model", "Size", "Mean cosine", "Worst cosine", "Same neighbours"]


class EmbeddingCandidate(Candidate, kw_only=True):
    mean_cosine: float | UnsetType = UNSET
    worst_cosine: float | UnsetType = UNSET
    drift_quantiles: dict[str, float] | UnsetType = UNSET
    neighbour_agreement: float | None


class EmbeddingComparison(EmbedSummary, kw_only=True):
    model_bytes: int
    candidates: list[EmbeddingCandidate]


class CompareEmbeddings(EmbedTask):
    based_on = "embed"
    sampled_column = _SAMPLED_VECTORS

    @classmethod
    def document_defaults(cls, one_result_a_row: bool) -> dict[str, Any]:
        return super().document_defaults(one_result_a_row=True)

    @classmethod
    def resolve(cls, models: Sequence[ModelFile], options: Any) -> Resolved:
        resolved = super().resolve(models, options)
        text, settings, _ = resolved
        assert isinstance(settings, EmbedSettings)
        if settings.pooling == "none" or settings.chunked:
            raise RequestError("compare needs one vector a row; use another --pooling or --long.")
        check_vocabularies(models, text)
        # Each candidate runs with the base's settings, and must be able to.
        forced = replace(
            options, pooling=settings.pooling, max_tokens=settings.max_tokens, prompt_name=None
        )
        if not gives_ids(options):
            forced = replace(forced, add_bos=text.special.add_bos, add_eos=text.special.add_eos)
        base = models[0]
        for other in models[1:]:
            if other.transformer.vector_width != base.transformer.vector_width:
                raise RequestError(
                    f"{other.label} and {base.label} give vectors of different widths."
                )
            super().resolve([other], forced)
        return resolved

    def fields(self) -> dict[str, pa.DataType]:
        return {
            "cosine": PER_CANDIDATE,
            "truncated": pa.bool_(),
            _SAMPLED_VECTORS: pa.list_(pa.float32()),
        }

    def finish(self, prepared: Pieces, outputs: list[np.ndarray]) -> pa.Table:
        from tokenmill.core.inference.pooling import cosines

        by_model = [finish_vectors(self.settings, prepared, pooled) for pooled in outputs]
        errors: dict[int, str] = {}  # a row that fails with one model fails with all
        for embedded in by_model:
            errors |= embedded.errors
        good = []
        for embedded in by_model:
            kept = np.flatnonzero(~np.isin(embedded.rows, list(errors)))
            good.append(embedded.selected(kept, embedded.vectors[kept]))
        base, *candidates = good
        similarities = [cosines(base.vectors, candidate.vectors) for candidate in candidates]
        columns = length_columns(base)
        columns["cosine"] = matrix_column(np.column_stack(similarities))
        columns[_SAMPLED_VECTORS] = matrix_column(np.hstack([own.vectors for own in good]))
        return results_table(base.rows, columns, errors)

    def values_agree(self, a: pa.Table, b: pa.Table, error: float) -> bool:
        """Both vectors of a cosine may turn by the error."""
        our_angles = np.arccos(flattened(a["cosine"]).clip(-1, 1))
        their_angles = np.arccos(flattened(b["cosine"]).clip(-1, 1))
        return within(our_angles, their_angles, 2 * error)

    def count(self, results: pa.Table, totals: Totals, groups: Sequence[str] | None) -> np.ndarray:
        super().count(results, totals, groups)
        by_candidate = flattened(results["cosine"]).reshape(-1, len(self.models) - 1).T
        for candidate, cosines in enumerate(by_candidate):
            totals.add_real(f"{candidate}/cosine", cosines)
            totals.add_to_histogram(f"drift{candidate}", 1 - cosines)
        by_row = results["cosine"].to_pylist()
        return np.array([1 - min(cosines) if cosines else math.nan for cosines in by_row])

    def summarize(self, totals: Totals, sample: pa.ChunkedArray | None) -> EmbeddingComparison:
        vectors = flattened(sample).reshape(-1, len(self.models), self.settings.dimensions)
        agreements = _neighbour_agreements(vectors)
        good_rows = totals.counts["rows"] - totals.counts["failed_rows"]
        candidates = []
        for index, model in enumerate(self.models[1:]):
            candidate = EmbeddingCandidate(
                model=model.label, bytes=model.size, neighbour_agreement=agreements[index]
            )
            drifts = totals.quantiles(f"drift{index}", _DRIFT_QUANTILES)
            if drifts:
                candidate.mean_cosine = totals.real(f"{index}/cosine") / good_rows
                candidate.worst_cosine = 1 - drifts["1"]
                candidate.drift_quantiles = drifts
                candidate.histogram = totals.coarse_histogram(f"drift{index}")
            candidates.append(candidate)
        base = msgspec.structs.asdict(super().summarize(totals, sample))
        return EmbeddingComparison(**base, model_bytes=self.models[0].size, candidates=candidates)

    @classmethod
    def present(cls, summary: Mapping[str, Any]) -> Presentation:
        own = msgspec.convert(summary, EmbeddingComparison)
        base, *names = short_names(summary["model"], own.candidates)
        rows = [[base, file_size(own.model_bytes), "", "", ""]]
        points = [(base, own.model_bytes, 0.0)]
        for name, candidate in zip(names, own.candidates, strict=True):
            rows.append([name, *_cells(candidate)])
            loss = 0.0 if candidate.mean_cosine is UNSET else 1 - candidate.mean_cosine
            points.append((name, candidate.bytes, loss))
        shown = super().present(summary)
        shown.tables = [Table(_HEADER, rows, noun="models")]
        shown.histograms = histograms(names, own.candidates, "1 - cosine of a row")
        shown.scatter = Scatter("1 - mean cosine", points)
        shown.worst_rows_caption = WORST_ROWS_CAPTION
        return shown


def _cells(candidate: EmbeddingCandidate) -> list[str]:
    return [
        file_size(candidate.bytes),
        number(candidate.mean_cosine, ".6f"),
        number(candidate.worst_cosine, ".6f"),
        number(candidate.neighbour_agreement, ".2%"),
    ]


def _neighbour_agreements(vectors: np.ndarray) -> list[float | None]:
    """For [row, model, dimension]: the fraction of nearest neighbours that each candidate keeps."""
    candidates = vectors.shape[1] - 1
    # A repeated text would tie with its copies, so each counts once.
    _, firsts = np.unique(vectors[:, 0], axis=0, return_index=True)
    vectors = vectors[np.sort(firsts)]
    count = min(_NEIGHBOURS, (len(vectors) - 1) // 2)
    if count < 1:
        return [None] * candidates
    base, *others = [_nearest(own, count) for own in vectors.swapaxes(0, 1)]
    agreements: list[float | None] = []
    for other in others:
        is_kept = (base[:, :, None] == other[:, None]).any(axis=2)  # [row, neighbour]
        agreements.append(float(is_kept.mean()))
    return agreements


def _nearest(vectors: np.ndarray, count: int) -> np.ndarray:
    """[row, neighbour]: the rows with the largest cosines."""
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    vectors = vectors / np.maximum(lengths, 1e-12)
    distances = -vectors @ vectors.T
    np.fill_diagonal(distances, np.inf)
    return np.argpartition(distances, count - 1, axis=1)[:, :count].copy()
