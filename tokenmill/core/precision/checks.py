"""Measure how far an backend's present weights stray from those it had when a check was made."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from tokenmill.core.backends.base import Backend
from tokenmill.core.checkpoint.samples import sample_tokens
from tokenmill.core.inference.pooling import cosines, pool, pooled_positions
from tokenmill.core.inference.scoring import measure_windows
from tokenmill.core.models.batch import Sequences


class Vectors(NamedTuple):
    """All that an embed job's accuracy depends on, besides the model and the rows."""

    pooling: str
    dimensions: int
    max_tokens: int


class Check(ABC):
    THRESHOLDS: ClassVar[dict[str, float]]  # the least of each measure; see docs/numerics.md

    def __init__(self, backend: Backend, texts: Sequences) -> None:
        self.backend = backend
        self.texts = texts
        self._few = self.texts[1::4]
        self.expected = self.run(self.texts)
        self._expected_of_few = self.run(self._few)

    @abstractmethod
    def run(self, texts: Sequences) -> np.ndarray: ...

    @abstractmethod
    def compare(self, found: np.ndarray) -> list[float]:
        """The measures that THRESHOLDS names."""

    def measure(self) -> dict[str, float]:
        values = np.nan_to_num(self.compare(self.run(self.texts)))
        return dict(zip(self.THRESHOLDS, values.tolist(), strict=True))

    def squared_error(self) -> float:
        """A quicker measure, that is good for ranking only."""
        return float(np.square(self.run(self._few) - self._expected_of_few).sum())


class EmbeddingCheck(Check):
    THRESHOLDS: ClassVar = {
        "mean_cosine": 0.9995,
        "worst_cosine": 0.998,
        "mean_centred_cosine": 0.999,
        "worst_centred_cosine": 0.995,
    }

    def __init__(self, backend: Backend, vectors: Vectors) -> None:
        model = backend.models[0]
        self.transformer = model.transformer
        self.pooling = vectors.pooling
        self.dimensions = vectors.dimensions
        self.max_tokens = vectors.max_tokens
        super().__init__(backend, sample_tokens(model, held_out=True, max_tokens=self.max_tokens))

    def run(self, texts: Sequences) -> np.ndarray:
        rows = pooled_positions(texts, self.pooling)
        vectors = pool(self.backend, self.transformer, rows, self.pooling, self.transformer.dense)
        return vectors[:, : self.dimensions].astype(np.float64)

    def compare(self, found: np.ndarray) -> list[float]:
        plain, centred = self._cosines(found, self.expected)
        return [plain.mean(), plain.min(), centred.mean(), centred.min()]

    def accepts_row(self, found: np.ndarray, expected: np.ndarray) -> bool:
        """Whether another row's vector, [1, width], is as close as the worst text's has to be."""
        plain, centred = self._cosines(found[:, : self.dimensions], expected[:, : self.dimensions])
        return bool(
            plain[0] >= self.THRESHOLDS["worst_cosine"]
            and centred[0] >= self.THRESHOLDS["worst_centred_cosine"]
        )

    def _cosines(self, found: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Plain, and after subtracting the texts' mean vector."""
        mean = self.expected.mean(axis=0)
        return cosines(found, expected), cosines(found - mean, expected - mean)


class PerplexityCheck(Check):
    THRESHOLDS: ClassVar = {"likelihood_kept": 0.998}

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend, sample_tokens(backend.models[0], held_out=True))

    def run(self, texts: Sequences) -> np.ndarray:
        windows = texts.tokens.take(np.flatnonzero(texts.lengths > 1))
        return measure_windows(self.backend, windows, windows.lengths - 1).ravel()

    def compare(self, found: np.ndarray) -> list[float]:
        # Small errors raise the expected NLL by half their mean square. The NLL's own mean would
        # need a hundred times the text to show that.
        return [np.exp(-np.square(found - self.expected).mean() / 2)]
