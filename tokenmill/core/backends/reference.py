"""The float64 back end: slow and plain. It says what each operation means, and tests the others."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tokenmill.core.arithmetic import Bits
from tokenmill.core.backends.base import Backend, Result, Work
from tokenmill.core.gguf_file import Tensor
from tokenmill.core.models.batch import Batch, Sequences
from tokenmill.core.models.ops import KL, NLL, SAME_TOP
from tokenmill.core.models.parts import Heads, InputEmbedding, LanguageHead, Matrix, Mixture, Norm
from tokenmill.core.shapes import BLOCK


@dataclass(frozen=True)
class Opaque:
    """Activations that offer nothing of NumPy's, so a model that looks inside them fails."""

    values: np.ndarray  # [token, padded width]


def _padded(values: np.ndarray) -> Opaque:
    return Opaque(np.pad(values, ((0, 0), (0, -values.shape[1] % BLOCK))))


def _by_sequence(x: Opaque, batch: Batch) -> list[np.ndarray]:
    return [x.values[start:stop] for start, stop in batch.bounds]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "silu": lambda x: x * _sigmoid(x),
    "clamped_silu": lambda x: np.minimum(x, 7) * _sigmoid(1.702 * np.minimum(x, 7)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
}


class ReferenceOps:
    def lookup(
        self, tables: Sequence[Tensor], rows: Sequence[np.ndarray], scale: float = 1.0
    ) -> Opaque:
        found = [table.floats(picks) for table, picks in zip(tables, rows, strict=True)]
        return _padded(scale * np.array(found, np.float64).sum(axis=0))

    def project_input(
        self, embedding: InputEmbedding, rows: Sequence[np.ndarray]
    ) -> tuple[Opaque, Opaque]:
        x = self.norm(self.lookup(embedding.tables, rows), embedding.norm)
        return x, self.linear(x, embedding.matrix)

    def linear(
        self, x: Opaque, matrix: Matrix, activation: str = "identity", add_to: Opaque | None = None
    ) -> Opaque:
        stacked = np.vstack([tensor.floats() for tensor in matrix.tensors])
        weights = np.pad(stacked, ((0, 1), (0, BLOCK)))[matrix.rows]  # index -1 finds zeros
        columns = np.arange(matrix.inputs) if matrix.columns is None else matrix.columns
        y = x.values @ weights[:, columns].T + matrix.bias
        if matrix.gated:
            gates, values = y.reshape(len(y), -1, 2, BLOCK // 2).transpose(2, 0, 1, 3)
            if activation == "clamped_silu":
                values = values.clip(-7, 7) + 1
            y = (ACTIVATIONS[activation](gates) * values).reshape(len(y), -1)
        else:
            y = ACTIVATIONS[activation](y)
        return Opaque(y) if add_to is None else self.add(add_to, Opaque(y))

    def norm(self, x: Opaque, norm: Norm) -> Opaque:
        values = x.values[:, : norm.width]
        if norm.centre:
            values = values - values.mean(axis=1, keepdims=True)
        variance = np.square(values).mean(axis=1, keepdims=True)
        weight, bias = norm.affine[:, : norm.width]
        return _padded(values / np.sqrt(variance + norm.epsilon) * weight + bias)

    def rope(
        self, qkv: Opaque, heads: Heads, table: np.ndarray, rows: np.ndarray, norm: Norm | None
    ) -> Opaque:
        end_of_keys = (heads.count + heads.kv_count) * heads.width
        x = qkv.values[:, :end_of_keys].reshape(len(rows), -1, heads.width)  # [token, head, slot]
        if norm:
            variance = np.square(x).sum(axis=2, keepdims=True) / heads.size
            x = x / np.sqrt(variance + norm.epsilon) * norm.affine
        cos, sin = np.split(table[rows][:, None], 2, axis=2)
        first, second = np.split(x, 2, axis=2)
        rotated = np.concatenate([first * cos - second * sin, first * sin + second * cos], axis=2)
        return Opaque(np.hstack([rotated.reshape(len(rows), -1), qkv.values[:, end_of_keys:]]))

    def attend(
        self, qkv: Opaque, source: Matrix, heads: Heads, batch: Batch, wanted_only: bool
    ) -> Opaque:
        results = []
        for start, length, first, last in batch.spans if wanted_only else batch.whole_spans:
            mixed = self._attend_within(qkv.values[start : start + length], heads)
            results.append(mixed[first:last])
        return _padded(np.vstack(results))

    def _attend_within(self, qkv: np.ndarray, heads: Heads) -> np.ndarray:
        by_head = qkv.reshape(len(qkv), -1, heads.width).swapaxes(0, 1)  # [head, token, slot]
        ends = np.cumsum([heads.count, heads.kv_count, heads.kv_count])
        queries, keys, values, _ = np.split(by_head, ends)
        group = heads.count // heads.kv_count
        scores = queries @ keys.repeat(group, axis=0).swapaxes(1, 2) * heads.scale
        distance = np.subtract.outer(np.arange(len(qkv)), np.arange(len(qkv)))  # query - key
        if heads.bias is not None:
            reach = heads.bias.shape[1] // 2
            scores += heads.bias[:, reach + distance.clip(-reach, reach)]
        scores[:, (distance > heads.behind) | (distance < -heads.ahead)] = -np.inf
        log_total = np.logaddexp.reduce(scores, axis=2, keepdims=True)
        if heads.sinks is not None:  # one more key for each head, with a value of zero
            log_total = np.logaddexp(log_total, heads.sinks[:, None, None])
        mixed = np.exp(scores - log_total) @ values.repeat(group, axis=0)
        return mixed.swapaxes(0, 1).reshape(len(qkv), -1)

    def experts(self, x: Opaque, mixture: Mixture, add_to: Opaque) -> Opaque:
        logits = self.to_host(self.linear(x, mixture.router), len(mixture.experts))
        ranks = np.argsort(np.argsort(-logits, axis=1, kind="stable"), axis=1)
        weights = np.exp(_log_softmax(logits)) * (ranks < mixture.used)
        if mixture.renormalize:
            weights /= weights.sum(axis=1, keepdims=True)
        total = add_to.values.copy()
        for index, expert in enumerate(mixture.experts):
            result = self.linear(self.linear(x, expert.up, expert.activation), expert.down)
            total += weights[:, [index]] * result.values
        if mixture.bias:
            total += _padded(mixture.bias.floats()).values
        return Opaque(total)

    def add(self, residual: Opaque, x: Opaque) -> Opaque:
        return Opaque(residual.values + x.values)

    def take(self, x: Opaque, rows: np.ndarray) -> Opaque:
        return Opaque(x.values[rows])

    def copy(self, x: Opaque) -> Opaque:
        return Opaque(x.values.copy())

    def pool(self, x: Opaque, batch: Batch, largest: bool) -> Opaque:
        reduce = np.max if largest else np.mean
        return Opaque(np.array([reduce(values, axis=0) for values in _by_sequence(x, batch)]))

    def to_host(self, x: Opaque, width: int) -> np.ndarray:
        return x.values[:, :width]

    def mean_squares(self, x: Opaque, batch: Batch) -> np.ndarray:
        return np.array([np.square(values).sum(axis=1).mean() for values in _by_sequence(x, batch)])

    def nll(self, hidden: Opaque, head: LanguageHead, targets: np.ndarray) -> np.ndarray:
        return -self._log_probs(hidden, head)[np.arange(len(targets)), targets]

    def top_tokens(self, hidden: Opaque, head: LanguageHead, targets: np.ndarray) -> np.ndarray:
        log_probs = self._log_probs(hidden, head)
        leads = log_probs.max(axis=1) - log_probs[np.arange(len(targets)), targets]
        return np.stack([log_probs.argmax(axis=1), leads], axis=1)

    def compare_logits(
        self, hidden: Sequence[Opaque], heads: Sequence[LanguageHead], targets: np.ndarray
    ) -> np.ndarray:
        base = self._log_probs(hidden[0], heads[0])
        measures = np.zeros((len(targets), len(heads), 3))
        for model, (x, head) in enumerate(zip(hidden, heads, strict=True)):
            log_probs = self._log_probs(x, head)
            measures[:, model, NLL] = self.nll(x, head, targets)
            measures[:, model, KL] = (np.exp(base) * (base - log_probs)).sum(axis=1)
            measures[:, model, SAME_TOP] = log_probs.argmax(axis=1) == base.argmax(axis=1)
        return measures

    def _log_probs(self, hidden: Opaque, head: LanguageHead) -> np.ndarray:
        logits = self.to_host(self.linear(hidden, head.matrix), head.matrix.width)
        if head.softcap:
            logits = head.softcap * np.tanh(logits / head.softcap)
        return _log_softmax(logits)


class ReferenceBackend(Backend):
    """It has one number format, and runs all sequences as one batch."""

    def _map(self, sequences: Sequences, work: Work[Result], bits: Bits) -> list[Result]:
        return [work(ReferenceOps(), Batch(sequences), slice(0, len(sequences)))]
