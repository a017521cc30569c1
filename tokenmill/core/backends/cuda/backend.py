"""Run models on one GPU: load their weights, and share its memory between weights and batches."""

import atexit
import gc
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache as memoize

import numpy as np

from tokenmill.core.arithmetic import Arithmetic, Bits
from tokenmill.core.backends.base import Backend, CheapFormats, Result, Work
from tokenmill.core.backends.cuda import loading
from tokenmill.core.backends.cuda.batching import Batcher, RowTooLongError, batch_tokens
from tokenmill.core.backends.cuda.devices import is_interpreted, require_gpu
from tokenmill.core.backends.cuda.loading import ModelWeights, Packed
from tokenmill.core.backends.cuda.memory import Copies
from tokenmill.core.backends.cuda.ops import CudaOps
from tokenmill.core.backends.cuda.packing import PackedMatrix
from tokenmill.core.backends.cuda.runtime import Runtime
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.models.batch import Batch, Sequences

_BATCHES_AT_ONCE = 8  # so that the start and the end of a call, which overlap less, are small
# By estimate, a narrower model would spend more on rounding to 8 bits than its products save.
_NARROWEST_FOR_BYTES = 768

# The command freezes its objects, and at exit Triton would then list its own as leaks.
atexit.register(gc.unfreeze)


@memoize
def open_runtime() -> Runtime:
    if is_interpreted():
        from tokenmill.core.backends.cuda.interpreter import Interpreter

        return Interpreter()
    from tokenmill.core.backends.cuda.cupy_runtime import CupyRuntime

    return CupyRuntime()


class CudaBackend(Backend):
    def __init__(
        self, models: Sequence[ModelFile], arithmetic: Sequence[Arithmetic], threads: int
    ) -> None:
        require_gpu()
        self.models = list(models)
        runtime = open_runtime()
        self._copies = Copies(runtime)
        self._free_at_start = 0
        with self._refusing_if_too_large():
            self._free_at_start = runtime.free_bytes()
            if loading.weight_bytes(models) > self._free_at_start:
                raise MemoryError
            self._weights = [ModelWeights(model, self._copies) for model in models]

        # Half of what is left holds packed matrices, and half holds batches.
        self._room = runtime.free_bytes() // 2
        tokens = min(batch_tokens(model.transformer, self._room) for model in models)
        self._batcher = Batcher(tokens)
        self.tokens_at_once = _BATCHES_AT_ONCE * tokens
        self._resident: set[PackedMatrix] = set()
        self._loading = threading.Lock()
        super().__init__(models, arithmetic, threads)

    @contextmanager
    def _refusing_if_too_large(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise loading.does_not_fit(self.models, self._free_at_start) from None

    def use(self, arithmetic: Sequence[Arithmetic]) -> None:
        super().use(arithmetic)
        with self._refusing_if_too_large():
            chosen = self._load(arithmetic)
        self._evict(self._resident - set(chosen.values()))
        self._reside_if_room(chosen)
        self._packed = {Bits.CHOSEN: chosen}

    @staticmethod
    def cheap_formats(model: ModelFile) -> CheapFormats:
        return CheapFormats(eight_bits=model.transformer.width >= _NARROWEST_FOR_BYTES)

    @staticmethod
    def cache_key(model: ModelFile) -> object:
        return loading.model_key(model)

    @property
    def is_streaming(self) -> bool:
        return not self._resident.issuperset(self._packed[Bits.CHOSEN].values())

    def _load(self, arithmetic: Sequence[Arithmetic]) -> Packed:
        packed: Packed = {}
        for weights, chosen in zip(self._weights, arithmetic, strict=True):
            packed |= weights.load(chosen)
        return packed

    def _reside_if_room(self, packed: Packed) -> None:
        for matrix in packed.values():
            if matrix not in self._resident and matrix.nbytes <= self._room:
                with suppress(MemoryError):  # it is then packed for each batch
                    matrix.reside()
                    self._resident.add(matrix)
                    self._room -= matrix.nbytes

    def _evict(self, matrices: set[PackedMatrix]) -> None:
        for matrix in matrices:
            matrix.evict()
            self._room += matrix.nbytes
        self._resident = self._resident - matrices

    def _packed_with(self, bits: Bits) -> Packed:
        """The weights for fragile rows are made when a row first needs them."""
        with self._loading:
            if bits not in self._packed:
                arithmetic = self.arithmetic.for_rows_with(bits)
                self._packed[bits] = self._load([arithmetic] * len(self.models))
                self._reside_if_room(self._packed[bits])
            return self._packed[bits]

    def _map(self, sequences: Sequences, work: Work[Result], bits: Bits) -> list[Result]:
        is_exact = self.arithmetic.for_rows_with(bits).precision == "exact"

        def compute(part: slice) -> Result:
            ops = CudaOps(self._copies, self._packed_with(bits), is_exact)
            batch = Batch(sequences[part])
            # A row that overflows is reported by its caller.
            with ops.runtime.in_turn(), np.errstate(all="ignore"):
                return work(ops, batch, part)

        try:
            return self._batcher.run(sequences, compute)
        except RowTooLongError:
            with self._loading:  # the row matters more than the speed of resident matrices
                self._evict(self._resident)
            return self._batcher.run(sequences, compute)
