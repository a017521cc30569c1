"""Batch embedding, perplexity and reranking with GGUF models."""

from typing import TYPE_CHECKING, Any

from tokenmill.api import Summary, compare, embed, load, perplexity, rerank
from tokenmill.errors import JobError, RequestError, TokenmillError
from tokenmill.version import __version__

if TYPE_CHECKING:
    from tokenmill.loaded_model import Model

__all__ = [
    "JobError",
    "Model",
    "RequestError",
    "Summary",
    "TokenmillError",
    "__version__",
    "compare",
    "embed",
    "load",
    "perplexity",
    "rerank",
]


def __getattr__(name: str) -> Any:
    if name == "Model":  # on first use, since it loads NumPy and Arrow
        from tokenmill.loaded_model import Model

        return Model
    raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
