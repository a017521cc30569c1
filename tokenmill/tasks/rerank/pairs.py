"""Tokenize pairs of a query and a document, for a cross-encoder or into a decoder's template."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.core.models.batch import Sequences
from tokenmill.core.ragged import Ragged, side_by_side
from tokenmill.core.text.pairs import template_parts
from tokenmill.core.text.texts import joined_texts
from tokenmill.core.text.tokenizer import Tokenizer
from tokenmill.errors import NULL, RowError
from tokenmill.tasks.base import Prepared, rows_without
from tokenmill.tasks.rerank.settings import RankSettings


@dataclass
class Pairs(Prepared):
    rows: np.ndarray  # [pair]: those without an error
    sequences: Sequences  # [pair]
    is_truncated: np.ndarray  # [pair]


def frame_pairs(
    tokenizer: Tokenizer, settings: RankSettings, queries: Sequence[Any], documents: Sequence[Any]
) -> Pairs:
    query_prompt = settings.prompt or ""
    if settings.template:
        query_prompt = ""  # the template holds it
    errors: dict[int, str] = {}
    documents = _marked(tokenizer, documents, "", errors)
    queries = _marked(tokenizer, queries, query_prompt, errors)  # whose error is the one to give

    frame = _in_template if settings.template else _side_by_side
    sequences, is_truncated = frame(tokenizer, settings, queries, documents)
    for row, error in tokenizer.out_of_range(sequences.tokens).items():
        errors.setdefault(row, str(error))
    rows = rows_without(errors, len(documents))
    n_tokens = np.zeros(len(documents), np.int64)
    n_tokens[rows] = sequences.lengths[rows]
    return Pairs(n_tokens, errors, rows, sequences.subset(rows), is_truncated[rows])


def _marked(
    tokenizer: Tokenizer, values: Sequence[Any], prompt: str, errors: dict[int, str]
) -> Sequence[str]:
    """A value that is not text adds to `errors`, and an empty text takes its place."""
    plain = tokenizer.plain_texts(values, prompt)
    if plain is not None:
        return plain
    texts = []
    for row, value in enumerate(values):
        try:
            _check_text(value)
            texts.append(tokenizer.marked(value, prompt))
        except RowError as error:
            errors[row] = str(error)
            texts.append("")
    return texts


def _check_text(value: Any) -> None:
    if isinstance(value, RowError):
        raise value
    if value is None:
        raise RowError(NULL)
    if not isinstance(value, str):
        raise RowError("a query or document is not text")


def _in_template(
    tokenizer: Tokenizer, settings: RankSettings, queries: Sequence[str], documents: Sequence[str]
) -> tuple[Sequences, np.ndarray]:
    """With whether each was truncated. The end of the template is never cut."""
    limit = settings.max_tokens
    before, after = template_parts(tokenizer, settings.template, settings.prompt)
    opening, _, between = before.rpartition("{query}")  # an instruction may spell that too
    ending = tokenizer.splitter.split([after]).values
    filled = joined_texts(opening, queries, between, documents)
    heads, _ = tokenizer.splitter.split_heads(filled, limit)
    bodies = tokenizer.special.without_edges(heads)
    start = tokenizer.special.start
    room = limit - len(start) - len(ending)
    starts = Ragged.repeated(start, len(bodies))
    endings = Ragged.repeated(ending, len(bodies))
    tokens = side_by_side([starts, bodies.heads(room), endings])
    return Sequences.whole(tokens), bodies.lengths > room


def _side_by_side(
    tokenizer: Tokenizer, settings: RankSettings, queries: Sequence[str], documents: Sequence[str]
) -> tuple[Sequences, np.ndarray]:
    limit = settings.max_tokens
    first, query_counts = tokenizer.splitter.split_heads(queries, limit)
    second, document_counts = tokenizer.splitter.split_heads(documents, limit)
    # Truncation starts with the longer text, so that one must still be the longer when cut.
    query_limits = np.where(query_counts > document_counts, limit + 1, limit)
    pairs = tokenizer.special.frame_pairs(first.heads(query_limits), second.heads(limit), limit)
    sequences = Sequences.whole(pairs.tokens)
    if tokenizer.special.pair_segments:
        sequences.second_segment = pairs.second_starts
    return sequences, pairs.is_truncated
