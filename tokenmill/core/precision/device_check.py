"""Before a GPU is trusted, compare its results on a few built-in texts with the CPU's.

The limits lie between what rounding does to real models and what a wrong kernel does. They bound
each text's median token, since rounding alone can change a few tokens' vectors wholly.
"""

import io
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.backends import GPU, open_backend
from tokenmill.core.backends.base import Backend
from tokenmill.core.backends.cuda.devices import is_interpreted
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.checkpoint.samples import sample_tokens
from tokenmill.core.models.batch import Batch, Sequences
from tokenmill.core.models.ops import Activations, Ops
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.ragged import offsets_of
from tokenmill.errors import JobError
from tokenmill.system import cache
from tokenmill.system.code_hash import MODEL_SOURCES, source_hash

# A vector's error is a fraction of the distance between tokens' vectors, and an NLL's is in nats.
LIMITS = {"exact": 0.0005, "high": 0.1, "mixed": 0.5, "fast": 0.5}

_TEXTS = 6
_LONGEST = 160  # tokens: more than one tile of attention
_INTERPRETED_TEXTS = 2
_INTERPRETED_LONGEST = 6


class _Outputs(NamedTuple):
    vectors: np.ndarray  # [token, width]
    means: np.ndarray  # [text, width]
    nlls: np.ndarray  # [token]; zeros for a model that predicts no tokens


def check_device(backend: Backend, device: str) -> None:
    """Raise a JobError if a GPU computes one of its models wrongly."""
    if device != GPU:
        return
    for model in backend.models:
        texts = _texts(model)
        expected = _on_cpu(model, texts, backend.threads)
        if not _is_finite(expected):
            continue  # the model's own fault, which each row reports
        found = _compute(backend, model.transformer, texts)
        if not _is_finite(found):
            raise _wrong(model, "on built-in texts, its results are not finite")
        limit = LIMITS[backend.arithmetic.precision]
        for name, error in _errors(found, expected, texts).items():
            if error > limit:
                raise _wrong(
                    model,
                    f"on built-in texts, its {name} are {error:.2g} from the CPU's, where "
                    f"{backend.arithmetic.precision} allows {limit:g}",
                )
        # The interpreter's sums are NumPy's, whose order depends on the batch.
        if not is_interpreted() and not _is_same_alone(backend, model.transformer, texts, found):
            raise _wrong(model, "a text's result alone is not its result in a batch")


def _wrong(model: ModelFile, sign: str) -> JobError:
    return JobError(
        f"The GPU computes {model.label} wrongly ({sign}); try another --precision, GPU or "
        "driver, or --device cpu."
    )


def _texts(model: ModelFile) -> Sequences:
    """One long and some short. Without their first tokens' results, which need no attention."""
    if is_interpreted():
        texts = sample_tokens(model, True, _INTERPRETED_LONGEST)[:_INTERPRETED_TEXTS]
    else:
        texts = sample_tokens(model, True, _LONGEST)[:_TEXTS]
    return Sequences(texts.tokens, np.minimum(texts.last - 1, 1), texts.last)


def _compute(backend: Backend, transformer: Transformer, texts: Sequences) -> _Outputs:
    def work(ops: Ops[Activations], batch: Batch, part: slice) -> _Outputs:
        x = transformer.forward(ops, batch)
        vectors = ops.to_host(x, transformer.width)
        means = ops.to_host(ops.pool(x, batch, largest=False), transformer.width)
        nlls = np.zeros(len(vectors))
        if transformer.output is not None:
            nlls = ops.nll(x, transformer.language_head, _next_tokens(texts[part]))
        return _Outputs(vectors, means, nlls)

    return _joined(backend.map(texts, work))


def _next_tokens(texts: Sequences) -> np.ndarray:
    """For each position that has a result. A text's last token is followed by its first."""
    targets = []
    for ids, first in zip(texts.tokens.rows(), texts.first, strict=True):
        targets.append(np.roll(ids, -1)[first:])
    return np.concatenate(targets)


def _joined(parts: list[_Outputs]) -> _Outputs:
    return _Outputs(*map(np.concatenate, zip(*parts, strict=True)))


def _on_cpu(model: ModelFile, texts: Sequences, threads: int) -> _Outputs:
    """At `exact`. It is kept in the cache, so one worker on a node computes it, once."""

    def build() -> bytes:
        backend = open_backend("cpu", [model], [Arithmetic("exact")], threads)
        file = io.BytesIO()
        np.savez(file, *_compute(backend, model.transformer, texts))
        return file.getvalue()

    key = (model.sha256, texts.ids.tolist(), source_hash(MODEL_SOURCES))
    stored = cache.fetch_bytes("check", key, model.label, build)
    return _Outputs(*np.load(io.BytesIO(stored)).values())


def _is_finite(outputs: _Outputs) -> bool:
    return all(np.isfinite(values).all() for values in outputs)


def _errors(found: _Outputs, expected: _Outputs, texts: Sequences) -> dict[str, float]:
    # Tokens' vectors can share most of their length, which then says nothing of their errors.
    spread = np.median(_distances(expected.vectors, expected.vectors.mean(axis=0)))
    vector_errors = _distances(found.vectors, expected.vectors) / spread
    mean_errors = _distances(found.means, expected.means) / spread
    return {
        "tokens' vectors": _worst_median(vector_errors, texts),
        "pooled vectors": float(np.median(mean_errors)),
        "NLLs": _worst_median(np.abs(found.nlls - expected.nlls), texts),
    }


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.linalg.norm(a.astype(np.float64) - b, axis=1)


def _worst_median(by_token: np.ndarray, texts: Sequences) -> float:
    bounds = pairwise(offsets_of(texts.last - texts.first))
    return float(np.max([np.median(by_token[start:stop]) for start, stop in bounds]))


def _is_same_alone(
    backend: Backend, transformer: Transformer, texts: Sequences, together: _Outputs
) -> bool:
    alone = [_compute(backend, transformer, texts[row : row + 1]) for row in range(len(texts))]
    return all(map(np.array_equal, _joined(alone), together))
