"""The OpenAPI document, and a page that shows it. The page has no script and loads nothing."""

import re
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
import msgspec
from starlette.responses import HTMLResponse

from tokenmill.server.endpoint import Call, Endpoint
from tokenmill.server.errors import HttpError
from tokenmill.version import __version__

_PARAMETER = re.compile(r"\{(\w+)(?::\w+)?\}")
_COMPONENTS = "#/components/schemas/"
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}


def documenting(endpoints: Sequence[Endpoint]) -> list[Endpoint]:
    """The endpoints that describe those. They say nothing of the models, so they need no key."""
    document = _document(endpoints)
    source = (resources.files("tokenmill") / "data" / "api.html").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True).render(document, components_path=_COMPONENTS)

    async def show_document(call: Call) -> dict[str, Any]:
        return document

    async def show_page(call: Call) -> HTMLResponse:
        return HTMLResponse(page, headers=_PAGE_HEADERS)

    return [
        Endpoint("GET", "/openapi.json", "The OpenAPI document.", show_document, is_public=True),
        Endpoint("GET", "/docs", "That document as a page.", show_page, is_public=True),
    ]


def _document(endpoints: Sequence[Endpoint]) -> dict[str, Any]:
    types = [kind for endpoint in endpoints for kind in (endpoint.body, endpoint.reply) if kind]
    schemas, components = msgspec.json.schema_components(types, ref_template=_COMPONENTS + "{name}")
    schema_of = dict(zip(types, schemas, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for endpoint in endpoints:
        path = _PARAMETER.sub(r"{\1}", endpoint.path)
        paths.setdefault(path, {})[endpoint.method.lower()] = _operation(endpoint, schema_of)
    return {
        "openapi": "3.1.0",
        "info": {"title": "tokenmill", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(endpoint: Endpoint, schema_of: dict[Any, Any]) -> dict[str, Any]:
    example = endpoint.errors(HttpError(422, "The cause, and the mend."))
    refusal = {"description": "A refusal.", "content": {"application/json": {"example": example}}}
    success: dict[str, Any] = {"description": "The reply."}
    if endpoint.reply:
        success["content"] = {"application/json": {"schema": schema_of[endpoint.reply]}}
    parameters = []
    for name in _PARAMETER.findall(endpoint.path):
        parameters.append(
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        )
    operation = {
        "summary": endpoint.summary,
        "parameters": parameters,
        "responses": {"200": success, "default": refusal},
        "security": [] if endpoint.is_public else [{"key": []}],
    }
    if endpoint.body:
        content = {"application/json": {"schema": schema_of[endpoint.body]}}
        operation["requestBody"] = {"required": True, "content": content}
    return operation
