"""What every back end provides. It owns its weights, number formats, threads and batch size."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from tokenmill.core.arithmetic import Arithmetic, Bits
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.models.batch import Batch, Sequences
from tokenmill.core.models.ops import Ops

Result = TypeVar("Result")
# It gets the operations, a batch, and that batch's place among the sequences.
Work = Callable[[Ops[Any], Batch, slice], Result]


class CheapFormats(NamedTuple):
    """The formats below 16 bits that would make a model faster on this machine."""

    eight_bits: bool = False
    narrow: bool = False  # a format that is cheaper still


class Backend(ABC):
    # The fewest tokens that keep it busy in one call of `map`. Workers size their slices by it.
    tokens_at_once = 0

    def __init__(
        self, models: Sequence[ModelFile], arithmetic: Sequence[Arithmetic], threads: int
    ) -> None:
        self.models = list(models)
        self.transformers = [model.transformer for model in models]
        self.threads = threads
        self.use(arithmetic)

    def use(self, arithmetic: Sequence[Arithmetic]) -> None:
        """Give each model's matrices those formats. No batch may be running."""
        self.arithmetic = arithmetic[0]  # models that are compared have the same

    @staticmethod
    def cheap_formats(model: ModelFile) -> CheapFormats:
        return CheapFormats()

    @staticmethod
    def cache_key(model: ModelFile) -> object:
        """All that decides the bits of a model's results here, for what is measured and kept."""
        return model.sha256

    @property
    def is_streaming(self) -> bool:
        """Whether weights are too large to hold, and are prepared again for each batch."""
        return False

    def map(
        self, sequences: Sequences, work: Work[Result], bits: Bits = Bits.CHOSEN
    ) -> list[Result]:
        """Call `work` on consecutive batches, and return its results in order."""
        if not sequences:
            return []
        self._check_models_unchanged()
        results = self._map(sequences, work, bits)
        self._check_models_unchanged()
        return results

    @abstractmethod
    def _map(self, sequences: Sequences, work: Work[Result], bits: Bits) -> list[Result]:
        """Several threads may call this at once. A row's bits must not depend on its batch."""

    def _check_models_unchanged(self) -> None:
        for model in self.models:
            model.check_unchanged()
