"""Run models over many sequences: load their weights, form batches, and give each thread one."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from tokenmill.core.arithmetic import Arithmetic, Bits
from tokenmill.core.backends.base import Backend
from tokenmill.core.backends.cpu import ops as cpu
from tokenmill.core.backends.cpu.loading import Packed, load_weights
from tokenmill.core.backends.cpu.ops import CpuOps
from tokenmill.core.backends.cpu.scratch import Scratch
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.models.batch import Batch, Tokens

T = TypeVar("T")
_PRECISION_OF = {Bits.SIXTEEN: "high", Bits.FLOAT: "exact"}


class CpuBackend(Backend):
    def __init__(
        self, models: Sequence[ModelFile], arithmetic: Sequence[Arithmetic], threads: int
    ) -> None:
        super().__init__(models, arithmetic, threads)
        self.packed: Packed = {}
        for model, chosen in zip(models, arithmetic, strict=True):
            self.packed |= load_weights(model, chosen)
        self._for_fragile_rows: dict[Bits, Packed] = {}  # loaded when a row first needs them
        self._pool = ThreadPoolExecutor(threads, "tokenmill")
        self._local = threading.local()
        self._largest_matrix = max(matrix.size for matrix in self.packed)
        self.streamed = not all(matrix.resident for matrix in self.packed.values())
        # Enough rows to repay fetching the weights, and few enough to keep activations in cache.
        self.batch_tokens = 1024 if self.streamed else 512

    def map(
        self,
        sequences: Sequence[Tokens],
        work: Callable[[CpuOps, Batch, slice], T],
        bits: Bits = Bits.CHOSEN,
    ) -> list[T]:
        """Call `work` on consecutive batches, and return its results in order."""
        if not sequences:
            return []
        self._check_models_unchanged()
        packed = self._weights(bits)
        is_exact = bits is Bits.FLOAT or self.arithmetic.precision == "exact"
        attention_format = np.float32 if is_exact else np.int16
        parts = list(self._partition([len(sequence.ids) for sequence in sequences]))

        def run(part: slice, shared: bool = False) -> T:
            if not hasattr(self._local, "ops"):
                self._local.ops = CpuOps(packed, attention_format)
                self._local.helpers = self._pool, [Scratch() for _ in range(self.threads - 1)]
            ops = self._local.ops
            ops.packed = packed
            ops.attention_format = attention_format
            batch = Batch(sequences[part])
            shared = shared and len(batch.ids) * self._largest_matrix >= cpu.WORTH_SHARING
            ops.helpers = self._local.helpers if shared else None
            with np.errstate(all="ignore"):  # a row that overflows is reported by its caller
                return work(ops, batch, part)

        # The last few batches would leave most threads idle, so all threads share each of them.
        left_over = len(parts) % self.threads
        alone = len(parts) - (left_over if 2 * left_over <= self.threads else 0)
        results = list(
            (self._pool.map if min(self.threads, alone) > 1 else map)(run, parts[:alone])
        )
        results += [run(part, shared=True) for part in parts[alone:]]
        self._check_models_unchanged()
        return results

    def _check_models_unchanged(self) -> None:
        for model in self.models:
            model.check_unchanged()

    def _weights(self, bits: Bits) -> Packed:
        if bits is Bits.CHOSEN:
            return self.packed
        if bits is Bits.EIGHT:
            return {matrix: packed.wide for matrix, packed in self.packed.items()}
        if bits not in self._for_fragile_rows:
            loaded: Packed = {}
            for model in self.models:
                loaded |= load_weights(model, Arithmetic(_PRECISION_OF[bits]))
            self._for_fragile_rows[bits] = loaded
        return self._for_fragile_rows[bits]

    def _partition(self, lengths: list[int]) -> Iterator[slice]:
        """Batches of equal tokens, as many for each thread, so that the threads end together."""
        total, start, tokens = sum(lengths), 0, 0
        count = self.threads * max(1, round(total / (self.batch_tokens * self.threads)))
        size = max(total / count, self.batch_tokens / 8)
        limit = size
        for index, length in enumerate(lengths):
            if tokens + length / 2 > limit:
                if index > start:
                    yield slice(start, index)
                start, limit = index, size * ((tokens + length / 2) // size + 1)
            tokens += length
        yield slice(start, len(lengths))
