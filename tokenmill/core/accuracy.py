"""Resolve `auto`: keep 8-bit arithmetic only where built-in texts show that it is accurate."""

import json
from dataclasses import asdict

import numpy as np

from tokenmill.core import cache
from tokenmill.core.arithmetic import ARITHMETIC_VERSION, Arithmetic
from tokenmill.core.engine import Engine, load_weights
from tokenmill.core.kernels import target
from tokenmill.core.kernels.compiler import build_identity
from tokenmill.core.model_file import ModelFile
from tokenmill.core.models.blocks import Experts
from tokenmill.core.models.parts import Matrix
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.pooling import cosines, pool, pooled_positions
from tokenmill.core.samples import sample_tokens

# The least that each measure may be. docs/precision.md gives the reasons.
THRESHOLDS = {
    "mean_cosine": 0.9995,
    "worst_cosine": 0.998,
    "mean_centred_cosine": 0.999,
    "worst_centred_cosine": 0.995,
}
_DEPTH_BANDS = 3
_MOST_KEPT_HIGH = 0.8  # of the weights; beyond it, mixing gains too little


def choose_arithmetic(model: ModelFile, pooling: str, threads: int) -> Arithmetic:
    if not target.BYTES_ARE_FASTER:
        return Arithmetic("high")
    pooling = "mean" if pooling == "none" else pooling
    key = (model.sha256, pooling, ARITHMETIC_VERSION, build_identity(), THRESHOLDS)
    stored = cache.fetch_bytes(
        "accuracy",
        key,
        model.label,
        lambda: json.dumps(asdict(_search(model, pooling, threads))).encode(),
    )
    chosen = json.loads(stored)
    return Arithmetic(chosen["precision"], tuple(chosen["kept_high"]), chosen["accuracy"])


def _search(model: ModelFile, pooling: str, threads: int) -> Arithmetic:
    transformer, engine = model.transformer, Engine([model], [Arithmetic("high")], threads)
    high, fast = dict(engine.packed), load_weights(model, Arithmetic("fast"))
    texts = [
        pooled_positions(tokens.ids, pooling) for tokens in sample_tokens(model, held_out=True)
    ]

    def embed(rounded: list[Matrix], every: int = 1) -> np.ndarray:
        engine.packed |= high | {matrix: fast[matrix] for matrix in rounded}
        return pool(engine, transformer, texts[::every], pooling, transformer.dense).astype(
            np.float64
        )

    expected = embed([])
    mean = expected.mean(axis=0)

    def measure(rounded: list[Matrix]) -> tuple[bool, dict[str, float]]:
        vectors = embed(rounded)
        plain, centred = cosines(vectors, expected), cosines(vectors - mean, expected - mean)
        values = np.nan_to_num([plain.mean(), plain.min(), centred.mean(), centred.min()])
        accuracy = dict(zip(THRESHOLDS, values.tolist(), strict=True))
        return all(accuracy[name] >= least for name, least in THRESHOLDS.items()), accuracy

    passed, at_fast = measure(transformer.matrices)
    if passed:
        return Arithmetic("fast", (), at_fast)
    if not engine.streamed:  # on a large model the search would take many minutes

        def error_for_speed(group: list[Matrix]) -> float:
            return float(np.square(embed(group, 3) - expected[::3]).sum() / _size(group))

        groups = sorted(_groups(transformer), key=error_for_speed)
        everything = [matrix for group in groups for matrix in group]
        best, passing, failing = None, 0, len(groups)
        while failing - passing > 1:  # the most groups that can be rounded
            count = (passing + failing) // 2
            rounded = [matrix for group in groups[:count] for matrix in group]
            passed, accuracy = measure(rounded)
            passing, failing = (count, failing) if passed else (passing, count)
            if passed and _size(everything[len(rounded) :]) <= _MOST_KEPT_HIGH * _size(everything):
                best = Arithmetic(
                    "mixed", tuple(sorted(m.name for m in everything[len(rounded) :])), accuracy
                )
        if best:
            return best
    return Arithmetic("high", (), at_fast)


def _size(matrices: list[Matrix]) -> int:
    return sum(matrix.size for matrix in matrices)


def _groups(model: Transformer) -> list[list[Matrix]]:
    """Matrices by their role, and by whether they come early, midway or late."""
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
    return list(groups.values())
