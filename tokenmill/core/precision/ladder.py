"""Choose each matrix's number format: the cheapest that built-in texts show to be accurate.

A ladder starts with every matrix in the cheapest format. Each rung gives one group of matrices
more bits, those that buy the most accuracy for their time first. `fast` climbs no higher than
8 bits for all, and `auto` goes on to 16.
"""

import json
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import cache as memoize
from typing import NamedTuple

import numpy as np

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.backends import backend_class, open_backend
from tokenmill.core.backends.base import Backend
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.precision.checks import Check, EmbeddingCheck, PerplexityCheck, Vectors
from tokenmill.core.precision.row_limits import with_row_limits
from tokenmill.system import cache

_DEPTH_BANDS = 6
_MOST_KEPT_HIGH = 0.8  # of the weights; beyond it, mixing gains too little
# Leaving narrow codes removes this many times the error, for its time, that leaving 8 bits does.
_WIDENING_WORTH = 3
# Tokens. A longer row gets 16 bits. It would take minutes to check, and most of its time goes to
# attention, which has 16 bits anyway.
_LONGEST_CHECKED = 8192

Names = tuple[str, ...]


def choose_arithmetic(
    model: ModelFile, precision: str, vectors: Vectors | None, device: str, threads: int
) -> Arithmetic:
    """Resolve `auto` or `fast`, for an embed job's vectors or, without any, for perplexity."""
    cheap = backend_class(device).cheap_formats(model)
    if precision == "auto" and not cheap.eight_bits:
        return Arithmetic("high")
    narrow = cheap.narrow
    if vectors:
        vectors = vectors._replace(max_tokens=min(vectors.max_tokens, _LONGEST_CHECKED))
    if vectors and vectors.pooling == "none":  # single tokens' vectors are not checked
        vectors = vectors._replace(pooling="mean")
        narrow = False
    if precision == "fast" and not narrow:
        return Arithmetic("fast")

    def search() -> bytes:
        backend = open_backend(device, [model], [Arithmetic("high")], threads)
        return json.dumps(asdict(_search(backend, precision, vectors, narrow))).encode()

    thresholds = EmbeddingCheck.THRESHOLDS if vectors else PerplexityCheck.THRESHOLDS
    key = (backend_class(device).cache_key(model), precision, vectors, narrow, thresholds)
    stored = cache.fetch_bytes("accuracy", key, model.label, search)
    return Arithmetic.from_dict(json.loads(stored))


def _search(backend: Backend, precision: str, vectors: Vectors | None, narrow: bool) -> Arithmetic:
    if vectors is None:
        return _Ladder(PerplexityCheck(backend), narrow).climb(precision)
    check = EmbeddingCheck(backend, vectors)
    chosen = _Ladder(check, narrow).climb(precision)
    if precision == "auto" and chosen.uses_bytes:
        return with_row_limits(chosen, check)
    return chosen


class _Step(NamedTuple):
    worth: float  # the error that it removes, for each weight that gets slower
    names: Names
    to_sixteen_bits: bool  # and not only from narrow codes to 8 bits


class _Ladder:
    def __init__(self, check: Check, narrow: bool) -> None:
        self._check = check
        self._backend = check.backend
        self._transformer = check.backend.transformers[0]
        matrices = self._transformer.matrices
        self._sizes = {matrix.name: matrix.size for matrix in matrices if not matrix.exact}
        self._narrowed = tuple(self._sizes) if narrow else ()
        # On a large model, a search for the matrices that need 16 bits would take many minutes.
        self._can_mix = not self._backend.is_streaming

    def climb(self, precision: str) -> Arithmetic:
        measure = memoize(self._measured)
        cheapest = measure(Arithmetic("fast", narrowed=self._narrowed))
        if self._passes(cheapest):
            return cheapest

        all_wide = measure(Arithmetic("fast"))
        rungs = []
        if self._passes(all_wide):
            rungs = self._rungs(mix=False)
        elif precision == "auto" and self._can_mix:
            rungs = self._rungs(mix=True)
        first = bisect_left(rungs, True, key=lambda rung: self._passes(measure(rung)))
        if first < len(rungs):
            return measure(rungs[first])
        return all_wide if precision == "fast" else replace(all_wide, precision="high")

    def _passes(self, measured: Arithmetic) -> bool:
        assert measured.accuracy
        thresholds = self._check.THRESHOLDS.items()
        return all(measured.accuracy[name] >= least for name, least in thresholds)

    def _measured(self, arithmetic: Arithmetic) -> Arithmetic:
        self._backend.use([arithmetic])
        return replace(arithmetic, accuracy=self._check.measure())

    def _rungs(self, mix: bool) -> list[Arithmetic]:
        rungs = []
        narrowed = self._narrowed
        kept_high: Names = ()
        for step in sorted(self._steps(mix), key=lambda step: -step.worth):
            narrowed = tuple(name for name in narrowed if name not in step.names)
            if step.to_sixteen_bits:
                kept_high += step.names
            if self._size(kept_high) <= _MOST_KEPT_HIGH * self._size(self._sizes):
                rungs.append(Arithmetic("mixed" if kept_high else "fast", kept_high, narrowed))
        return rungs

    def _steps(self, mix: bool) -> list[_Step]:
        steps = []
        for names in _groups(self._transformer):
            worth = self._error_from(names) / self._size(names)
            if self._narrowed:
                steps.append(_Step(worth * _WIDENING_WORTH, names, to_sixteen_bits=False))
            if mix:
                steps.append(_Step(worth, names, to_sixteen_bits=True))
        return steps

    def _error_from(self, names: Names) -> float:
        """With those matrices in the cheapest format, and all others at 16 bits."""
        others = tuple(name for name in self._sizes if name not in names)
        self._backend.use([Arithmetic("mixed", kept_high=others, narrowed=self._narrowed)])
        return float(np.nan_to_num(self._check.squared_error(), nan=1e30))

    def _size(self, names: Iterable[str]) -> int:
        return sum(self._sizes[name] for name in names)


def _groups(model: Transformer) -> list[Names]:
    """The names of matrices by their role, and by how early they come."""
    groups: dict[tuple[str, int], Names] = {}
    for depth, layer in enumerate(model.layers):
        band = depth * _DEPTH_BANDS // model.depth
        experts = layer.feed_forward.experts
        roles = {
            "qkv": (layer.attention.qkv.name,),
            "attention output": (layer.attention.output.name,),
            "up": tuple(expert.up.name for expert in experts),
            "down": tuple(expert.down.name for expert in experts),
        }
        for role, names in roles.items():
            groups[role, band] = groups.get((role, band), ()) + names
    if model.output:
        groups["vocabulary", 0] = (model.output.name,)
    return list(groups.values())
