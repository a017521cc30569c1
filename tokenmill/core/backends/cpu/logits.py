"""Reduce the vocabulary product to a few numbers for each token, without storing the logits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.core.backends.cpu.kernels import divergence, linear
from tokenmill.core.backends.cpu.kernels.elementary import LOWEST
from tokenmill.core.backends.cpu.kernels.target import LANES
from tokenmill.core.backends.cpu.packing import PackedMatrix
from tokenmill.core.backends.cpu.scratch import Scratch
from tokenmill.core.backends.cpu.team import Team
from tokenmill.core.models.ops import KL, NLL, SAME_TOP
from tokenmill.core.shapes import BLOCK

# The logits in hand at once. Two models' fit the level 2 cache.
_SLICE_BLOCKS = 4
_SLICE_ROWS = 512
_SLICE_WIDTH = _SLICE_BLOCKS * BLOCK
# A comparison keeps a running softmax for each of its two sides.
_BASE = 0
_CANDIDATE = 1


class Logits(NamedTuple):
    """Not yet computed: a model's vocabulary matrix, and hidden states quantized for it."""

    packed: PackedMatrix
    softcap: float
    codes: np.ndarray
    terms: np.ndarray

    def compute(
        self, blocks: range, first_row: int, sink: int, out: np.ndarray, scratch: Scratch
    ) -> None:
        end = first_row + len(out) + linear.SPARE_ROWS
        codes = self.codes[first_row:]
        terms = self.terms[:, first_row:end].copy()
        self.packed.multiply(codes, terms, blocks, scratch, sink, out, softcap=self.softcap)

    def compute_slice(self, block: int, first_row: int, out: np.ndarray, scratch: Scratch) -> None:
        """Fill `out` with the logits of one slice of the vocabulary, from that block."""
        blocks = range(block, block + _SLICE_BLOCKS)
        if blocks.stop > self.packed.blocks:  # past the vocabulary's end
            out[:] = LOWEST
        self.compute(blocks, first_row, linear.LOGITS, out, scratch)


