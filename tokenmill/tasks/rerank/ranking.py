"""Score pairs of a query and a document with a cross-encoder, or a decoder that says yes or no."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.backends.base import Backend
from tokenmill.core.inference.pooling import pool, pooled_positions
from tokenmill.core.models.batch import Tokens
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.text.pairs import template_parts
from tokenmill.core.text.tokenizer import Tokenizer
from tokenmill.errors import NOT_FINITE, NULL, RowError
from tokenmill.tasks.settings import RankSettings


class Ranked(NamedTuple):
    score: float
    n_tokens: int
    truncated: bool


def frame_pairs(
    tokenizer: Tokenizer, settings: RankSettings, queries: Sequence[Any], documents: Sequence[Any]
) -> list[tuple[Tokens, bool] | RowError]:
    """Each pair as the model's input, and whether it was cut."""
    limit, splitter, special = settings.max_tokens, tokenizer.splitter, tokenizer.special
    results: dict[int, tuple[Tokens, bool] | RowError] = {}
    texts = {}
    query_prompt = "" if settings.template else settings.prompt or ""
    for index, pair in enumerate(zip(queries, documents, strict=True)):
        try:
            for value in pair:
                if isinstance(value, RowError):
                    raise value
                if not isinstance(value, str):
                    raise RowError(NULL if value is None else "a query or document is not text")
            texts[index] = [tokenizer.marked(pair[0], query_prompt), tokenizer.marked(pair[1])]
        except RowError as error:
            results[index] = error

    if settings.template:  # the end of the template is never cut
        before, after = template_parts(tokenizer, settings.template, settings.prompt)
        opening, _, between = before.rpartition("{query}")  # an instruction may spell that too
        ending = splitter.split([after])[0]
        filled = [opening + query + between + document for query, document in texts.values()]
        for index, (ids, _) in zip(texts, splitter.split_heads(filled, limit), strict=True):
            framed = special.frame_once(ids)._replace(end=ending)
            results[index] = (
                pooled_positions(framed.ids(limit), "last"),
                len(framed.body) > framed.room(limit),
            )
    else:
        heads = splitter.split_heads([text for pair in texts.values() for text in pair], limit)
        for index, first, second in zip(texts, heads[::2], heads[1::2], strict=True):
            pair_tokens, cut = special.frame_pair(
                first[0][: limit + (first[1] > second[1])], second[0][:limit], limit
            )
            results[index] = (
                pooled_positions(pair_tokens.ids, settings.pooling)._replace(
                    second_segment=pair_tokens.second_segment
                ),
                cut,
            )
    ordered = [results[index] for index in range(len(documents))]
    return [
        r if isinstance(r, RowError) else tokenizer.out_of_range(r[0].ids) or r for r in ordered
    ]


def _answer_logits(model: Transformer, states: np.ndarray, answers: tuple[int, int]) -> np.ndarray:
    """[pair, answer]. No matrix product is used, since its order of sums varies with the batch."""
    assert model.output
    rows = model.output.tensors[0].floats(np.array(answers))  # [answer, width]
    return (states[:, None].astype(np.float64) * rows).sum(axis=2).astype(np.float32)


def rank(
    backend: Backend,
    tokenizer: Tokenizer,
    settings: RankSettings,
    queries: Sequence[Any],
    documents: Sequence[Any],
) -> list[Ranked | RowError]:
    pairs, model = frame_pairs(tokenizer, settings, queries, documents), backend.transformers[0]
    good = [pair[0] for pair in pairs if not isinstance(pair, RowError)]
    logits = pool(backend, model, good, settings.pooling, model.classifier)
    if settings.answers:
        logits = _answer_logits(model, logits, settings.answers)
    scores = iter((logits[:, 0] - logits[:, 1] if logits.shape[1] == 2 else logits[:, 0]).tolist())
    results: list[Ranked | RowError] = []
    for pair in pairs:
        if isinstance(pair, RowError):
            results.append(pair)
        elif np.isfinite(score := next(scores)):
            results.append(Ranked(score, len(pair[0].ids), pair[1]))
        else:
            results.append(RowError(NOT_FINITE))
    return results
