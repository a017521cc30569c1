"""Embed rows: tokenize them into pieces, pool each piece, and finish the vectors."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import UNSET, UnsetType

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.models.batch import Sequences
from tokenmill.tasks.agreement import rows_with_more_bits
from tokenmill.tasks.base import Rows, Task
from tokenmill.tasks.embed import EmbedOptions
from tokenmill.tasks.embed.pieces import Pieces, split_rows, unpooled_prompt_tokens
from tokenmill.tasks.embed.resolve import EmbedResolver
from tokenmill.tasks.embed.settings import EmbedSettings
from tokenmill.tasks.embed.vectors import Embedded, encode_vectors, finish_vectors
from tokenmill.tasks.presentation import Presentation, limit_note
from tokenmill.tasks.resolve import Resolved
from tokenmill.tasks.results import (
    CHUNK,
    CHUNK_TEXT,
    PARENT,
    flattened,
    list_column,
    matrix_column,
    numbers,
    results_table,
)
from tokenmill.tasks.totals import Totals

_DROPPED = "\0dropped"


class EmbedSummary(msgspec.Struct, kw_only=True):
    dropped_share: float  # of the tokens, by truncation
    pooling: str
    dimensions: int
    max_tokens: int
    chunks: int | UnsetType = UNSET


class EmbedTask(Task):
    settings_class = EmbedSettings
    settings: EmbedSettings

    @classmethod
    def document_defaults(cls, one_result_a_row: bool) -> dict[str, Any]:
        return {"long": "average" if one_result_a_row else "chunk"}

    @classmethod
    def resolve(cls, models: Sequence[ModelFile], options: Any) -> Resolved:
        return EmbedResolver(models[0], EmbedOptions.taken_from(options)).resolve()

    @classmethod
    def choose_arithmetic(
        cls, model: ModelFile, settings: EmbedSettings, precision: str, device: str, threads: int
    ) -> Arithmetic:
        from tokenmill.core.precision.checks import Vectors
        from tokenmill.core.precision.ladder import choose_arithmetic

        vectors = Vectors(settings.pooling, settings.dimensions, settings.max_tokens)
        return choose_arithmetic(model, precision, vectors, device, threads)

    @property
    def slice_tokens(self) -> int:
        if self.settings.pooling == "none":
            return (1 << 21) // self.settings.dimensions
        return max(1 << 15, self.backend.tokens_at_once)

    def fields(self) -> dict[str, pa.DataType]:
        fields = {"embedding": pa.list_(pa.from_numpy_dtype(self.settings.stored_type))}
        if self.settings.dtype == "int8":
            fields["embedding_scale"] = pa.float32()
        if self.settings.pooling == "none":  # one of each for every token
            fields = {name: pa.list_(kind) for name, kind in fields.items()}
        fields["truncated"] = pa.bool_()
        if self.settings.chunked:
            fields |= {CHUNK: pa.int32(), "chunk_start": pa.int64(), "chunk_end": pa.int64()}
            if self.reading.template:
                fields[CHUNK_TEXT] = pa.string()
        return fields

    def prepare(self, rows: Rows) -> Pieces:
        return split_rows(self.tokenizer, self.settings, rows.values)

    @cached_property
    def _unpooled_tokens(self) -> int:
        return unpooled_prompt_tokens(self.tokenizer, self.settings)

    def _sequences(self, prepared: Pieces) -> Sequences:
        from tokenmill.core.inference.pooling import pooled_positions

        sequences = Sequences.whole(prepared.tokens)
        return pooled_positions(sequences, self.settings.pooling, self._unpooled_tokens)

    def run(self, prepared: Pieces) -> list[np.ndarray]:
        """For each model [piece, width], or [token, width] without pooling."""
        from tokenmill.core.inference.pooling import pool

        sequences = self._sequences(prepared)
        return [
            pool(self.backend, model, sequences, self.settings.pooling, model.dense)
            for model in self.backend.transformers
        ]

    def finish(self, prepared: Pieces, outputs: list[np.ndarray]) -> pa.Table:
        embedded = finish_vectors(self.settings, prepared, outputs[0])
        vectors, scales = encode_vectors(embedded.vectors, self.settings.dtype)
        columns = {"embedding": matrix_column(vectors)}
        if scales is not None:
            columns["embedding_scale"] = pa.array(scales)
        if self.settings.pooling == "none":
            for name, by_token in columns.items():
                columns[name] = list_column(by_token, embedded.n_tokens)
        if self.settings.chunked:
            columns |= _chunk_columns(prepared, embedded)
        columns |= length_columns(embedded)
        return results_table(embedded.rows, columns, embedded.errors)

    def with_chunk_texts(self, stored: pa.Table, read: Callable[[np.ndarray], Rows]) -> pa.Table:
        if not self.settings.chunked or CHUNK_TEXT in stored.column_names:
            return stored
        rows, places = np.unique(stored[PARENT].to_numpy(), return_inverse=True)
        values = list(read(rows).values)
        starts = stored["chunk_start"].to_pylist()
        ends = stored["chunk_end"].to_pylist()
        texts = []
        for place, start, end in zip(places.tolist(), starts, ends, strict=True):
            texts.append(None if start is None else values[place][start:end])
        return stored.append_column(CHUNK_TEXT, pa.array(texts, pa.string()))

    def outline(self, prepared: Pieces) -> pa.Table:
        vectors = len(prepared.rows)
        if self.settings.pooling == "none":
            vectors = len(prepared.tokens.values)
        pooled = np.zeros((vectors, self.settings.dimensions), np.float32)
        return self.finish(prepared, [pooled] * len(self.models))

    def fragile_rows(self, prepared: Pieces) -> list[int]:
        from tokenmill.core.inference.routing import route

        routes = route(self.arithmetic[0], self._sequences(prepared))
        return rows_with_more_bits(routes, prepared.rows)

    def values_agree(self, a: pa.Table, b: pa.Table, error: float) -> bool:
        ours = self._decoded(a)
        theirs = self._decoded(b)
        if ours.shape != theirs.shape:
            return False
        if self.settings.dtype == "binary":
            # Turning a vector by an angle flips about angle / pi of its signs.
            most_flips = math.ceil(2 * error / math.pi * self.settings.dimensions)
            return bool(((ours != theirs).sum(axis=1) <= most_flips).all())
        allowed = error * np.linalg.norm(ours, axis=1)
        if self.settings.dtype == "int8":  # a small error may round a code the other way
            allowed += flattened(a["embedding_scale"]) * math.sqrt(self.settings.dimensions) / 2
        return bool((np.linalg.norm(ours - theirs, axis=1) <= allowed).all())

    def _decoded(self, results: pa.Table) -> np.ndarray:
        """[vector, dimension]: floats, or the bits of binary vectors."""
        stored = flattened(results["embedding"]).reshape(-1, self.settings.stored_width)
        if self.settings.dtype == "binary":
            return np.unpackbits(stored, axis=1)
        vectors = stored.astype(np.float64)
        if self.settings.dtype == "int8":
            vectors *= flattened(results["embedding_scale"])[:, None]
        return vectors

    def count(
        self, results: pa.Table, totals: Totals, groups: Sequence[str] | None
    ) -> np.ndarray | None:
        totals.counts["dropped_tokens"] += int(np.nansum(numbers(results[_DROPPED])))
        return None

    def summarize(self, totals: Totals, sample: pa.ChunkedArray | None) -> EmbedSummary:
        dropped = totals.counts["dropped_tokens"]
        summary = EmbedSummary(
            dropped_share=dropped / max(1, dropped + totals.counts["tokens"]),
            pooling=self.settings.pooling,
            dimensions=self.settings.dimensions,
            max_tokens=self.settings.max_tokens,
        )
        if self.settings.chunked:
            summary.chunks = totals.counts["results"] - totals.counts["failed_rows"]
        return summary

    @classmethod
    def present(cls, summary: Mapping[str, Any]) -> Presentation:
        return Presentation(notes=[limit_note(summary, summary["dropped_share"])])


def length_columns(embedded: Embedded) -> dict[str, pa.Array]:
    return {
        "n_tokens": pa.array(embedded.n_tokens),
        "truncated": pa.array(embedded.dropped > 0),
        _DROPPED: pa.array(embedded.dropped),
    }


def _chunk_columns(pieces: Pieces, embedded: Embedded) -> dict[str, pa.Array]:
    starts = []
    ends = []
    texts = []
    for piece, row in zip(embedded.pieces.tolist(), embedded.rows.tolist(), strict=True):
        span = pieces.spans[piece]
        start, end = span or (None, None)
        starts.append(start)
        ends.append(end)
        texts.append(pieces.values[row][start:end] if span else None)
    first_of_row = np.searchsorted(embedded.rows, embedded.rows)
    return {
        CHUNK: pa.array(np.arange(len(first_of_row)) - first_of_row, pa.int32()),
        "chunk_start": pa.array(starts, pa.int64()),
        "chunk_end": pa.array(ends, pa.int64()),
        CHUNK_TEXT: pa.array(texts, pa.string()),
    }
