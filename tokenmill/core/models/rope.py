"""Rotary position embeddings and their scalings, as tables of cosines and sines."""

import math

import numpy as np

from tokenmill.core.models.batch import Batch
from tokenmill.core.models.parts import padded
from tokenmill.core.models.weights import Weights
from tokenmill.core.shapes import HEAD_UNIT
from tokenmill.errors import RequestError


class Rope:
    def __init__(
        self, w: Weights, head: int, base: float, scaled: bool, adjacent: bool, yarn_truncate: bool
    ) -> None:
        self._yarn_truncate = yarn_truncate  # where the file does not say
        rotated = w.count("rope.dimension_count", head, limit=head)
        if rotated % 2 or base <= 1:
            raise RequestError("The model's RoPE settings are impossible; convert it again.")
        self.width = padded(head, HEAD_UNIT)
        self.slots = _slots(head, rotated, self.width, adjacent)
        self.amplitude = 1.0
        self.short_limit = math.inf  # a longer sequence uses LongRoPE's second set of frequencies
        # Float32, as the original models compute their angles.
        frequencies = 1 / (base ** (np.arange(0, rotated, 2) / rotated)).astype(np.float32)
        self.frequencies = self._scale(w, frequencies, base) if scaled else [frequencies]
        self._table = np.empty((0, self.width), np.float32)

    def _scale(self, w: Weights, frequencies: np.ndarray, base: float) -> list[np.ndarray]:
        """One set of frequencies, or LongRoPE's sets for short and for long sequences."""
        kind = w.setting("rope.scaling.type", str, "linear")
        older_factor = w.setting("rope.scale_linear", float, 1)
        factor = w.setting("rope.scaling.factor", float, older_factor) or 1
        original = w.count("rope.scaling.original_context_length", w.count("context_length"))
        self.amplitude = w.setting("rope.scaling.attn_factor", float, 1.0)
        if w.has("rope_factors_long"):
            self.short_limit = original
            names = ("rope_factors_short.weight", "rope_factors_long.weight")
            return [frequencies / w.floats(name, len(frequencies)) for name in names]
        if w.has("rope_freqs"):
            frequencies = frequencies / w.floats("rope_freqs.weight", len(frequencies))
        if kind == "none" and factor > 0:
            return [frequencies]
        if kind == "linear" and factor > 0:
            return [frequencies / np.float32(factor)]

        beta_fast = w.setting("rope.scaling.yarn_beta_fast", float, 32) or 32
        beta_slow = w.setting("rope.scaling.yarn_beta_slow", float, 1) or 1
        if kind != "yarn" or min(factor, beta_fast, beta_slow) < 0:
            raise RequestError(
                f"RoPE scaling of type {kind} and factor {factor} is not implemented."
            )
        pairs = len(frequencies)

        def pair_that_turns(times: float) -> float:
            """Within the original context."""
            return pairs * math.log(original / (2 * math.pi * times)) / math.log(base)

        low = pair_that_turns(beta_fast)
        high = pair_that_turns(beta_slow)
        if w.setting("rope.scaling.yarn_truncate", bool, self._yarn_truncate):
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        high = min(high, 2 * pairs - 1)
        ramp = np.clip((np.arange(pairs) - low) / max(high - low, 1e-3), 0, 1)
        usual_amplitude = 1 + 0.1 * math.log(max(factor, 1))
        self.amplitude *= w.setting("rope.scaling.yarn_attn_factor", float, usual_amplitude)
        return [(frequencies * (1 - ramp + ramp / factor)).astype(np.float32)]

    def table_and_rows(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """A table [row, (cosines, sines)] that grows with need, and each token's row in it."""
        sets = len(self.frequencies)
        table = self._table  # read once, since another thread may replace it
        if len(table) < batch.longest * sets:
            table = self._make_table(padded(batch.longest, 512))
            self._table = table
        if sets == 1:
            return table, batch.positions
        chosen_sets = np.where(batch.lengths > self.short_limit, 1, 0)
        return table, sets * batch.positions + chosen_sets.repeat(batch.lengths)

    def _make_table(self, length: int) -> np.ndarray:
        """It has a row for each position and set of frequencies."""
        positions = np.arange(length, dtype=np.float32)
        angles = (positions[:, None, None] * np.array(self.frequencies)).astype(np.float64)
        pairs = angles.shape[2]
        angles = angles.reshape(-1, pairs)
        cosines = np.ones((len(angles), self.width // 2), np.float32)
        sines = np.zeros_like(cosines)
        cosines[:, :pairs] = self.amplitude * np.cos(angles)
        sines[:, :pairs] = self.amplitude * np.sin(angles)
        return np.hstack([cosines, sines])


def _slots(head: int, rotated: int, width: int, adjacent: bool) -> np.ndarray:
    """The head's channel in each slot of the padded head, where pairs lie half a head apart."""
    pairs = rotated // 2
    channels = np.arange(rotated)
    slots = np.full(width, -1)
    slots[:pairs] = channels[::2] if adjacent else channels[:pairs]
    slots[width // 2 : width // 2 + pairs] = channels[1::2] if adjacent else channels[pairs:]
    free = np.flatnonzero(slots < 0)
    slots[free[: head - rotated]] = np.arange(rotated, head)
    return slots
