"""Decode windows of tokens, and measure how well one or several models predict them."""

from collections.abc import Sequence

import numpy as np

from tokenmill.core.arithmetic import Bits
from tokenmill.core.backends.base import Backend
from tokenmill.core.inference.routing import compute_routed, route_windows
from tokenmill.core.models.batch import Batch, Tokens
from tokenmill.core.models.ops import Activations, Ops
from tokenmill.core.models.transformer import Transformer


def measure_windows(
    backend: Backend, windows: Sequence[tuple[np.ndarray, int]]
) -> list[np.ndarray]:
    """For windows given as (tokens, how many at the end are scored): [token, model, measure].

    One model has one measure, NLL. Several have those of `compare_logits`.
    """
    sequences = [Tokens(ids[:-1], len(ids) - 1 - scored, len(ids) - 1) for ids, scored in windows]
    targets = [ids[len(ids) - scored :] for ids, scored in windows]

    def compute(indices: list[int], bits: Bits) -> list[np.ndarray]:
        def work(ops: Ops[Activations], batch: Batch, part: slice) -> list[np.ndarray]:
            batch_targets = np.concatenate([targets[index] for index in indices[part]])
            measures = _measure(ops, backend.transformers, batch, batch_targets)
            return np.split(measures, batch.bounds[1:, 0])

        batches = backend.map([sequences[index] for index in indices], work, bits)
        return [window for batch in batches for window in batch]

    return compute_routed(route_windows(backend.arithmetic, sequences), compute)


def _measure(
    ops: Ops[Activations], models: Sequence[Transformer], batch: Batch, targets: np.ndarray
) -> np.ndarray:
    heads = [model.language_head for model in models]
    if len(models) == 1:
        nll = ops.nll(models[0].forward(ops, batch), heads[0], targets)
        return nll.reshape(-1, 1, 1)
    hidden = [ops.copy(model.forward(ops, batch)) for model in models]
    return ops.compare_logits(hidden, heads, targets)
