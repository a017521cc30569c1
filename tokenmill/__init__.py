"""Batch embedding, perplexity and reranking with GGUF models."""

import logging
from typing import TYPE_CHECKING, Any

from tokenmill import api
from tokenmill.api import Summary, load
from tokenmill.errors import JobError, RequestError, TokenmillError
from tokenmill.tasks.registry import TASKS
from tokenmill.version import __version__

if TYPE_CHECKING:
    from tokenmill.loaded_model import Model

    # `__getattr__` makes a function for every task. These lines only tell type checkers of it.
    embed: api.OneModelFunction
    perplexity: api.OneModelFunction
    rerank: api.OneModelFunction
    compare: api.SeveralModelsFunction

__all__ = ["JobError", "Model", "RequestError", "Summary", "TokenmillError", "__version__", "load"]
__all__ += list(TASKS)

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name in TASKS:
        return api.batch_function(name)
    if name == "Model":  # on first use, since it loads NumPy and Arrow
        from tokenmill.loaded_model import Model

        return Model
    raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
