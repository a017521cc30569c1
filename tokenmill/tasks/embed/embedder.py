"""Embed rows: tokenize, fit to the model's limit, pool, and finish the vectors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokenmill.core.backends.base import Backend
from tokenmill.core.inference.pooling import pool, pooled_positions, unit_length
from tokenmill.core.text.tokenizer import Tokenized, Tokenizer
from tokenmill.errors import NOT_FINITE, RowError
from tokenmill.tasks.embed.chunking import Chunk, cut_into_chunks
from tokenmill.tasks.settings import EmbedSettings


@dataclass
class Pieces:
    """The inputs that rows become: one for a row that fits, or one for each chunk."""

    rows: list[int] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    dropped: list[int] = field(default_factory=list)  # tokens
    errors: dict[int, str] = field(default_factory=dict)  # by row


@dataclass
class Embedded:
    """One entry for each result; rows in `errors` have none."""

    rows: np.ndarray
    vectors: np.ndarray  # float32 [result, width], or [token, width] without pooling
    n_tokens: np.ndarray
    dropped: np.ndarray
    spans: list[tuple[int, int] | None]
    errors: dict[int, str]


def split_rows(tokenizer: Tokenizer, settings: EmbedSettings, values: Sequence[Any]) -> Pieces:
    pieces, limit = Pieces(), settings.max_tokens
    chunked = settings.long in ("chunk", "average")
    # A text this long is hardly ever one chunk, so it is tokenized only once, with its spans.
    long = [chunked and tokenizer.is_text(value) and len(value) > 6 * limit for value in values]
    short = [value for value, is_long in zip(values, long, strict=True) if not is_long]
    tokenized = iter(tokenizer.tokenize(short, settings.prompt, limit))
    for index, value in enumerate(values):
        try:
            row = None if long[index] else next(tokenized)
            if isinstance(row, RowError):
                raise row
            dropped = (
                max(0, row.body_tokens - row.framed.room(limit))
                if isinstance(row, Tokenized)
                else 0
            )
            if row is None or (dropped and chunked):
                chunks, dropped = (
                    cut_into_chunks(tokenizer, value, settings.prompt, limit, settings.overlap),
                    0,
                )
            elif dropped and settings.long == "error":
                raise RowError(f"the row has more than {limit:,} tokens")
            else:
                chunks = [
                    Chunk(
                        row.framed.ids(limit), (0, len(value)) if tokenizer.is_text(value) else None
                    )
                ]
            if not len(chunks[0].ids):
                raise RowError("the row has no tokens")
        except RowError as error:
            pieces.errors[index] = str(error)
            continue
        pieces.rows += [index] * len(chunks)
        pieces.chunks += chunks
        pieces.dropped += [dropped] * len(chunks)
    return pieces


class Embedder:
    def __init__(self, backend: Backend, tokenizer: Tokenizer, settings: EmbedSettings) -> None:
        self.backend, self.tokenizer, self.settings = backend, tokenizer, settings
        self._skipped = 0
        if settings.prompt and not settings.pool_prompt and settings.pooling != "none":
            prompt = tokenizer.tokenize([""], settings.prompt)[0]
            assert isinstance(prompt, Tokenized)
            # sentence-transformers takes a last control token for the row's end, and pools it.
            ids = prompt.framed.ids()
            ends_in_control = len(prompt.framed.end) or self._is_control(ids[-1:])
            self._skipped = len(ids) - bool(ends_in_control)

    def _is_control(self, ids: np.ndarray) -> bool:
        has_vocabulary = self.tokenizer.is_text(self.settings.prompt)
        return has_vocabulary and any(map(self.tokenizer.splitter.is_control, ids.tolist()))

    def embed(self, values: Sequence[Any], model: int = 0) -> Embedded:
        settings, transformer = self.settings, self.backend.transformers[model]
        pieces = split_rows(self.tokenizer, settings, values)
        sequences = [
            pooled_positions(chunk.ids, settings.pooling, self._skipped) for chunk in pieces.chunks
        ]
        vectors = pool(self.backend, transformer, sequences, settings.pooling, transformer.dense)
        if settings.cut_from_unit:
            vectors = unit_length(vectors)
        vectors = vectors[:, : settings.dimensions]
        rows, n_tokens = np.array(pieces.rows, int), np.array([len(s.ids) for s in sequences], int)
        result = Embedded(
            rows,
            vectors,
            n_tokens,
            np.array(pieces.dropped, int),
            [c.span for c in pieces.chunks],
            pieces.errors,
        )

        largest = np.finfo(
            np.float16 if settings.dtype == "float16" and not settings.normalize else np.float32
        ).max
        if not (fine := (np.abs(vectors) <= largest).all(axis=1)).all():
            vector_rows = rows.repeat(n_tokens) if settings.pooling == "none" else rows
            failed = np.unique(vector_rows[~fine])
            result.errors |= dict.fromkeys(failed.tolist(), NOT_FINITE)
            result = _select(
                result,
                np.flatnonzero(~np.isin(rows, failed)),
                vectors[~np.isin(vector_rows, failed)],
            )
        if settings.normalize:
            result.vectors = unit_length(result.vectors)
        return self._average(result) if settings.long == "average" and len(result.rows) else result

    def _average(self, chunks: Embedded) -> Embedded:
        _, firsts, counts = np.unique(chunks.rows, return_index=True, return_counts=True)
        result = _select(chunks, firsts, chunks.vectors[firsts])
        result.n_tokens = np.add.reduceat(chunks.n_tokens, firsts)
        for index in np.flatnonzero(counts > 1):
            part = slice(firsts[index], firsts[index] + counts[index])
            mean = np.average(chunks.vectors[part], axis=0, weights=chunks.n_tokens[part])[None]
            result.vectors[index] = unit_length(mean) if self.settings.normalize else mean
        return result


def _select(result: Embedded, kept: np.ndarray, vectors: np.ndarray) -> Embedded:
    spans = [result.spans[index] for index in kept]
    return Embedded(
        result.rows[kept],
        vectors,
        result.n_tokens[kept],
        result.dropped[kept],
        spans,
        result.errors,
    )


def encode_vectors(vectors: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Vectors as they are stored, and for int8 the scale that restores each one."""
    if dtype == "binary":
        return np.packbits(vectors > 0, axis=1), None
    if dtype == "int8":
        scales = np.abs(vectors).max(axis=1, initial=0) / np.float32(127)
        return np.rint(vectors / np.where(scales > 0, scales, 1)[:, None]).astype(np.int8), scales
    return np.ascontiguousarray(vectors, dtype), None
