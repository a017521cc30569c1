"""Choose between comparing embedding models and comparing language models."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.errors import RequestError
from tokenmill.options import flag
from tokenmill.tasks.base import Task
from tokenmill.tasks.compare import CompareOptions
from tokenmill.tasks.compare.embeddings import CompareEmbeddings
from tokenmill.tasks.compare.language_models import CompareLanguageModels
from tokenmill.tasks.embed import VectorOptions
from tokenmill.tasks.perplexity import ScoringOptions
from tokenmill.tasks.resolve import stored_pooling


class CompareTask(Task):
    """Only its variants do any work."""

    @classmethod
    def variant(cls, models: Sequence[ModelFile], options: CompareOptions) -> type[Task]:
        base = models[0]
        embeds = base.transformer.output is None or options.pooling or stored_pooling(base)
        if embeds and not options.protocol:
            _refuse_others(options, [*VectorOptions.declared(), "report"], "embedding")
            return CompareEmbeddings
        _refuse_others(options, list(ScoringOptions.declared()), "language")
        return CompareLanguageModels

    @classmethod
    def stored_variant(cls, stored: Mapping[str, Any]) -> type[Task]:
        return CompareLanguageModels if "protocol" in stored else CompareEmbeddings


def _refuse_others(options: CompareOptions, allowed: list[str], kind: str) -> None:
    for name in options.given():
        if name not in allowed:
            raise RequestError(f"{flag(name)} does not apply to comparing {kind} models.")
