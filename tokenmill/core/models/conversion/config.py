"""The settings of a folder's JSON files."""

import json
from typing import Any

from tokenmill.errors import RequestError

Config = dict[str, Any]


def sizes(width: int, layers: int, heads: int, feed_forward: int, positions: int) -> Config:
    """The five defaults that most model types have, under their usual names."""
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "intermediate_size": feed_forward,
        "max_position_embeddings": positions,
    }


def first_given(*values: Any) -> Any:
    """The first that is not None, since a config.json's null means that it does not say."""
    for value in values:
        if value is not None:
            return value
    return None


def unimplemented_setting(file: str, key: str, value: Any) -> RequestError:
    shown = json.dumps(value, ensure_ascii=False)[:80]
    return RequestError(
        f"The model's {file} sets {key} to {shown}, which would change its results and is not "
        "implemented."
    )
