"""Decode windows of tokens, and measure how well one or several models predict them."""

from collections.abc import Sequence

import numpy as np

from tokenmill.core.batch import Batch, Tokens
from tokenmill.core.cpu import CpuOps
from tokenmill.core.engine import Engine
from tokenmill.core.logits import compare_logits, surprise


def measure_windows(engine: Engine, windows: Sequence[tuple[np.ndarray, int]]) -> list[np.ndarray]:
    """For windows given as (tokens, how many at the end are scored): [token, model, measure].

    One model has one measure, NLL. Several have those of `compare_logits`.
    """
    sequences = [Tokens(ids[:-1], len(ids) - 1 - scored, len(ids) - 1) for ids, scored in windows]

    def work(ops: CpuOps, batch: Batch, part: slice) -> list[np.ndarray]:
        targets = np.concatenate([ids[len(ids) - scored :] for ids, scored in windows[part]])
        models = engine.transformers
        if len(models) == 1:
            measures = surprise(ops, models[0], models[0].forward(ops, batch), targets)[
                :, None, None
            ]
        else:
            measures = compare_logits(
                ops, models, [m.forward(ops, batch).copy() for m in models], targets
            )
        return np.split(measures, batch.bounds[1:, 0])

    return [window for batch in engine.map(sequences, work) for window in batch]
