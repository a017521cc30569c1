"""The blocks that architectures share. Each adds its result to the residual stream."""

import math
from typing import NamedTuple

import numpy as np

from tokenmill.core.models.batch import Batch
from tokenmill.core.models.parts import UNLIMITED, Heads, Matrix, Norm, Ops, padded
from tokenmill.core.models.rope import Rope
from tokenmill.core.models.weights import Weights
from tokenmill.core.shapes import HEAD_UNIT, MAX_HEAD
from tokenmill.errors import RequestError

_ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "swish": "silu",
} | {name: name for name in ("gelu", "silu", "relu", "tanh", "identity")}


def activation_named(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise RequestError(f"The model's activation, {name}, is not implemented.")
    return _ACTIVATIONS[name]


def head_size(w: Weights) -> int:
    size = w.count("attention.key_length", w.width // w.count("attention.head_count"), MAX_HEAD)
    if w.count("attention.value_length", size) != size:
        raise RequestError("An attention.value_length other than key_length is not implemented.")
    return size


def rope(w: Weights, base: float, *, local: bool = False, adjacent: bool = False) -> Rope:
    """The model's RoPE. `local` is the unscaled one of its sliding-window layers."""
    base = w.setting("rope.freq_base_swa" if local else "rope.freq_base", float, base)
    return Rope(w, head_size(w), base, scaled=not local, adjacent=adjacent)


def windows(w: Weights, period: int | None = None, global_at: int = -1) -> list[int | None]:
    """Each layer's sliding window. By default, layer `global_at` of every `period` has none."""
    layers = w.count("block_count", limit=1024)
    window = w.setting("attention.sliding_window", int, 0)
    pattern = w.setting("attention.sliding_window_pattern", object, period)
    if isinstance(pattern, int) and pattern > 0:
        pattern = np.arange(layers) % pattern != global_at % pattern
    elif not isinstance(pattern, np.ndarray):
        pattern = np.ones(layers, bool)
    if len(pattern) != layers or window < 0:
        raise RequestError("The model's sliding windows do not fit its layers; convert it again.")
    return [min(window, UNLIMITED) if window and windowed else None for windowed in pattern]


def relative_bias(w: Weights, name: str) -> np.ndarray:
    """T5's learned bias by distance, in buckets that widen up to 128 tokens."""
    table = w.floats(f"{name}.weight", None, w.count("attention.head_count"))
    side, reach = len(table) // 2, 128
    if not 2 <= side <= reach:
        raise RequestError(f"Tensor {name} has an impossible number of buckets.")
    near, distance = side // 2, np.arange(-reach, reach + 1)  # query - key
    size = np.abs(distance)
    far = np.log(np.maximum(size, 1) / near) / math.log(reach / near) * (side - near)
    buckets = np.where(size < near, size, np.minimum(near + (far + 1e-6).astype(int), side - 1))
    return np.asarray(table[buckets + side * (distance < 0)].T)


def _join(
    ops: Ops, x: np.ndarray, matrix: Matrix, norm: Norm | None, residual: np.ndarray
) -> np.ndarray:
    if norm is None:
        return ops.linear(x, matrix, add_to=residual)
    return ops.add(residual, ops.norm(ops.linear(x, matrix), norm))


class Attention:
    def __init__(
        self,
        w: Weights,
        layer: int,
        causal: bool,
        *,
        rope: Rope | None = None,
        window: int | None = None,
        scale: float | None = None,
        bias: np.ndarray | None = None,
        head_norms: bool = False,
        sinks: bool = False,
        post_norm: Norm | None = None,
        prefix: str = "blk",
        output: str = "attn_output",
    ) -> None:
        name, size = f"{prefix}.{layer}", head_size(w)
        count = w.count("attention.head_count", limit=1024)
        kv_count = w.count("attention.head_count_kv", count, limit=count)
        if count % kv_count:
            raise RequestError("The model's head_count is no multiple of its head_count_kv.")
        behind = UNLIMITED if window is None else window - 1 if causal else window // 2
        scale = w.setting("attention.scale", float, scale or size**-0.5)
        sink_logits = w.floats(f"{name}.attn_sinks.weight", count) if sinks else None
        ahead = 0 if causal else behind
        self.heads = Heads(count, kv_count, size, float(scale), behind, ahead, bias, sink_logits)
        self.rope, self.post_norm = rope, post_norm
        self.last = layer == w.count("block_count") - 1

        plain = np.append(np.arange(size), np.full(padded(size, HEAD_UNIT) - size, -1))
        turned = rope.slots if rope else plain
        slots = np.array([turned] * (count + kv_count) + [plain] * kv_count)
        rows = np.where(slots < 0, -1, slots + size * np.arange(len(slots))[:, None])
        parts = ["qkv"] if w.has(f"{name}.attn_qkv") else ["q", "k", "v"]
        names = [f"{name}.attn_{part}" for part in parts]
        self.qkv = w.linear(names, w.width, len(slots) * size, rows=rows.ravel())
        columns = np.where(plain < 0, -1, plain + size * np.arange(count)[:, None]).ravel()
        self.output = w.linear(
            f"{name}.{output}", count * size, w.width, columns=columns if size % HEAD_UNIT else None
        )
        self.head_norm = None
        if head_norms:
            q, k = (
                np.append(w.floats(f"{name}.attn_{x}_norm.weight", size), 0)[turned] for x in "qk"
            )
            epsilon = float(w.setting("attention.layer_norm_rms_epsilon", float))
            self.head_norm = Norm(
                np.array([q] * count + [k] * kv_count, np.float32), size, epsilon, False
            )

    def __call__(self, ops: Ops, x: np.ndarray, batch: Batch, residual: np.ndarray) -> np.ndarray:
        return self.mix(ops, ops.linear(x, self.qkv), batch, residual)

    def mix(self, ops: Ops, qkv: np.ndarray, batch: Batch, residual: np.ndarray) -> np.ndarray:
        if self.rope:
            ops.rotate(qkv, self.heads, *self.rope.turns(batch), self.head_norm)
        mixed = ops.attend(qkv, self.qkv, self.heads, batch, self.last)
        if self.last and batch.wanted is not None:  # no later layer looks at the other tokens
            mixed = ops.take(mixed, batch.wanted, "mixed")
            residual = ops.take(residual, batch.wanted, "residual")
        return _join(ops, mixed, self.output, self.post_norm, residual)


class FeedForward:
    """Gated if the layer has `ffn_gate`, or if `fused` says that `ffn_up` holds both halves."""

    def __init__(
        self,
        w: Weights,
        name: str,
        activation: str,
        *,
        fused: bool = False,
        post_norm: Norm | None = None,
        expert: tuple[int, int] | None = None,
    ) -> None:
        gate, up, down = (f"{name}.ffn_{x}{'_exps' * bool(expert)}" for x in ("gate", "up", "down"))
        names = [gate, up] if w.has(gate) else [up]
        self.up = w.linear(names, w.width, gated=fused or w.has(gate), expert=expert)
        self.down = w.linear(down, self.up.width, w.width, expert=expert)
        chosen = w.setting("hidden_activation", str, None)
        self.activation = activation_named(chosen) if chosen else activation
        self.post_norm = post_norm

    def __call__(self, ops: Ops, x: np.ndarray, residual: np.ndarray) -> np.ndarray:
        return _join(
            ops, ops.linear(x, self.up, self.activation), self.down, self.post_norm, residual
        )


class Experts:
    """A router picks a few feed-forward blocks for each token, and mixes their results."""

    def __init__(self, w: Weights, name: str, activation: str, *, renormalize: bool) -> None:
        count = w.count("expert_count", limit=1024)
        self.used, self.renormalize = w.count("expert_used_count", limit=count), renormalize
        self.router = w.linear(f"{name}.ffn_gate_inp", w.width, count, exact=True)
        self.experts = [FeedForward(w, name, activation, expert=(e, count)) for e in range(count)]
        self.bias = w.table(f"{name}.ffn_exps_bias", 1) if w.has(f"{name}.ffn_exps_bias") else None

    def __call__(self, ops: Ops, x: np.ndarray, residual: np.ndarray) -> np.ndarray:
        logits = ops.linear(x, self.router)[:, : len(self.experts)].astype(np.float64)
        chosen = np.argsort(-logits, axis=1, kind="stable")[:, : self.used]
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        shares = np.take_along_axis(odds, chosen, axis=1)
        shares /= (shares if self.renormalize else odds).sum(axis=1, keepdims=True)
        x = ops.take(x, np.arange(len(x)), "routed")  # it may be the residual, which changes
        for index, expert in enumerate(self.experts):
            tokens, ranks = np.nonzero(chosen == index)
            if len(tokens):
                hidden = ops.linear(ops.take(x, tokens, "expert"), expert.up, expert.activation)
                ops.add(residual, ops.linear(hidden, expert.down), tokens, shares[tokens, ranks])
        if self.bias:
            ops.lookup(self.bias, np.zeros(len(x), np.int64), add_to=residual)
        return residual


class Layer(NamedTuple):
    attention: Attention
    attention_norm: Norm | None
    feed_forward: FeedForward | Experts
    feed_forward_norm: Norm


def pre_norm_stack(ops: Ops, x: np.ndarray, batch: Batch, layers: list[Layer]) -> np.ndarray:
    for attention, attention_norm, feed_forward, feed_forward_norm in layers:
        x = attention(ops, ops.norm(x, attention_norm) if attention_norm else x, batch, residual=x)
        x = feed_forward(ops, ops.norm(x, feed_forward_norm), residual=x)
    return x


def post_norm_stack(
    ops: Ops, x: np.ndarray, qkv: np.ndarray, batch: Batch, layers: list[Layer]
) -> np.ndarray:
    """`qkv` is the first layer's."""
    for depth, (attention, attention_norm, feed_forward, feed_forward_norm) in enumerate(layers):
        assert attention_norm
        qkv = ops.linear(x, attention.qkv) if depth else qkv
        x = ops.norm(attention.mix(ops, qkv, batch, residual=x), attention_norm)
        x = ops.norm(feed_forward(ops, x, residual=x), feed_forward_norm)
    return x
