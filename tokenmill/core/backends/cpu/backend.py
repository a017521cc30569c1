"""Run models on the CPU: load their weights, form batches, and give each thread one."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from tokenmill.core.arithmetic import Arithmetic, Bits
from tokenmill.core.backends.base import Backend, CheapFormats, Result, Work
from tokenmill.core.backends.cpu.kernels import target
from tokenmill.core.backends.cpu.keys import model_key
from tokenmill.core.backends.cpu.loading import ModelWeights, Packed, can_narrow
from tokenmill.core.backends.cpu.ops import CpuOps
from tokenmill.core.backends.cpu.team import Team
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.models.batch import Batch, Sequences

# Enough rows to repay fetching the weights, and few enough to keep activations in cache.
# Smaller and larger batches are no faster.
_BATCH_TOKENS = 512
_STREAMED_BATCH_TOKENS = 1024
# A very narrow model gets as many tokens as make this many activations, to repay Python's calls.
_BATCH_ACTIVATIONS = 384 * 512
# A very cheap one is given this many multiplications at once, up to that many tokens.
_PRODUCTS_AT_ONCE = 10**10
_MOST_TOKENS_AT_ONCE = 1 << 17


class CpuBackend(Backend):
    def __init__(
        self, models: Sequence[ModelFile], arithmetic: Sequence[Arithmetic], threads: int
    ) -> None:
        self._weights = [ModelWeights(model) for model in models]
        self._pool = ThreadPoolExecutor(threads, "tokenmill")
        self._local = threading.local()
        self._loading = threading.Lock()
        super().__init__(models, arithmetic, threads)
        self._width = max(model.width for model in self.transformers)
        products = sum(model.products_per_token for model in self.transformers)
        self.tokens_at_once = min(_PRODUCTS_AT_ONCE // max(1, products), _MOST_TOKENS_AT_ONCE)

    def use(self, arithmetic: Sequence[Arithmetic]) -> None:
        super().use(arithmetic)
        chosen = self._load(arithmetic)
        wide = {matrix: packed.wide for matrix, packed in chosen.items()}
        self._packed = {Bits.CHOSEN: chosen, Bits.EIGHT: wide}
        self._is_streaming = not all(packed.resident for packed in chosen.values())

    @staticmethod
    def cheap_formats(model: ModelFile) -> CheapFormats:
        return CheapFormats(target.BYTES_ARE_FASTER, can_narrow(model))

    @staticmethod
    def cache_key(model: ModelFile) -> object:
        return model_key(model)

    @property
    def is_streaming(self) -> bool:
        return self._is_streaming

    def _load(self, arithmetic: Sequence[Arithmetic]) -> Packed:
        packed: Packed = {}
        for weights, chosen in zip(self._weights, arithmetic, strict=True):
            packed |= weights.load(chosen)
        return packed

    def _packed_with(self, bits: Bits) -> Packed:
        """The weights for fragile rows are loaded when a row first needs them."""
        with self._loading:
            if bits not in self._packed:
                arithmetic = self.arithmetic.for_rows_with(bits)
                self._packed[bits] = self._load([arithmetic] * len(self.models))
            return self._packed[bits]

    def _map(self, sequences: Sequences, work: Work[Result], bits: Bits) -> list[Result]:
        packed = self._packed_with(bits)
        is_exact = self.arithmetic.for_rows_with(bits).precision == "exact"
        attention_format = np.float32 if is_exact else np.int16

        def run(part: slice, with_helpers: bool = False) -> Result:
            ops = CpuOps(packed, attention_format, self._team(with_helpers))
            with np.errstate(all="ignore"):  # a row that overflows is reported by its caller
                return work(ops, Batch(sequences[part]), part)

        parts = self._partition(sequences)
        # The last few batches would leave most threads idle, so all threads work on each of them.
        left_over = len(parts) % self.threads
        if left_over > self.threads / 2:
            left_over = 0
        alone = parts[: len(parts) - left_over]
        together = parts[len(alone) :]

        in_parallel = self.threads > 1 and len(alone) > 1
        results = list(self._pool.map(run, alone) if in_parallel else map(run, alone))
        return results + [run(part, with_helpers=True) for part in together]

    def _team(self, with_helpers: bool) -> Team:
        """Of the calling thread, which keeps its buffers from batch to batch."""
        if not hasattr(self._local, "alone"):
            self._local.alone = Team()
            self._local.helped = self._local.alone.with_helpers(self._pool, self.threads - 1)
        return self._local.helped if with_helpers else self._local.alone

    def _partition(self, sequences: Sequences) -> list[slice]:
        """Batches of equal tokens, as many for each thread, so that the threads end together."""
        usual = _STREAMED_BATCH_TOKENS if self.is_streaming else _BATCH_TOKENS
        ideal = max(usual, _BATCH_ACTIVATIONS // self._width)
        total = len(sequences.ids)
        batches_for_each_thread = max(1, round(total / (ideal * self.threads)))
        size = max(total / (batches_for_each_thread * self.threads), usual / 8)
        if total <= size:
            return [slice(0, len(sequences))]

        middles = sequences.offsets[:-1] + sequences.lengths / 2
        batches = middles // size  # a sequence joins the batch that holds its middle
        starts = np.flatnonzero(np.diff(batches)) + 1
        edges = [0, *starts.tolist(), len(sequences)]
        return [slice(start, stop) for start, stop in pairwise(edges)]
