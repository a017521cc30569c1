"""What every back end provides. It owns its weights, number formats, threads and batch size."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tokenmill.core.arithmetic import Arithmetic, Bits
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.models.batch import Batch, Tokens

T = TypeVar("T")


class Backend(ABC):
    def __init__(
        self, models: Sequence[ModelFile], arithmetic: Sequence[Arithmetic], threads: int
    ) -> None:
        self.models = list(models)
        self.transformers = [model.transformer for model in models]
        self.arithmetic = arithmetic[0]  # models that are compared have the same
        self.threads = threads

    @abstractmethod
    def map(
        self,
        sequences: Sequence[Tokens],
        work: Callable[[Any, Batch, slice], T],
        bits: Bits = Bits.CHOSEN,
    ) -> list[T]:
        """Call `work` on consecutive batches, and return its results in order."""
