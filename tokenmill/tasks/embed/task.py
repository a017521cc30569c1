"""The embed task."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from tokenmill.io.output.single_file import VECTOR_TYPES
from tokenmill.tasks.base import Rows, Task, lists, matrix_rows, numbers, results
from tokenmill.tasks.settings import EmbedSettings
from tokenmill.tasks.totals import Totals

if TYPE_CHECKING:
    from tokenmill.tasks.embed.embedder import Embedded, Embedder

CHUNK_TEXT, _DROPPED = "chunk_text", "\0dropped"


class EmbedTask(Task):
    @cached_property
    def settings(self) -> EmbedSettings:
        assert isinstance(self.job.settings, EmbedSettings)
        return self.job.settings

    @cached_property
    def slice_tokens(self) -> int:  # type: ignore[override]
        return (1 << 21) // self.settings.dimensions if self.settings.pooling == "none" else 1 << 15

    @cached_property
    def embedder(self) -> "Embedder":
        from tokenmill.tasks.embed.embedder import Embedder

        return Embedder(self.backend, self.tokenizer, self.settings)

    def fields(self) -> dict[str, pa.DataType]:
        nest = pa.list_ if self.settings.pooling == "none" else lambda type: type
        fields = {
            "embedding": nest(pa.list_(pa.from_numpy_dtype(VECTOR_TYPES[self.settings.dtype])))
        }
        if self.settings.dtype == "int8":
            fields["embedding_scale"] = nest(pa.float32())
        fields["truncated"] = pa.bool_()
        if self.job.chunked:
            fields |= {"chunk": pa.int32(), "chunk_start": pa.int64(), "chunk_end": pa.int64()}
            fields |= {CHUNK_TEXT: pa.string()} if self.job.reading.template else {}
        return fields

    def compute(self, rows: Rows) -> pa.Table:
        from tokenmill.tasks.embed.embedder import encode_vectors

        found = self.embedder.embed(rows.values)
        vectors, scales = encode_vectors(found.vectors, self.settings.dtype)
        columns = {"embedding": matrix_rows(vectors)} | (
            {} if scales is None else {"embedding_scale": pa.array(scales)}
        )
        if self.settings.pooling == "none":
            columns = {name: lists(values, found.n_tokens) for name, values in columns.items()}
        if self.job.chunked:
            spans = list(zip(found.rows, found.spans, strict=True))
            columns |= {
                "chunk": pa.array(
                    np.arange(len(spans)) - np.searchsorted(found.rows, found.rows), pa.int32()
                ),
                "chunk_start": pa.array([span and span[0] for _, span in spans], pa.int64()),
                "chunk_end": pa.array([span and span[1] for _, span in spans], pa.int64()),
                CHUNK_TEXT: pa.array(
                    [span and rows.values[row][slice(*span)] for row, span in spans], pa.string()
                ),
            }
        return results(found.rows, columns | self.lengths(found), found.errors)

    @staticmethod
    def lengths(found: "Embedded") -> dict[str, pa.Array]:
        return {
            "n_tokens": pa.array(found.n_tokens),
            "truncated": pa.array(found.dropped > 0),
            _DROPPED: pa.array(found.dropped),
        }

    def count(
        self, results: pa.Table, totals: Totals, groups: Sequence[str] | None
    ) -> np.ndarray | None:
        totals.counts["dropped_tokens"] += int(np.nansum(numbers(results[_DROPPED])))
        return None

    def summarize(self, totals: Totals) -> dict[str, Any]:
        dropped, settings = totals.counts["dropped_tokens"], self.settings
        return {
            "dropped_share": dropped / max(1, dropped + totals.counts["tokens"]),
            "pooling": settings.pooling,
            "dimensions": settings.dimensions,
            "max_tokens": settings.max_tokens,
        } | (
            {"chunks": totals.counts["results"] - totals.counts["failed_rows"]}
            if self.job.chunked
            else {}
        )
