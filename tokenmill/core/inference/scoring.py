"""Decode windows of tokens, and measure how well one or several models predict them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tokenmill.core.arithmetic import Bits
from tokenmill.core.backends.base import Backend
from tokenmill.core.inference.routing import compute_routed, route_windows
from tokenmill.core.models.batch import Batch, Sequences
from tokenmill.core.models.ops import Activations, Ops
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.ragged import Ragged

# From the operations, the models, a batch and its targets, to an array with a row for each target.
Measure = Callable[[Ops[Any], Sequence[Transformer], Batch, np.ndarray], np.ndarray]


def model_inputs(windows: Ragged, n_scored: np.ndarray) -> Sequences:
    """What a model reads of each window: all but the last token, which is only predicted."""
    lengths = windows.lengths - 1
    return Sequences(windows.cut(0, lengths), lengths - n_scored, lengths)


def _measure(
    ops: Ops[Activations], models: Sequence[Transformer], batch: Batch, targets: np.ndarray
) -> np.ndarray:
    heads = [model.language_head for model in models]
    if len(models) == 1:
        nll = ops.nll(models[0].forward(ops, batch), heads[0], targets)
        return nll.reshape(-1, 1, 1)
    hidden = [ops.copy(model.forward(ops, batch)) for model in models]
    return ops.compare_logits(hidden, heads, targets)


def measure_windows(
    backend: Backend, windows: Ragged, n_scored: np.ndarray, measure: Measure = _measure
) -> np.ndarray:
    """[token, model, measure] for the last `n_scored` tokens of each window, end to end.

    One model has one measure, NLL. Several have those of `compare_logits`.
    """
    sequences = model_inputs(windows, n_scored)

    def compute(indices: np.ndarray, bits: Bits) -> np.ndarray:
        counts = n_scored[indices]
        targets = windows.gather(windows.offsets[indices + 1] - counts, counts)

        def work(ops: Ops[Activations], batch: Batch, part: slice) -> np.ndarray:
            batch_targets = targets.between(part.start, part.stop).values
            return measure(ops, backend.transformers, batch, batch_targets)

        return np.concatenate(backend.map(sequences.subset(indices), work, bits))

    return compute_routed(route_windows(backend.arithmetic, sequences), n_scored, compute)
