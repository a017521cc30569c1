"""Reduce the vocabulary product to a few numbers for each token, without storing the logits."""

from collections.abc import Sequence

import numpy as np

from tokenmill.core.backends.cpu.kernels import divergence, linear
from tokenmill.core.backends.cpu.kernels.elementary import LOWEST
from tokenmill.core.backends.cpu.kernels.target import LANES
from tokenmill.core.backends.cpu.ops import CpuOps
from tokenmill.core.backends.cpu.scratch import Scratch
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.shapes import BLOCK

NLL, KL, SAME_TOP = range(3)  # the measures of `compare_logits`
_SLICE_BLOCKS, _SLICE_ROWS = 4, 512  # logits in hand at once: two models' fit the level 2 cache


class _Head:
    """A model's vocabulary matrix, and some rows rounded for it."""

    def __init__(self, ops: CpuOps, model: Transformer, hidden: np.ndarray) -> None:
        assert model.output
        self.model, self.packed = model, ops.packed[model.output]
        self.codes, self.terms = (array.copy() for array in ops.round(hidden, self.packed))

    def multiply(
        self, blocks: range, first_row: int, sink: int, out: np.ndarray, scratch: Scratch
    ) -> None:
        codes, terms = (
            self.codes[first_row:],
            self.terms[:, first_row : first_row + len(out) + linear.SPARE_ROWS].copy(),
        )
        self.packed.multiply(codes, terms, blocks, scratch, sink, out, softcap=self.model.softcap)


def _log_sum_exp(maxima: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Join the lanes of a running softmax, in float64."""
    top = maxima.max(axis=-1, keepdims=True).astype(np.float64)
    return np.asarray(top[..., 0] + np.log((sums * np.exp(maxima - top)).sum(axis=-1)))


def surprise(
    ops: CpuOps, model: Transformer, hidden: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """The negative log-probability of each row's target."""
    head, state = _Head(ops, model, hidden), ops.scratch.get("a", len(hidden), BLOCK)
    maxima, sums = (state[:, field : field + LANES] for field in (linear.MAXIMA, linear.SUMS))
    maxima[:], sums[:] = LOWEST, 0
    state.view(np.int32)[:, linear.TARGET] = targets

    def run(start: int, stop: int, scratch: Scratch) -> None:
        head.multiply(
            range(head.packed.blocks), start, linear.LOG_SUM_EXP, state[start:stop], scratch
        )

    ops.share(len(hidden), len(hidden) * head.packed.matrix.size, run)
    return np.asarray(_log_sum_exp(maxima, sums) - state[:, linear.TARGET_LOGIT])


def compare_logits(
    ops: CpuOps, models: Sequence[Transformer], hidden: Sequence[np.ndarray], targets: np.ndarray
) -> np.ndarray:
    """[row, model, (NLL, KL from the first model, whether its top token is the first's)]."""
    heads = [_Head(ops, model, x) for model, x in zip(models, hidden, strict=True)]
    rows, width = len(targets), _SLICE_BLOCKS * BLOCK
    states = np.zeros((len(models) - 1, rows, 2, divergence.FIELDS, LANES), np.float32)
    tops, top_columns, masses, excess = np.moveaxis(states, 3, 0)  # [candidate, row, side, lane]
    tops[:] = LOWEST
    target_logits = np.zeros((len(models), rows))

    def run(start: int, stop: int, scratch: Scratch) -> None:
        for top in range(start, stop, _SLICE_ROWS):
            part = slice(top, min(top + _SLICE_ROWS, stop))
            slices, columns = np.divmod(targets[part], width)
            base, other = (scratch.get(role, len(slices), width) for role in ("base", "other"))
            for index, block in enumerate(range(0, heads[0].packed.blocks, _SLICE_BLOCKS)):
                hits = (slices == index).nonzero()[0]
                for number, head in enumerate(heads):
                    logits = other if number else base
                    if block + _SLICE_BLOCKS > head.packed.blocks:
                        logits[:] = LOWEST
                    head.multiply(
                        range(block, block + _SLICE_BLOCKS), top, linear.LOGITS, logits, scratch
                    )
                    target_logits[number, top + hits] = logits[hits, columns[hits]]
                    if number:
                        divergence.fold_logits(
                            base,
                            other,
                            block * BLOCK,
                            states[number - 1, part].reshape(len(slices), -1),
                        )

    ops.share(rows, rows * len(heads) * heads[0].packed.matrix.size, run)
    totals = _log_sum_exp(tops, masses)
    mean_excess = (excess[:, :, 0] * np.exp(tops[:, :, 0] - totals[:, :, :1])).sum(axis=-1)
    best = np.take_along_axis(top_columns, tops.argmax(axis=-1)[..., None], axis=-1)[..., 0]
    measures = np.zeros((len(models), rows, 3))
    measures[..., NLL] = np.vstack([totals[:1, :, 0], totals[:, :, 1]]) - target_logits
    measures[1:, :, KL] = np.maximum(mean_excess - totals[..., 0] + totals[..., 1], 0)
    measures[0, :, SAME_TOP], measures[1:, :, SAME_TOP] = 1, best[..., 0] == best[..., 1]
    return np.ascontiguousarray(measures.swapaxes(0, 1))
