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

import numpy as np

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.backends.cpu.backend import CpuBackend
from tokenmill.core.backends.cpu.kernels import target
from tokenmill.core.backends.cpu.keys import model_key
from tokenmill.core.backends.cpu.loading import can_narrow, load_weights
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.models.blocks import Experts
from tokenmill.core.models.parts import Matrix
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.precision.checks import Check, EmbeddingCheck, PerplexityCheck, Vectors
from tokenmill.core.precision.row_limits import with_row_limits
from tokenmill.system import cache
from tokenmill.tasks.settings import EmbedSettings

_DEPTH_BANDS = 6
_MOST_KEPT_HIGH = 0.8  # of the weights; beyond it, mixing gains too little
# Leaving narrow codes removes this many times the error, for its time, that leaving 8 bits does.
_WIDENING_WORTH = 3
# Tokens. A longer row gets 16 bits. It would take minutes to check, and most of its time goes to
# attention, which has 16 bits anyway.
_LONGEST_CHECKED = 8192

Names = tuple[str, ...]


def choose_arithmetic(
    model: ModelFile, precision: str, settings: EmbedSettings | None, threads: int
) -> Arithmetic:
    """Resolve `auto` or `fast`, for an embed job's settings or, without any, for perplexity."""
    if precision == "auto" and not target.BYTES_ARE_FASTER:
        return Arithmetic("high")
    unpooled = settings is not None and settings.pooling == "none"
    narrow = can_narrow(model) and not unpooled  # single tokens' vectors are not checked
    if precision == "fast" and not narrow:
        return Arithmetic("fast")
    vectors = _vectors_to_check(settings) if settings else None

    def search() -> bytes:
        chosen = _search(model, precision, vectors, narrow, threads)
        model.check_unchanged()
        return json.dumps(asdict(chosen)).encode()

    thresholds = (EmbeddingCheck if vectors else PerplexityCheck).THRESHOLDS
    key = model_key(model, precision, vectors, narrow, thresholds)
    return Arithmetic.from_dict(json.loads(cache.fetch_bytes("accuracy", key, model.label, search)))


def _vectors_to_check(settings: EmbedSettings) -> Vectors:
    pooling = "mean" if settings.pooling == "none" else settings.pooling
    return Vectors(pooling, settings.dimensions, min(settings.max_tokens, _LONGEST_CHECKED))


def _search(
    model: ModelFile, precision: str, vectors: Vectors | None, narrow: bool, threads: int
) -> Arithmetic:
    backend = CpuBackend([model], [Arithmetic("high")], threads)
    if vectors is None:
        return _Ladder(model, backend, PerplexityCheck(backend, model), narrow).climb(precision)
    check = EmbeddingCheck(backend, model, vectors)
    chosen = _Ladder(model, backend, check, narrow).climb(precision)
    if precision == "auto" and chosen.uses_bytes:
        return with_row_limits(chosen, model, check, threads)
    return chosen


class _Ladder:
    def __init__(self, model: ModelFile, backend: CpuBackend, check: Check, narrow: bool) -> None:
        self.backend, self.check, self.transformer = backend, check, model.transformer
        self.sizes = {m.name: m.size for m in model.transformer.matrices if not m.exact}
        self.narrowed = tuple(self.sizes) if narrow else ()
        self.high, self.wide = dict(backend.packed), load_weights(model, Arithmetic("fast"))
        self.cheapest = load_weights(model, Arithmetic("fast", narrowed=self.narrowed))

    def climb(self, precision: str) -> Arithmetic:
        measure = memoize(self._measured)
        if self._passes(lowest := measure(Arithmetic("fast", narrowed=self.narrowed))):
            return lowest
        all_wide = measure(Arithmetic("fast"))
        # Where 8 bits will do, 16 are not packed into the job. On a large model, a search for the
        # matrices that need them would take many minutes.
        mix = precision == "auto" and not self._passes(all_wide) and not self.backend.streamed
        rungs = self._rungs(mix) if mix or self._passes(all_wide) else []
        first = bisect_left(rungs, True, key=lambda rung: self._passes(measure(rung)))
        if first < len(rungs):
            return measure(rungs[first])
        return all_wide if precision == "fast" else replace(all_wide, precision="high")

    def _passes(self, measured: Arithmetic) -> bool:
        assert measured.accuracy
        return all(measured.accuracy[k] >= least for k, least in self.check.THRESHOLDS.items())

    def _measured(self, arithmetic: Arithmetic) -> Arithmetic:
        self.backend.packed |= self.wide
        for names, packed in (
            (arithmetic.narrowed, self.cheapest),
            (arithmetic.kept_high, self.high),
        ):
            self.backend.packed |= {m: p for m, p in packed.items() if m.name in names}
        return replace(arithmetic, accuracy=self.check.measure())

    def _rungs(self, mix: bool) -> list[Arithmetic]:
        steps: list[tuple[float, bool, list[str]]] = []  # worth, whether to 16 bits, names
        for group in _groups(self.transformer):
            self.backend.packed |= self.high | {matrix: self.cheapest[matrix] for matrix in group}
            names = [matrix.name for matrix in group]
            worth = float(np.nan_to_num(self.check.squared_error(), nan=1e30)) / self._size(names)
            steps += [(worth * _WIDENING_WORTH, False, names)] if self.narrowed else []
            steps += [(worth, True, names)] if mix else []
        rungs, narrowed, kept = [], self.narrowed, Names()
        for _, to_high, names in sorted(steps, key=lambda step: -step[0]):
            narrowed = tuple(name for name in narrowed if name not in names)
            kept += tuple(names) if to_high else ()
            if self._size(kept) <= _MOST_KEPT_HIGH * self._size(self.sizes):
                rungs.append(Arithmetic("mixed" if kept else "fast", kept, narrowed))
        return rungs

    def _size(self, names: Iterable[str]) -> int:
        return sum(self.sizes[name] for name in names)


def _groups(model: Transformer) -> list[list[Matrix]]:
    """Matrices by their role, and by how early they come."""
    groups: dict[tuple[int, int], list[Matrix]] = {}
    for depth, (attention, _, block, _) in enumerate(model.layers):
        experts = block.experts if isinstance(block, Experts) else [block]
        roles = [
            [attention.qkv],
            [attention.output],
            [e.up for e in experts],
            [e.down for e in experts],
        ]
        for role, matrices in enumerate(roles):
            groups.setdefault((role, depth * _DEPTH_BANDS // model.depth), []).extend(matrices)
    return [*groups.values(), *([[model.output]] if model.output else [])]