def _log_sum_exp(maxima: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Join the lanes of a running softmax, in float64."""
    top = maxima.max(axis=-1, keepdims=True).astype(np.float64)
    total = (sums * np.exp(maxima - top)).sum(axis=-1)
    return np.asarray(top[..., 0] + np.log(total))


def nll(team: Team, logits: Logits, targets: np.ndarray) -> np.ndarray:
    state = team.scratch.get("product", len(targets), BLOCK)
    maxima = state[:, linear.MAXIMA : linear.MAXIMA + LANES]
    sums = state[:, linear.SUMS : linear.SUMS + LANES]
    maxima[:] = LOWEST
    sums[:] = 0
    state.view(np.int32)[:, linear.TARGET] = targets
    blocks = range(logits.packed.blocks)

    def run(start: int, stop: int, scratch: Scratch) -> None:
        logits.compute(blocks, start, linear.LOG_SUM_EXP, state[start:stop], scratch)

    team.split(len(targets), len(targets) * logits.packed.size, run)
    return np.asarray(_log_sum_exp(maxima, sums) - state[:, linear.TARGET_LOGIT])


def top_tokens(team: Team, logits: Logits, targets: np.ndarray) -> np.ndarray:
    top_ids = np.zeros(len(targets))
    top_logits = np.full(len(targets), -np.inf)
    target_logits = np.zeros(len(targets))

    def fold_slice(rows: np.ndarray, block: int, scratch: Scratch) -> None:
        out = scratch.get("base logits", len(rows), _SLICE_WIDTH)
        logits.compute_slice(block, rows[0], out, scratch)
        best_columns = out.argmax(axis=1)
        best = out[np.arange(len(rows)), best_columns]
        is_higher = best > top_logits[rows]
        top_logits[rows[is_higher]] = best[is_higher]
        top_ids[rows[is_higher]] = block * BLOCK + best_columns[is_higher]
        columns = targets[rows] - block * BLOCK
        hits = np.flatnonzero((columns >= 0) & (columns < _SLICE_WIDTH))
        target_logits[rows[hits]] = out[hits, columns[hits]]

    def run(start: int, stop: int, scratch: Scratch) -> None:
        for first in range(start, stop, _SLICE_ROWS):
            rows = np.arange(first, min(first + _SLICE_ROWS, stop))
            for block in range(0, logits.packed.blocks, _SLICE_BLOCKS):
                fold_slice(rows, block, scratch)

    team.split(len(targets), len(targets) * logits.packed.size, run)
    return np.stack([top_ids, top_logits - target_logits], axis=1)


def compare(team: Team, models: Sequence[Logits], targets: np.ndarray) -> np.ndarray:
    comparison = _Comparison(models, targets)
    multiplications = len(targets) * len(models) * models[0].packed.size
    team.split(len(targets), multiplications, comparison.fold_rows)
    return comparison.measures()


class _Comparison:
    """Folds in the logits of the base model and of each candidate, a slice at a time."""

    def __init__(self, models: Sequence[Logits], targets: np.ndarray) -> None:
        self._models = models
        self._targets = targets
        self._target_logits = np.zeros((len(models), len(targets)))
        # [candidate, row, side, field, lane]. The first field is the largest logit so far.
        shape = (len(models) - 1, len(targets), 2, divergence.FIELDS, LANES)
        self._states = np.zeros(shape, np.float32)
        self._states[:, :, :, 0] = LOWEST

    def fold_rows(self, start: int, stop: int, scratch: Scratch) -> None:
        for first in range(start, stop, _SLICE_ROWS):
            rows = slice(first, min(first + _SLICE_ROWS, stop))
            for block in range(0, self._models[0].packed.blocks, _SLICE_BLOCKS):
                self._fold_slice(rows, block, scratch)

    def _fold_slice(self, rows: slice, block: int, scratch: Scratch) -> None:
        columns = self._targets[rows] - block * BLOCK
        hits = np.flatnonzero((columns >= 0) & (columns < _SLICE_WIDTH))

        def compute(model: int, buffer: str) -> np.ndarray:
            out = scratch.get(buffer, len(columns), _SLICE_WIDTH)
            self._models[model].compute_slice(block, rows.start, out, scratch)
            self._target_logits[model, rows.start + hits] = out[hits, columns[hits]]
            return out

        base = compute(0, "base logits")
        for model, states in enumerate(self._states, start=1):
            candidate = compute(model, "candidate logits")
            state = states[rows].reshape(len(columns), -1)
            divergence.fold_logits(base, candidate, block * BLOCK, state)

    def measures(self) -> np.ndarray:
        # Each is [candidate, row, side, lane].
        tops, top_columns, masses, excess = np.moveaxis(self._states, 3, 0)
        totals = _log_sum_exp(tops, masses)
        base_totals = totals[:, :, _BASE]
        candidate_totals = totals[:, :, _CANDIDATE]
        # The base's logit less the candidate's, averaged under the base's probabilities.
        lane_weights = np.exp(tops[:, :, _BASE] - base_totals[:, :, None])
        mean_excess = (excess[:, :, _BASE] * lane_weights).sum(axis=-1)
        best_lanes = tops.argmax(axis=-1, keepdims=True)
        best_tokens = np.take_along_axis(top_columns, best_lanes, axis=-1)[..., 0]

        measures = np.zeros((len(self._models), len(self._targets), 3))
        measures[:, :, NLL] = np.vstack([base_totals[:1], candidate_totals]) - self._target_logits
        measures[1:, :, KL] = np.maximum(mean_excess - base_totals + candidate_totals, 0)
        measures[0, :, SAME_TOP] = 1
        measures[1:, :, SAME_TOP] = best_tokens[:, :, _BASE] == best_tokens[:, :, _CANDIDATE]
        return np.ascontiguousarray(measures.swapaxes(0, 1))
