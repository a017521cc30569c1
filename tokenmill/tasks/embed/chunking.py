"""Cut a long row into chunks that fit the model, between words where it can."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenmill.core.ragged import Ragged
from tokenmill.core.text.tokenizer import Tokenizer
from tokenmill.errors import RowError


class Chunk(NamedTuple):
    ids: np.ndarray
    span: tuple[int, int] | None  # in the row's characters; None for ids and chats


# How good it is to cut before a token.
_INSIDE_CHARACTER = 0
_INSIDE_WORD = 1
_BETWEEN_WORDS = 2
_AFTER_SPACE = 3
_MOST_SLACK = 16  # tokens that a chunk gives up to end at a better place


def cut_into_chunks(
    tokenizer: Tokenizer, value: object, prompt: str, limit: int, overlap: int
) -> list[Chunk]:
    if tokenizer.is_text(value):
        return _cut_text(tokenizer, str(value), prompt, limit, overlap)
    row = tokenizer.tokenize([value], prompt)[0]
    if isinstance(row, RowError):
        raise row
    framed = row.framed
    all_alike = np.zeros(len(framed.body), int)
    chunks = []
    for first, last in _cuts(all_alike, framed.room(limit), overlap):
        ids = framed._replace(body=framed.body[first:last]).ids()
        chunks.append(Chunk(ids, None))
    return chunks


def _cut_text(
    tokenizer: Tokenizer, text: str, prompt: str, limit: int, overlap: int
) -> list[Chunk]:
    """Every chunk starts with the prompt."""
    ids, spans, word_starts = tokenizer.locate(text, prompt)
    errors = tokenizer.out_of_range(Ragged.of([ids]))
    if errors:
        raise errors[0]
    prompt_tokens = int(np.count_nonzero(spans[:, 1] <= len(prompt))) if prompt else 0
    prompt_ids = ids[:prompt_tokens]
    text_ids = ids[prompt_tokens:]
    spans = np.maximum(spans[prompt_tokens:] - len(prompt), 0)  # [token, start and end]
    quality = _cut_quality(spans, word_starts[prompt_tokens:])
    room = tokenizer.special.room(limit) - prompt_tokens
    chunks = []
    for first, last in _cuts(quality, room, overlap):
        # Spans meet, so that no character falls between two chunks.
        start = int(spans[first, 0]) if first else 0
        end = len(text)
        if last < len(spans):
            end = int(max(spans[last - 1, 1], spans[last, 0]))
        body = np.concatenate([prompt_ids, text_ids[first:last]])
        chunks.append(Chunk(tokenizer.special.frame(body).ids(), (start, end)))
    return chunks


def _cut_quality(spans: np.ndarray, word_starts: np.ndarray) -> np.ndarray:
    gaps = spans[:, 0] - np.append(0, spans[:-1, 1])  # characters since the token before
    quality = np.where(gaps > 0, _AFTER_SPACE, _BETWEEN_WORDS)
    quality = np.where(word_starts, quality, _INSIDE_WORD)
    return np.where(gaps < 0, _INSIDE_CHARACTER, quality)


def _cuts(quality: np.ndarray, room: int, overlap: int) -> Iterator[tuple[int, int]]:
    """Ranges of at most `room` tokens, each sharing at least `overlap` with the one before."""
    if room <= overlap:
        raise RowError("the prompt and the overlap leave no room for text")
    slack = min(_MOST_SLACK, (room - overlap - 1) // 2)

    def best_before(position: int) -> int:
        nearest_first = quality[position - slack : position + 1][::-1]
        return position - int(nearest_first.argmax())

    start = 0
    while start + room < len(quality):
        end = best_before(start + room)
        yield start, end
        start = best_before(end - overlap) if overlap else end
    yield start, len(quality)
