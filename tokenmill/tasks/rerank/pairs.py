"""Tokenize pairs of a query and a document, for a cross-encoder or into a decoder's template."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.text.pairs import template_parts
from tokenmill.core.text.tokenizer import Tokenizer
from tokenmill.errors import NULL, RowError
from tokenmill.tasks.base import Prepared
from tokenmill.tasks.rerank.settings import RankSettings


class Pair(NamedTuple):
    ids: np.ndarray
    truncated: bool
    second_segment: int | None = None  # where a cross-encoder's document starts


@dataclass
class Pairs(Prepared):
    pairs: dict[int, Pair]  # by row, for those without an error


def frame_pairs(
    tokenizer: Tokenizer, settings: RankSettings, queries: Sequence[Any], documents: Sequence[Any]
) -> Pairs:
    prepared = Pairs(np.zeros(len(documents), int), {}, {})
    query_prompt = settings.prompt or ""
    if settings.template:
        query_prompt = ""  # the template holds it
    texts = {}
    for row, (query, document) in enumerate(zip(queries, documents, strict=True)):
        try:
            _check_text(query)
            _check_text(document)
            texts[row] = (tokenizer.marked(query, query_prompt), tokenizer.marked(document))
        except RowError as error:
            prepared.errors[row] = str(error)

    frame = _in_template if settings.template else _side_by_side
    for row, pair in zip(texts, frame(tokenizer, settings, list(texts.values())), strict=True):
        problem = tokenizer.out_of_range(pair.ids)
        if problem:
            prepared.errors[row] = str(problem)
        else:
            prepared.pairs[row] = pair
            prepared.n_tokens[row] = len(pair.ids)
    return prepared


def _check_text(value: Any) -> None:
    if isinstance(value, RowError):
        raise value
    if value is None:
        raise RowError(NULL)
    if not isinstance(value, str):
        raise RowError("a query or document is not text")


def _in_template(
    tokenizer: Tokenizer, settings: RankSettings, texts: list[tuple[str, str]]
) -> list[Pair]:
    """The end of the template is never cut."""
    limit = settings.max_tokens
    before, after = template_parts(tokenizer, settings.template, settings.prompt)
    opening, _, between = before.rpartition("{query}")  # an instruction may spell that too
    ending = tokenizer.splitter.split([after])[0]
    filled = [opening + query + between + document for query, document in texts]
    pairs = []
    for ids, _ in tokenizer.splitter.split_heads(filled, limit):
        framed = tokenizer.special.frame_once(ids)._replace(end=ending)
        pairs.append(Pair(framed.ids(limit), len(framed.body) > framed.room(limit)))
    return pairs


def _side_by_side(
    tokenizer: Tokenizer, settings: RankSettings, texts: list[tuple[str, str]]
) -> list[Pair]:
    limit = settings.max_tokens
    heads = tokenizer.splitter.split_heads([text for pair in texts for text in pair], limit)
    pairs = []
    for index in range(0, len(heads), 2):
        query, query_tokens = heads[index]
        document, document_tokens = heads[index + 1]
        # Truncation starts with the longer text, so that one must still be the longer when cut.
        query_limit = limit + 1 if query_tokens > document_tokens else limit
        ids, second_segment, truncated = tokenizer.special.frame_pair(
            query[:query_limit], document[:limit], limit
        )
        pairs.append(Pair(ids, truncated, second_segment))
    return pairs
