"""An Arrow schema, as the text that an output stores."""

import base64
from functools import lru_cache

import pyarrow as pa


def encode_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


@lru_cache(maxsize=256)  # a job's many parts have few schemas
def decode_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
