"""The ASGI application. Any ASGI server can host it, Ray Serve among them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

from starlette.applications import Starlette
from starlette.routing import Route

from tokenmill.server.batches.routes import BatchRoutes
from tokenmill.server.config import ServerConfig
from tokenmill.server.endpoint import Call, Endpoint
from tokenmill.server.errors import HttpError
from tokenmill.server.exchange import Exchange
from tokenmill.server.routes.openapi import documenting
from tokenmill.server.routes.table import ENDPOINTS
from tokenmill.server.service import Service


def create_app(config: ServerConfig, api_key: str | None = None) -> Starlette:
    """Load the models. Without an `api_key`, only programs on this machine are answered."""
    service = Service(config)
    batches = BatchRoutes(service.models)
    endpoints = [*ENDPOINTS, *batches.endpoints]

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with batches.running():
            yield
        service.queue.close()

    routes = []
    for endpoint in [*endpoints, *documenting(endpoints)]:
        exchange = Exchange(endpoint, service, api_key)
        routes.append(Route(endpoint.path, exchange, methods=[endpoint.method]))
    routes.append(Route("/{path:path}", Exchange(_UNKNOWN, service, api_key)))
    app = Starlette(routes=routes, lifespan=lifespan)
    app.state.service = service
    return app


async def _refuse_unknown(call: Call) -> NoReturn:
    asked = f"{call.request.method} {call.request.scope['path'][:100]}"
    raise HttpError(404, f"There is no route {asked}; /docs lists them.")


_UNKNOWN = Endpoint("ANY", "unknown", "Every other request.", _refuse_unknown)
