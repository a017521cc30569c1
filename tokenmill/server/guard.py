"""Who may make a request: the holder of the API key, or without one a program on this machine.

A web page runs on this machine too. It can post to another site, but the browser then adds an
Origin header, and asks first before it sends JSON, which this server never allows. A page can also
point its own name at 127.0.0.1, but then that name is in the Host header.
"""

import hmac
import ipaddress
import os
from functools import lru_cache
from pathlib import Path

from starlette.requests import Request

from tokenmill.errors import RequestError
from tokenmill.server.config import API_KEY_VARIABLE
from tokenmill.server.errors import HttpError


def read_api_key(path: str | None = None) -> str | None:
    """From a file, or else from the environment."""
    if path is None:
        return os.environ.get(API_KEY_VARIABLE, "").strip() or None
    try:
        key = Path(path).read_text("ascii").strip()
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not ASCII"
        raise RequestError(f"Cannot read the API key in {path}: {cause}.") from None
    if len(key.split()) != 1:
        raise RequestError(f"{path} must hold one API key, with no spaces.")
    return key


@lru_cache(64)
def is_loopback(host: str) -> bool:
    if host == "localhost":
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def check_access(request: Request, api_key: str | None, is_public: bool) -> None:
    if "origin" in request.headers:
        raise HttpError(403, "Requests from web pages are refused; call this from a program.")
    if api_key is None:
        _check_local(request)
    elif not is_public:
        _check_key(request, api_key)


def _check_local(request: Request) -> None:
    is_from_here = request.client is not None and is_loopback(request.client.host)
    if not is_from_here or not is_loopback(_host_name(request.headers.get("host", ""))):
        raise HttpError(
            403,
            "Without an API key, this server answers only its own machine, as localhost or "
            f"127.0.0.1; to reach it otherwise, start it with {API_KEY_VARIABLE} set.",
        )


def _host_name(header: str) -> str:
    """Without the port, or an IPv6 address's brackets."""
    if header.startswith("["):
        return header[1:].partition("]")[0]
    return header.partition(":")[0].lower()


def _check_key(request: Request, api_key: str) -> None:
    scheme, _, sent = request.headers.get("authorization", "").partition(" ")
    is_right = hmac.compare_digest(sent.strip().encode("latin-1"), api_key.encode())
    if scheme.lower() != "bearer" or not is_right:
        message = "The API key is missing or wrong; send it as Authorization: Bearer KEY."
        raise HttpError(401, message, code="invalid_api_key")


def check_json(request: Request) -> None:
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise HttpError(415, "Send the body as JSON, with Content-Type: application/json.")
