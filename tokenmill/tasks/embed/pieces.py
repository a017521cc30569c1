"""Tokenize rows into pieces that fit the model: one for a row, or one for each of its chunks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.core.ragged import Ragged
from tokenmill.core.text.tokenizer import Tokenized, Tokenizer
from tokenmill.errors import RowError
from tokenmill.tasks.base import Prepared, rows_without
from tokenmill.tasks.embed.chunking import Chunk, cut_into_chunks
from tokenmill.tasks.embed.settings import EmbedSettings

# A text with this many characters for each token of the limit is hardly ever one chunk.
_CHARACTERS_OF_LONG_TEXT = 6
_NO_TOKENS = "the row has no tokens"


@dataclass
class Pieces(Prepared):
    values: Sequence[Any]  # [row]
    tokens: Ragged  # [piece]
    rows: np.ndarray  # [piece]: the row that it is of, in order
    dropped: np.ndarray  # [piece]: the tokens that truncation left out
    spans: Sequence[tuple[int, int] | None] = ()  # [piece]: as a `Chunk`'s, if rows are cut


def split_rows(tokenizer: Tokenizer, settings: EmbedSettings, values: Sequence[Any]) -> Pieces:
    if settings.long == "truncate":
        texts = tokenizer.plain_texts(values, settings.prompt)
        if texts is not None:
            return _truncate_texts(tokenizer, settings.max_tokens, values, texts)
    return _split_each_row(tokenizer, settings, values)


def _truncate_texts(
    tokenizer: Tokenizer, limit: int, values: Sequence[Any], texts: Sequence[str]
) -> Pieces:
    bodies, counts = tokenizer.splitter.split_heads(texts, limit)
    tokens = tokenizer.special.frame_all(bodies, limit)
    errors = dict.fromkeys(np.flatnonzero(tokens.lengths == 0).tolist(), _NO_TOKENS)
    errors |= {row: str(error) for row, error in tokenizer.out_of_range(bodies).items()}
    rows = rows_without(errors, len(texts))
    n_tokens = np.zeros(len(texts), np.int64)
    n_tokens[rows] = tokens.lengths[rows]
    dropped = np.maximum(counts - tokenizer.special.room(limit), 0)
    return Pieces(n_tokens, errors, values, tokens.subset(rows), rows, dropped[rows])


def _split_each_row(tokenizer: Tokenizer, settings: EmbedSettings, values: Sequence[Any]) -> Pieces:
    values = list(values)
    chunks: list[Chunk] = []
    rows: list[int] = []
    dropped: list[int] = []
    errors = {}
    for row, tokenized in enumerate(_tokenize_short(tokenizer, settings, values)):
        try:
            own_chunks, own_dropped = _split_row(tokenizer, settings, values[row], tokenized)
            if not len(own_chunks[0].ids):
                raise RowError(_NO_TOKENS)
        except RowError as error:
            errors[row] = str(error)
            continue
        for chunk in own_chunks:
            chunks.append(chunk)
            rows.append(row)
            dropped.append(own_dropped)

    tokens = Ragged.of([chunk.ids for chunk in chunks])
    piece_rows = np.array(rows, int)
    n_tokens = np.bincount(piece_rows, tokens.lengths, minlength=len(values)).astype(int)
    spans = [chunk.span for chunk in chunks]
    return Pieces(n_tokens, errors, values, tokens, piece_rows, np.array(dropped, int), spans)


def _tokenize_short(
    tokenizer: Tokenizer, settings: EmbedSettings, values: Sequence[Any]
) -> Sequence[Tokenized | RowError | None]:
    """None for a long text, which is tokenized only once, as it is cut into chunks."""
    if not settings.reads_whole_rows:
        return tokenizer.tokenize(values, settings.prompt, settings.max_tokens)
    most_characters = _CHARACTERS_OF_LONG_TEXT * settings.max_tokens
    short = {}
    for row, value in enumerate(values):
        if not tokenizer.is_text(value) or len(value) <= most_characters:
            short[row] = value
    tokenized = tokenizer.tokenize(list(short.values()), settings.prompt, settings.max_tokens)
    by_row = dict(zip(short, tokenized, strict=True))
    return [by_row.get(row) for row in range(len(values))]


def _split_row(
    tokenizer: Tokenizer,
    settings: EmbedSettings,
    value: Any,
    tokenized: Tokenized | RowError | None,
) -> tuple[list[Chunk], int]:
    """Its chunks, and how many tokens they leave out."""
    limit = settings.max_tokens
    if isinstance(tokenized, RowError):
        raise tokenized
    if tokenized is not None:
        excess = max(0, tokenized.body_tokens - tokenized.framed.room(limit))
        if not excess or settings.long == "truncate":
            span = (0, len(value)) if tokenizer.is_text(value) else None
            return [Chunk(tokenized.framed.ids(limit), span)], excess
    if settings.long == "error":
        raise RowError(f"the row has more than {limit:,} tokens")
    return cut_into_chunks(tokenizer, value, settings.prompt, limit, settings.overlap), 0


def unpooled_prompt_tokens(tokenizer: Tokenizer, settings: EmbedSettings) -> int:
    """How many tokens at the start of each piece stay out of its pool."""
    if not settings.prompt or settings.pool_prompt or settings.pooling == "none":
        return 0
    prompt = tokenizer.tokenize([""], settings.prompt)[0]
    assert isinstance(prompt, Tokenized)
    ids = prompt.framed.ids()
    # sentence-transformers takes a last control token for the row's end, and pools it.
    if len(prompt.framed.end):
        return len(ids) - 1
    has_vocabulary = tokenizer.is_text(settings.prompt)
    if has_vocabulary and len(ids) and tokenizer.splitter.is_control(int(ids[-1])):
        return len(ids) - 1
    return len(ids)
