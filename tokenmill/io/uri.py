"""Take apart a URI as people type it, with spaces and wildcards in its key."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

# A question mark is part of the key, unless an option follows it.
_START_OF_OPTIONS = re.compile(r"\?(?=[A-Za-z_][\w.-]*=)")
# A password may hold slashes. It is no password if it reads as a port and a path.
_CREDENTIALS = re.compile(r"([^/]*|[^/:]*:(?!\d+/)[^@]*)@")
_AZURE = ("abfs", "abfss")


class Uri(NamedTuple):
    name: str  # without credentials or options
    encoded: str  # all of it, in the form that pyarrow takes


def parse_uri(text: str) -> Uri:
    scheme, _, rest = text.partition("://")
    options = ""
    if found := _START_OF_OPTIONS.search(rest):
        options = rest[found.start() :]
        rest = rest[: found.start()]

    credentials = ""
    shown_user = ""
    if found := _CREDENTIALS.match(rest):
        credentials = quote(found[1], safe=":%+=") + "@"
        rest = rest[found.end() :]
        if scheme in _AZURE:  # there, what precedes the password is a container or an account
            shown_user = found[1].partition(":")[0] + "@"

    if scheme == "hf" or scheme.startswith("fsspec+"):  # pyarrow passes these on undecoded
        return Uri(f"{scheme}://{rest}".rstrip("/"), text)
    host, slash, key = rest.partition("/")
    key = unquote(key)
    name = f"{scheme}://{shown_user}{host}{slash}{key}".rstrip("/")
    return Uri(name, f"{scheme}://{credentials}{host}{slash}{quote(key)}{options}")


def split_bucket(text: str) -> tuple[str, str]:
    """The URI of an object's bucket, with its credentials and options, and the object's key."""
    parts = urlsplit(parse_uri(text).encoded)
    return parts._replace(path="").geturl(), unquote(parts.path).strip("/")
