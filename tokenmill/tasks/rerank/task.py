"""Score pairs of a query and a document with a cross-encoder, or a decoder that says yes or no."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.models.batch import Sequences
from tokenmill.core.models.transformer import Transformer
from tokenmill.errors import NOT_FINITE
from tokenmill.io.source.reading import Reading
from tokenmill.tasks.agreement import rows_with_more_bits, within
from tokenmill.tasks.base import Rows, Task
from tokenmill.tasks.presentation import Presentation, limit_note
from tokenmill.tasks.rerank import RerankOptions
from tokenmill.tasks.rerank.pairs import Pairs, frame_pairs
from tokenmill.tasks.rerank.resolve import RankResolver
from tokenmill.tasks.rerank.settings import RankSettings
from tokenmill.tasks.resolve import Resolved
from tokenmill.tasks.results import numbers, results_table
from tokenmill.tasks.totals import Totals

# A score near 0 is the difference of larger terms, and has the error of a score of this size.
_USUAL_SCORE = 4


class RerankSummary(msgspec.Struct):
    max_tokens: int


class RerankTask(Task):
    settings_class = RankSettings
    settings: RankSettings

    @classmethod
    def input_columns(cls, reading: Reading, options: RerankOptions) -> Reading:
        return replace(reading, second_column=options.query_column)

    @classmethod
    def resolve(cls, models: Sequence[ModelFile], options: RerankOptions) -> Resolved:
        return RankResolver(models[0], options).resolve()

    def fields(self) -> dict[str, pa.DataType]:
        return {"score": pa.float32(), "truncated": pa.bool_()}

    def prepare(self, rows: Rows) -> Pairs:
        return frame_pairs(self.tokenizer, self.settings, rows.second_values or [], rows.values)

    def _sequences(self, prepared: Pairs) -> Sequences:
        from tokenmill.core.inference.pooling import pooled_positions

        return pooled_positions(prepared.sequences, self.settings.pooling)

    def run(self, prepared: Pairs) -> np.ndarray:
        """[pair, logit]: one score, or the logits of yes and no."""
        from tokenmill.core.inference.pooling import pool

        sequences = self._sequences(prepared)
        model = self.backend.transformers[0]
        pooled = pool(self.backend, model, sequences, self.settings.pooling, model.classifier)
        if self.settings.answers:
            return _answer_logits(model, pooled, self.settings.answers)
        return pooled

    def finish(self, prepared: Pairs, outputs: np.ndarray) -> pa.Table:
        scores = outputs[:, 0]
        if outputs.shape[1] == 2:
            scores = scores - outputs[:, 1]
        rows = prepared.rows
        is_finite = np.isfinite(scores)
        columns = {
            "score": pa.array(scores[is_finite], pa.float32()),
            "truncated": pa.array(prepared.is_truncated[is_finite], pa.bool_()),
            "n_tokens": pa.array(prepared.n_tokens[rows[is_finite]], pa.int64()),
        }
        errors = prepared.errors | dict.fromkeys(rows[~is_finite].tolist(), NOT_FINITE)
        return results_table(rows[is_finite], columns, errors)

    def fragile_rows(self, prepared: Pairs) -> list[int]:
        from tokenmill.core.inference.routing import route

        routes = route(self.arithmetic[0], self._sequences(prepared))
        return rows_with_more_bits(routes, prepared.rows)

    def values_agree(self, a: pa.Table, b: pa.Table, error: float) -> bool:
        scores = numbers(a["score"])
        sizes = np.maximum(np.abs(scores), _USUAL_SCORE)
        return within(scores, numbers(b["score"]), error * sizes)

    def summarize(self, totals: Totals, sample: pa.ChunkedArray | None) -> RerankSummary:
        return RerankSummary(self.settings.max_tokens)

    @classmethod
    def present(cls, summary: Mapping[str, Any]) -> Presentation:
        return Presentation(notes=[limit_note(summary)])


def _answer_logits(model: Transformer, states: np.ndarray, answers: tuple[int, int]) -> np.ndarray:
    """[pair, answer]. No matrix product is used, since its order of sums varies with the batch."""
    assert model.output
    rows = model.output.tensors[0].floats(np.array(answers))  # [answer, width]
    return (states[:, None].astype(np.float64) * rows).sum(axis=2).astype(np.float32)
