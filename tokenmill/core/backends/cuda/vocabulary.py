"""Reduce the vocabulary product to a few numbers for each token."""

from collections.abc import Iterator, Sequence

import numpy as np

from tokenmill.core.backends.cuda.kernels.linear import Operand
from tokenmill.core.backends.cuda.kernels.logits import (
    EXCESS,
    FIELDS,
    TOP,
    TOP_COLUMN,
    TOTAL,
    compute_logits,
    fold_logits,
)
from tokenmill.core.backends.cuda.packing import PackedMatrix
from tokenmill.core.backends.cuda.runtime import Array, Runtime
from tokenmill.core.models.ops import KL, NLL, SAME_TOP


class Logits:
    """One model's, for some hidden states. They exist one panel at a time."""

    def __init__(
        self, runtime: Runtime, x: Operand, packed: PackedMatrix, softcap: float, targets: Array
    ) -> None:
        self.runtime = runtime
        self.rows = len(targets)
        self._x = x
        self._packed = packed
        self._softcap = softcap
        self._targets = targets
        self._target_logits = runtime.empty((self.rows,), np.float32)

    def panels(self, reduced: bool) -> Iterator[tuple[int, Array]]:
        """Each panel's first column, and what `compute_logits` gives."""
        vocabulary = self._packed.matrix.width
        for panel in self._packed.panels():
            logits = compute_logits(
                self.runtime, self._x, panel, vocabulary, self._softcap,
                self._targets, self._target_logits, reduced,
            )  # fmt: skip
            yield panel.first, logits

    def of_targets(self) -> np.ndarray:
        """Once all panels have been computed."""
        return self.runtime.download(self._target_logits)


class _Softmax:
    """A running softmax for each row."""

    def __init__(self, logits: Logits) -> None:
        self._runtime = logits.runtime
        self._state = logits.runtime.zeros((logits.rows, FIELDS), np.float32)

    def fold(self, logits: Array, first: int, others: Array | None = None) -> None:
        self._state = fold_logits(self._runtime, self._state, logits, first, others)

    def fields(self) -> np.ndarray:
        """[field, row]"""
        return self._runtime.download(self._state).T.astype(np.float64)


def _log_sum_exp(fields: np.ndarray) -> np.ndarray:
    return fields[TOP] + np.log(fields[TOTAL])


def nll(logits: Logits) -> np.ndarray:
    softmax = _Softmax(logits)
    for first, by_tile in logits.panels(reduced=True):
        softmax.fold(by_tile, first)
    return _log_sum_exp(softmax.fields()) - logits.of_targets()


def top_tokens(logits: Logits) -> np.ndarray:
    softmax = _Softmax(logits)
    for first, panel in logits.panels(reduced=False):
        softmax.fold(panel, first)
    fields = softmax.fields()
    return np.stack([fields[TOP_COLUMN], fields[TOP] - logits.of_targets()], axis=1)


def compare(models: Sequence[Logits]) -> np.ndarray:
    own = [_Softmax(logits) for logits in models]
    # The first model's again, weighing how far its logits exceed each model's.
    against = [_Softmax(logits) for logits in models]
    for panels in zip(*(logits.panels(reduced=False) for logits in models), strict=True):
        first, base_logits = panels[0]
        for model, (_, logits) in enumerate(panels):
            own[model].fold(logits, first)
            if model > 0:
                against[model].fold(base_logits, first, others=logits)

    base = own[0].fields()
    measures = np.zeros((models[0].rows, len(models), 3))
    for model, logits in enumerate(models):
        fields = own[model].fields()
        mean_excess = against[model].fields()[EXCESS] / base[TOTAL]
        divergence = mean_excess - _log_sum_exp(base) + _log_sum_exp(fields)
        measures[:, model, NLL] = _log_sum_exp(fields) - logits.of_targets()
        measures[:, model, KL] = np.maximum(divergence, 0)
        measures[:, model, SAME_TOP] = fields[TOP_COLUMN] == base[TOP_COLUMN]
    return measures
