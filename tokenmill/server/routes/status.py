"""What a server says of itself: its health, its metrics and its models."""

from dataclasses import asdict
from typing import Any

from msgspec import Struct
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import Response

from tokenmill.server.endpoint import Call, Endpoint
from tokenmill.server.errors import HttpError, tei_error
from tokenmill.version import __version__


class Health(Struct):
    status: str


class ModelCard(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    owned_by: str
    task: str


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[ModelCard]


class Info(Struct, kw_only=True):
    model_id: str
    model_sha: str
    model_dtype: str
    model_type: dict[str, Any]
    max_concurrent_requests: int
    max_input_length: int
    max_batch_tokens: int
    max_client_batch_size: int
    auto_truncate: bool
    version: str
    # TEI has none of these.
    device: str
    settings: dict[str, Any]


async def info(call: Call) -> Info:
    service = call.service
    name = call.request.query_params.get("model")
    model = service.models.find(name) if name else service.models.all[0]
    settings = asdict(model.base.settings)
    model_types: dict[str, Any] = {
        "embed": {"embedding": {"pooling": settings.get("pooling")}},
        "rerank": {"reranker": {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}},
        "perplexity": {"language_model": {}},
    }
    return Info(
        model_id=model.name,
        model_sha=model.file.sha256,
        model_dtype=model.arithmetic.precision,
        model_type=model_types[model.task_name],
        max_concurrent_requests=service.config.max_queue,
        max_input_length=settings.get("max_tokens") or settings["context"],
        max_batch_tokens=service.queue.pass_tokens,
        max_client_batch_size=service.config.max_inputs,
        auto_truncate=model.task_name == "rerank" or settings.get("long") == "truncate",
        version=__version__,
        device=model.base.device,
        settings=settings,
    )


async def health(call: Call) -> Health:
    if not call.service.is_healthy:
        raise HttpError(503, "The GPU has failed in this process; restart the server.")
    return Health("ok")


async def metrics(call: Call) -> Response:
    text = generate_latest(call.service.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


async def list_models(call: Call) -> ModelList:
    models = call.service.models
    cards = []
    for model in models.all:
        for name in model.names:
            cards.append(ModelCard(name, models.created, "tokenmill", model.task_name))
    return ModelList(cards)


async def retrieve_model(call: Call) -> ModelCard:
    models = call.service.models
    name = call.request.path_params["name"]
    return ModelCard(name, models.created, "tokenmill", models.find(name).task_name)


ENDPOINTS = [
    Endpoint("GET", "/v1/models", "List the models (OpenAI).", list_models, reply=ModelList),
    Endpoint(
        "GET", "/v1/models/{name:path}", "Show a model (OpenAI).", retrieve_model, reply=ModelCard
    ),
    Endpoint(
        "GET",
        "/info",
        "Show the first model's settings, or those of ?model=NAME (TEI).",
        info,
        reply=Info,
        errors=tei_error,
    ),
    Endpoint(
        "GET",
        "/health",
        "Whether the server is ready.",
        health,
        reply=Health,
        errors=tei_error,
        is_public=True,
        is_probe=True,
    ),
    Endpoint("GET", "/metrics", "Metrics, as Prometheus reads them.", metrics, is_probe=True),
]
