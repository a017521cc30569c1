"""tokenmill's server as a Ray Serve application. ray_serve.yaml deploys it."""

import os
from typing import Any

from ray import serve

from tokenmill.server.config import API_KEY_VARIABLE, ServerConfig


def build(arguments: dict[str, Any]) -> serve.Application:
    """The `arguments` are the fields of ServerConfig."""
    config = ServerConfig(**arguments)
    if config.batch_folder and not os.path.isabs(config.batch_folder):
        raise ValueError("batch_folder must be an absolute path that every node shares.")

    def load_replica() -> Any:
        from tokenmill.server.app import create_app
        from tokenmill.server.guard import read_api_key

        # It is read on each node, since Ray shows an application's config to the whole cluster.
        api_key = read_api_key()
        if api_key is None:
            raise ValueError(f"Replicas need an API key; set {API_KEY_VARIABLE} on every node.")
        return create_app(config, api_key)

    return serve.deployment(serve.ingress(load_replica)(), name="Server").bind()
