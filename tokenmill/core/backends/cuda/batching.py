"""Cut sequences into batches that fit the GPU's memory, and keep two of them in flight."""

import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

from tokenmill.core.backends.base import Result
from tokenmill.core.backends.cuda.packing import PANEL_OUTPUTS
from tokenmill.core.models.batch import Sequences
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.ragged import runs_within
from tokenmill.errors import JobError
from tokenmill.events import EventLogger

logger = EventLogger(__name__)

# While the GPU computes one batch, another thread prepares the next or collects the last.
_IN_FLIGHT = 2
_MOST_TOKENS = 1 << 16
# Larger models get fewer tokens, so that progress and interrupts are not held up for long.
_MOST_PRODUCTS = 6e13
_FEWEST_TOKENS = 1 << 13
_REGROWTH = 1.1  # after each call: another process may have held the memory only for a while


class RowTooLongError(JobError):
    """Memory ran out while one row had the GPU to itself."""


def batch_tokens(model: Transformer, room: int) -> int:
    """As many as fill the GPU, or as fit in that many bytes."""
    experts_used = max(layer.feed_forward.used for layer in model.layers)
    widest = max(len(matrix.rows) for matrix in model.matrices if matrix is not model.output)
    # An estimate, in float32: the widest results, the residual stream's arrays, and logits.
    values = 2 * widest + (6 + 2 * experts_used) * model.width + 2 * PANEL_OUTPUTS
    fitting = room // (_IN_FLIGHT * 4 * values)
    quick = max(_FEWEST_TOKENS, int(_MOST_PRODUCTS / model.products_per_token))
    return max(1, min(_MOST_TOKENS, quick, fitting))


class Batcher:
    """Several threads may call `run` at once."""

    def __init__(self, most_tokens: int) -> None:
        self.most_tokens = most_tokens
        self._tokens = most_tokens
        self._pool = ThreadPoolExecutor(_IN_FLIGHT, "tokenmill-gpu")
        self._places = threading.Semaphore(_IN_FLIGHT)
        self._entering = threading.Lock()

    def run(self, sequences: Sequences, compute: Callable[[slice], Result]) -> list[Result]:
        """If memory runs out, it starts again with smaller batches."""
        tokens = self._tokens
        longest = int(sequences.lengths.max())
        while True:
            try:
                results = self._run_batches(sequences, compute, tokens, alone=longest > tokens)
            except MemoryError:
                if longest > tokens:
                    raise RowTooLongError(
                        f"A row of {longest:,} tokens does not fit in the GPU's free memory; lower "
                        "the limit on tokens, or use a GPU with more free memory."
                    ) from None
                tokens = min(tokens, len(sequences.ids)) // 2
                logger.info("The GPU ran out of memory, so batches now have %d tokens", tokens)
            else:
                self._tokens = min(self.most_tokens, int(tokens * _REGROWTH) + 1)
                return results

    def _run_batches(
        self, sequences: Sequences, compute: Callable[[slice], Result], tokens: int, alone: bool
    ) -> list[Result]:
        """With `alone`, no other batch uses memory while one of these does."""
        run_batch = partial(self._run_batch, compute, _IN_FLIGHT if alone else 1)
        parts = runs_within(sequences.lengths, tokens)
        futures = [self._pool.submit(run_batch, part) for part in parts]
        try:
            return [future.result() for future in futures]
        finally:  # after a failure, no batch may go on holding memory
            for future in futures:
                future.cancel()
            wait(futures)

    def _run_batch(self, compute: Callable[[slice], Result], places: int, part: slice) -> Result:
        with self._entering:
            for _ in range(places):
                self._places.acquire()
        try:
            return compute(part)
        except MemoryError as error:
            traceback.clear_frames(error.__traceback__)  # they hold the batch's arrays
            raise
        finally:
            self._places.release(places)
