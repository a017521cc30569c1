"""What the routes of one server share: its models, its queue and its metrics."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa

from tokenmill.core.backends import GPU
from tokenmill.core.text.messages import is_chat
from tokenmill.io.source.values import BYTES_PER_TOKEN
from tokenmill.server.bodies import HeldBytes
from tokenmill.server.config import ServerConfig
from tokenmill.server.metrics import Metrics
from tokenmill.server.models import ServedModels
from tokenmill.server.queue import Queue
from tokenmill.tasks.base import Rows, Task

_CPU_PASS_TOKENS = 512  # for each thread: one of the back end's batches
_GPU_PASS_TOKENS = 16384
_PASSES_IN_QUEUE = 256
_BODIES_HELD = 8  # of the largest size
_EDGE_TOKENS = 2  # BOS and EOS
_TOKENIZED_FOR_ONE_READ = 256  # tokens, in about the time that a small model takes for one


class Service:
    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self.models = ServedModels(config)
        for model in self.models.all:
            model.load()
        self.is_healthy = True
        self.metrics = Metrics()
        self.held = HeldBytes(_BODIES_HELD * config.max_body_bytes)
        pass_tokens = config.pass_tokens or _default_pass_tokens(self.models.all[0].base)
        max_tokens = config.max_queue_tokens or _PASSES_IN_QUEUE * pass_tokens
        self.queue = Queue(pass_tokens, config.max_queue, max_tokens, self.metrics)
        self.metrics.queue_requests.set_function(lambda: self.queue.requests)
        self.metrics.queue_tokens.set_function(lambda: self.queue.tokens)
        self.metrics.held_bytes.set_function(lambda: self.held.total)

    async def compute(self, task: Task, rows: Rows, tokens: Sequence[int]) -> pa.Table:
        """What `task.compute` gives, by way of the queue, for rows of about that many tokens."""
        step = _ComputeRows(task, has_second=rows.second_values is not None)
        return pa.concat_tables(await self.queue.run(step, rows_with_seconds(rows), tokens))


@dataclass(frozen=True)
class _ComputeRows:
    task: Task
    has_second: bool

    def __call__(self, pairs: list[tuple[Any, Any]]) -> pa.Table:
        values = [value for value, _ in pairs]
        second_values = [second for _, second in pairs] if self.has_second else None
        return self.task.compute(Rows(values, second_values))


def rows_with_seconds(rows: Rows) -> list[tuple[Any, Any]]:
    """Each value, with its query or prompt, or else with None."""
    second_values = rows.second_values or [None] * len(rows.values)
    return list(zip(rows.values, second_values, strict=True))


def estimate_tokens(value: Any) -> int:
    """Rows are tokenized in their pass, so that a refused or abandoned one costs nothing."""
    if value is None:
        return 0
    if isinstance(value, list) and not is_chat(value):
        return len(value) + _EDGE_TOKENS
    if isinstance(value, str):
        return len(value.encode()) // BYTES_PER_TOKEN + _EDGE_TOKENS
    return len(msgspec.json.encode(value)) // BYTES_PER_TOKEN  # a chat


def cost_of_row(tokens: int, longest: int) -> int:
    """In the queue. What is cut off may have to be tokenized too, if it has no spaces."""
    read = min(tokens, longest)
    return read + (tokens - read) // _TOKENIZED_FOR_ONE_READ


def _default_pass_tokens(task: Task) -> int:
    return _GPU_PASS_TOKENS if task.device == GPU else _CPU_PASS_TOKENS * task.threads
