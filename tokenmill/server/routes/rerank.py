"""Reranking, in the formats of Cohere, Jina and TEI."""

import uuid
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from msgspec import Meta, Struct

from tokenmill.server.endpoint import Body, computing_endpoint, total_tokens
from tokenmill.server.errors import HttpError, cohere_error, tei_error
from tokenmill.server.models import ServedModel, ServedModels
from tokenmill.server.routes.fields import ModelName, TruncatingBody
from tokenmill.server.workload import Workload, refuse_failed_rows
from tokenmill.tasks.base import Rows
from tokenmill.tasks.results import numbers

TopN = Annotated[int, Meta(ge=1, description="Return only the best N. Default: all.")]
RankFields = Annotated[list[str], Meta(description="An object's fields to rank. Default: text.")]
RawScores = Annotated[bool, Meta(description="Give a job's score, and not its sigmoid.")]
MaxTokens = Annotated[int, Meta(ge=1, description="Cut each document to this many tokens.")]
# The query is tokenized again with each document.
_MOST_QUERY_CHARACTERS = 1 << 17


class RerankRequest(Body, kw_only=True):
    query: Annotated[str, Meta(max_length=_MOST_QUERY_CHARACTERS)]
    documents: list[str | dict[str, Any]]
    model: ModelName | None = None
    top_n: TopN | None = None
    return_documents: bool = False
    rank_fields: RankFields | None = None
    raw_scores: RawScores = False
    max_tokens_per_doc: MaxTokens | None = None
    max_chunks_per_doc: Annotated[int, Meta(ge=1, description="One is used.")] | None = None
    priority: Annotated[int, Meta(description="Not used.")] | None = None


class RerankV1Request(RerankRequest, kw_only=True):
    return_documents: bool = True  # as Jina's clients expect. Cohere's accept them.


class Ranked(Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: dict[str, Any] | None = None


class RerankUsage(Struct):
    total_tokens: int


class RerankReply(Struct):
    id: str
    model: str
    results: list[Ranked]
    usage: RerankUsage


class TeiRerankRequest(TruncatingBody, kw_only=True):
    query: Annotated[str, Meta(max_length=_MOST_QUERY_CHARACTERS)]
    texts: list[str]
    model: ModelName | None = None
    raw_scores: RawScores = False
    return_text: bool = False


class TeiRanked(Struct, omit_defaults=True):
    index: int
    score: float
    text: str | None = None


def parse_rerank(body: RerankRequest, models: ServedModels) -> Workload:
    model = models.find(body.model, "rerank")
    models.check_count(len(body.documents), "documents")
    documents = [_as_object(document) for document in body.documents]
    texts = []
    for index, document in enumerate(documents):
        text = _ranked_text(document, body.rank_fields or ["text"], index)
        texts.append(_head(model, text, body.max_tokens_per_doc))

    def build_reply(results: pa.Table) -> RerankReply:
        ranked = []
        for index, score in _best_first(results, body.raw_scores)[: body.top_n]:
            ranked.append(Ranked(index, score, documents[index] if body.return_documents else None))
        usage = RerankUsage(total_tokens(results))
        return RerankReply(str(uuid.uuid4()), body.model or model.name, ranked, usage)

    return Workload(model, "text", {}, Rows(texts, [body.query] * len(texts)), build_reply)


def parse_tei_rerank(body: TeiRerankRequest, models: ServedModels) -> Workload:
    model = models.find(body.model, "rerank")
    models.check_count(len(body.texts), "texts")

    def build_reply(results: pa.Table) -> list[TeiRanked]:
        if body.truncate is False:
            _refuse_truncated(results)
        ranked = []
        for index, score in _best_first(results, body.raw_scores):
            ranked.append(TeiRanked(index, score, body.texts[index] if body.return_text else None))
        return ranked

    rows = Rows(body.texts, [body.query] * len(body.texts))
    return Workload(model, "text", {}, rows, build_reply)


def _as_object(document: str | dict[str, Any]) -> dict[str, Any]:
    return {"text": document} if isinstance(document, str) else document


def _ranked_text(document: dict[str, Any], fields: list[str], index: int) -> str:
    """One field as it is, or a line for each of several."""
    for name in fields:
        if not isinstance(document.get(name), str):
            message = f"Document {index} has no text in {name[:100]!r}; set rank_fields."
            raise HttpError(422, message, "documents")
    if len(fields) == 1:
        return document[fields[0]]
    return "\n".join(f"{name}: {document[name]}" for name in dict.fromkeys(fields))


def _head(model: ServedModel, text: str, tokens: int | None) -> str:
    """The text of a document's first tokens."""
    if tokens is None or tokens >= model.base.settings.sizing.most_tokens:
        return text
    spans = model.base.tokenizer.locate(text).spans
    return text if len(spans) <= tokens else text[: spans[tokens - 1, 1]]


def _refuse_truncated(results: pa.Table) -> None:
    cause = "with the query it is longer than the model takes, and truncate is false"
    refuse_failed_rows([cause if cut else None for cut in results["truncated"].to_pylist()])


def _best_first(results: pa.Table, raw: bool) -> list[tuple[int, float]]:
    """Each document's index and score. The order is that of raw scores, which never saturate."""
    scores = numbers(results["score"])
    order = np.argsort(-scores, kind="stable")
    if not raw:
        scores = np.exp(-np.logaddexp(0, -scores))  # the sigmoid, without overflow
    return list(zip(order.tolist(), scores[order].tolist(), strict=True))


ENDPOINTS = [
    computing_endpoint(
        "/v1/rerank",
        "Rank documents for a query (Cohere and Jina).",
        parse_rerank,
        body=RerankV1Request,
        reply=RerankReply,
        errors=cohere_error,
    ),
    computing_endpoint(
        "/v2/rerank",
        "Rank documents for a query (Cohere).",
        parse_rerank,
        body=RerankRequest,
        reply=RerankReply,
        errors=cohere_error,
    ),
    computing_endpoint(
        "/rerank",
        "Rank texts for a query (TEI).",
        parse_tei_rerank,
        body=TeiRerankRequest,
        reply=list[TeiRanked],
        errors=tei_error,
    ),
]
