"""Cut a long row into chunks that fit the model, between words where it can."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenmill.core.text.tokenizer import Tokenizer
from tokenmill.errors import RowError


class Chunk(NamedTuple):
    ids: np.ndarray
    span: tuple[int, int] | None  # in the row's characters; None for ids and chats


def cut_into_chunks(
    tokenizer: Tokenizer, value: object, prompt: str, limit: int, overlap: int
) -> list[Chunk]:
    if not tokenizer.is_text(value):
        if isinstance(row := tokenizer.tokenize([value], prompt)[0], RowError):
            raise row
        framed = row.framed
        cuts = _cuts(np.zeros(len(framed.body), int), framed.room(limit), overlap)
        return [Chunk(framed._replace(body=framed.body[a:b]).ids(), None) for a, b in cuts]

    text = prompt + str(value)
    ids, spans, word_starts = tokenizer.locate(str(value), prompt)
    if error := tokenizer.out_of_range(ids):
        raise error
    lead = int((spans[:, 1] <= len(prompt)).sum()) if prompt else 0
    spans, word_starts = np.maximum(spans[lead:] - len(prompt), 0), word_starts[lead:]
    # How good it is to cut before each token: best after a space, worst inside a character.
    gaps = spans[:, 0] - np.append(0, spans[:-1, 1])
    quality = (gaps >= 0) * (1 + word_starts * (1 + (gaps > 0)))
    chunks = []
    for a, b in _cuts(quality, tokenizer.special.frame(ids).room(limit) - lead, overlap):
        # Spans meet, so that no character falls between two chunks.
        start = int(spans[a, 0]) if a else 0
        end = int(max(spans[b - 1, 1], spans[b, 0])) if b < len(spans) else len(text) - len(prompt)
        body = np.concatenate([ids[:lead], ids[lead + a : lead + b]])
        chunks.append(Chunk(tokenizer.special.frame(body).ids(), (start, end)))
    return chunks


def _cuts(quality: np.ndarray, room: int, overlap: int) -> Iterator[tuple[int, int]]:
    """Ranges of at most `room` tokens, each sharing at least `overlap` with the one before."""
    if room <= overlap:
        raise RowError("the prompt and the overlap leave no room for text")
    slack = min(16, (room - overlap - 1) // 2)

    def best_before(position: int) -> int:
        return position - int(quality[position - slack : position + 1][::-1].argmax())

    start = 0
    while start + room < len(quality):
        end = best_before(start + room)
        yield start, end
        start = best_before(end - overlap) if overlap else end
    yield start, len(quality)
