"""Embeddings, in OpenAI's format and in that of Text Embeddings Inference (TEI)."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
from msgspec import Meta, Struct

from tokenmill.server.endpoint import Body, computing_endpoint, total_tokens
from tokenmill.server.errors import HttpError, openai_error, tei_error
from tokenmill.server.models import QUERY_SUFFIX, ServedModel, ServedModels
from tokenmill.server.routes.fields import Inputs, ModelName, TruncatingBody
from tokenmill.server.workload import Workload, as_rows, given
from tokenmill.tasks.base import Rows
from tokenmill.tasks.results import flattened

Dimensions = Annotated[int, Meta(ge=1, description="Keep the first N dimensions.")]
Normalize = Annotated[bool, Meta(description="Scale to unit length. Default: as served.")]
PromptName = Annotated[
    str, Meta(max_length=200, description="query, or another prompt that the model stores.")
]
InputType = Annotated[
    Literal["query", "search_query", "document", "search_document", "passage"],
    Meta(description="Queries get the query prompt. Default: document."),
]
_QUERY_TYPES = ("query", "search_query")


class EmbeddingsRequest(Body, kw_only=True):
    input: Inputs
    model: ModelName | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Dimensions | None = None
    normalize: Normalize | None = None
    input_type: InputType | None = None
    prompt_name: PromptName | None = None
    user: Annotated[str, Meta(description="Not used.")] | None = None


class Embedding(Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: list[float] | bytes  # msgspec writes bytes as base64


class Usage(Struct):
    prompt_tokens: int
    total_tokens: int


class EmbeddingsReply(Struct, tag_field="object", tag="list"):
    model: str
    data: list[Embedding]
    usage: Usage


class TeiEmbedRequest(TruncatingBody, kw_only=True):
    inputs: Inputs
    model: ModelName | None = None
    dimensions: Dimensions | None = None
    normalize: Normalize | None = None
    input_type: InputType | None = None
    prompt_name: PromptName | None = None


def parse_embeddings(body: EmbeddingsRequest, models: ServedModels) -> Workload:
    model = models.find(body.model, "embed")
    values, input_type = _checked_rows(body.input, "input", models)

    def build_reply(results: pa.Table) -> EmbeddingsReply:
        data = []
        for index, vector in enumerate(_vectors(results)):
            encoded = vector.tobytes() if body.encoding_format == "base64" else vector.tolist()
            data.append(Embedding(index, encoded))
        tokens = total_tokens(results)
        return EmbeddingsReply(body.model or model.name, data, Usage(tokens, tokens))

    return Workload(model, input_type, _options(body, model), Rows(values), build_reply)


def parse_tei_embed(body: TeiEmbedRequest, models: ServedModels) -> Workload:
    model = models.find(body.model, "embed")
    values, input_type = _checked_rows(body.inputs, "inputs", models)
    options = _options(body, model)
    if body.truncate is not None:
        options["long"] = "truncate" if body.truncate else "error"
        options["overlap"] = 0
    return Workload(
        model, input_type, options, Rows(values), lambda results: _vectors(results).tolist()
    )


def _checked_rows(inputs: Inputs, param: str, models: ServedModels) -> tuple[list[Any], str]:
    values, input_type = as_rows(inputs, param)
    models.check_count(len(values), param)
    if input_type == "ids" and not models.config.accept_token_ids:
        raise HttpError(
            422,
            f"{param} holds token ids, which may be another vocabulary's; send text (in LangChain, "
            "pass check_embedding_ctx_length=False to OpenAIEmbeddings), or, if they are this "
            "model's own ids, start the server with --accept-token-ids.",
            param,
        )
    return values, input_type


def _options(body: EmbeddingsRequest | TeiEmbedRequest, model: ServedModel) -> dict[str, Any]:
    options = given(dimensions=body.dimensions, normalize=body.normalize)
    wanted = set()  # the names of the prompts that the request asks for
    if body.model == model.name + QUERY_SUFFIX:
        wanted.add("query")
    if body.input_type:
        wanted.add("query" if body.input_type in _QUERY_TYPES else "document")
    if body.prompt_name:
        wanted.add(body.prompt_name)
    if len(wanted) > 1:
        message = "model, input_type and prompt_name ask for different prompts; give one of them."
        raise HttpError(422, message)
    return options | model.prompt_options(wanted.pop() if wanted else None)


def _vectors(results: pa.Table) -> np.ndarray:
    """[row, dimension]: the numbers that a job stores, as little-endian float32."""
    return flattened(results["embedding"]).astype("<f4", copy=False).reshape(len(results), -1)


_TEI_EMBED = computing_endpoint(
    "/embed",
    "Embed texts (TEI).",
    parse_tei_embed,
    body=TeiEmbedRequest,
    reply=list[list[float]],
    errors=tei_error,
)

ENDPOINTS = [
    computing_endpoint(
        "/v1/embeddings",
        "Embed texts (OpenAI).",
        parse_embeddings,
        body=EmbeddingsRequest,
        reply=EmbeddingsReply,
        errors=openai_error,
    ),
    _TEI_EMBED,
    replace(_TEI_EMBED, path="/", summary="As /embed (huggingface_hub's client).", parse=None),
]
