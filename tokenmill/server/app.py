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
    routes.append(Route("/{path:path}", Exchange(_unknown(endpoints), service, api_key)))
    app = Starlette(routes=routes, lifespan=lifespan)
    app.state.service = service
    return app


def _unknown(endpoints: list[Endpoint]) -> Endpoint:
    """Takes every other request, and names the route that it may have meant."""

    async def refuse(call: Call) -> NoReturn:
        path = call.request.scope["path"][:100]
        asked = f"There is no route {call.request.method} {path}"
        for endpoint in endpoints:
            if endpoint.path in (path, f"/v1{path}", path.removeprefix("/v1")):
                raise HttpError(404, f"{asked}; try {endpoint.method} {endpoint.path}, or /docs.")
        raise HttpError(404, f"{asked}; /docs lists them.")

    return Endpoint("ANY", "unknown", "Every other request.", refuse)
