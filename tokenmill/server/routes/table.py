"""Every route module's endpoints. A new module adds one line."""

from tokenmill.server.routes import completions, embeddings, perplexity, rerank, status, tokens

ENDPOINTS = [
    *embeddings.ENDPOINTS,
    *rerank.ENDPOINTS,
    *perplexity.ENDPOINTS,
    *completions.ENDPOINTS,
    *tokens.ENDPOINTS,
    *status.ENDPOINTS,
]
