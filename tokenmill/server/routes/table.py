"""Every route module's endpoints. A new module adds one line."""

from tokenmill.server.routes import embeddings, rerank, status

ENDPOINTS = [
    *embeddings.ENDPOINTS,
    *rerank.ENDPOINTS,
    *status.ENDPOINTS,
]
