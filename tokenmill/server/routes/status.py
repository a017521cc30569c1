"""What a server says of itself: its health, its metrics and its models."""

from msgspec import Struct
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import Response

from tokenmill.server.endpoint import Call, Endpoint


class Health(Struct):
    status: str


class ModelCard(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    owned_by: str
    task: str


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[ModelCard]


async def health(call: Call) -> Health:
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
        "/health",
        "Whether the server is ready.",
        health,
        reply=Health,
        is_public=True,
        is_probe=True,
    ),
    Endpoint("GET", "/metrics", "Metrics, as Prometheus reads them.", metrics, is_probe=True),
]
