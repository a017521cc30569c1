"""The blocks that architectures share. Each adds its result to the residual stream."""

import math
from typing import NamedTuple

import numpy as np

from tokenmill.core.models.batch import Batch
from tokenmill.core.models.ops import Activations, Ops
from tokenmill.core.models.parts import UNLIMITED, Expert, Heads, Matrix, Mixture, Norm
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
_BIAS_REACH = 128


def activation_named(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise RequestError(f"The model's activation, {name}, is not implemented.")
    return _ACTIVATIONS[name]


def head_size(w: Weights) -> int:
    size = w.count("attention.key_length", w.width // w.count("attention.head_count"), MAX_HEAD)
    if w.count("attention.value_length", size) != size:
        raise RequestError("An attention.value_length other than key_length is not implemented.")
    return size


def rope(
    w: Weights,
    base: float,
    *,
    local: bool = False,
    adjacent: bool = False,
    yarn_truncate: bool = True,
) -> Rope:
    """The model's RoPE. `local` is the unscaled one of its sliding-window layers."""
    base = w.setting("rope.freq_base_swa" if local else "rope.freq_base", float, base)
    return Rope(
        w, head_size(w), base, scaled=not local, adjacent=adjacent, yarn_truncate=yarn_truncate
    )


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
    per_side = len(table) // 2
    if not 2 <= per_side <= _BIAS_REACH:
        raise RequestError(f"Tensor {name} has an impossible number of buckets.")
    offsets = np.arange(-_BIAS_REACH, _BIAS_REACH + 1)  # query - key
    distances = np.abs(offsets)
    near = per_side // 2  # each smaller distance has a bucket of its own
    log_fraction = np.log(np.maximum(distances, 1) / near) / math.log(_BIAS_REACH / near)
    far_buckets = near + (log_fraction * (per_side - near) + 1e-6).astype(int)
    buckets = np.where(distances < near, distances, np.minimum(far_buckets, per_side - 1))
    buckets[offsets < 0] += per_side
    return np.asarray(table[buckets].T)


def _add_to_residual(
    ops: Ops[Activations], x: Activations, matrix: Matrix, norm: Norm | None, residual: Activations
) -> Activations:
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
        name = f"{prefix}.{layer}"
        self.heads = _heads(w, name, causal, window, scale, bias, sinks)
        self.rope = rope
        self.post_norm = post_norm
        self.is_last = layer == w.count("block_count") - 1

        # A padded head has slots. These say which of the head's channels each one holds.
        size = self.heads.size
        value_slots = np.append(np.arange(size), np.full(self.heads.width - size, -1))
        key_slots = rope.slots if rope else value_slots
        queries_and_keys = self.heads.count + self.heads.kv_count
        slots = [key_slots] * queries_and_keys + [value_slots] * self.heads.kv_count
        parts = ["qkv"] if w.has(f"{name}.attn_qkv") else ["q", "k", "v"]
        names = [f"{name}.attn_{part}" for part in parts]
        self.qkv = w.linear(names, w.width, len(slots) * size, rows=_channels(slots, size))

        columns = None
        if size % HEAD_UNIT:
            columns = _channels([value_slots] * self.heads.count, size)
        inputs = self.heads.count * size
        self.output = w.linear(f"{name}.{output}", inputs, w.width, columns=columns)
        self.head_norm = _head_norm(w, name, self.heads, key_slots) if head_norms else None

    def __call__(
        self, ops: Ops[Activations], x: Activations, batch: Batch, residual: Activations
    ) -> Activations:
        return self.mix(ops, ops.linear(x, self.qkv), batch, residual)

    def mix(
        self, ops: Ops[Activations], qkv: Activations, batch: Batch, residual: Activations
    ) -> Activations:
        if self.rope:
            table, rows = self.rope.table_and_rows(batch)
            qkv = ops.rope(qkv, self.heads, table, rows, self.head_norm)
        # After the last layer, nothing looks at the tokens that are not wanted.
        mixed = ops.attend(qkv, self.qkv, self.heads, batch, wanted_only=self.is_last)
        if self.is_last and batch.wanted is not None:
            residual = ops.take(residual, batch.wanted)
        return _add_to_residual(ops, mixed, self.output, self.post_norm, residual)


def _heads(
    w: Weights,
    name: str,
    causal: bool,
    window: int | None,
    scale: float | None,
    bias: np.ndarray | None,
    has_sinks: bool,
) -> Heads:
    size = head_size(w)
    count = w.count("attention.head_count", limit=1024)
    kv_count = w.count("attention.head_count_kv", count, limit=count)
    if count % kv_count:
        raise RequestError("The model's head_count is no multiple of its head_count_kv.")
    if window is None:
        behind = UNLIMITED
    elif causal:
        behind = window - 1
    else:
        behind = window // 2
    ahead = 0 if causal else behind
    stored_scale = w.setting("attention.scale", float, scale or size**-0.5)
    sinks = w.floats(f"{name}.attn_sinks.weight", count) if has_sinks else None
    return Heads(count, kv_count, size, float(stored_scale), behind, ahead, bias, sinks)


def _channels(slots_of_heads: list[np.ndarray], size: int) -> np.ndarray:
    """For each slot of each head, its channel among all the heads', or -1."""
    slots = np.array(slots_of_heads)
    first_channels = size * np.arange(len(slots))[:, None]
    return np.where(slots < 0, -1, first_channels + slots).ravel()


def _head_norm(w: Weights, name: str, heads: Heads, slots: np.ndarray) -> Norm:
    """Its `affine` holds a weight for each slot of each query head and key head."""
    of_queries = np.append(w.floats(f"{name}.attn_q_norm.weight", heads.size), 0)[slots]
    of_keys = np.append(w.floats(f"{name}.attn_k_norm.weight", heads.size), 0)[slots]
    weights = np.array([of_queries] * heads.count + [of_keys] * heads.kv_count, np.float32)
    epsilon = float(w.setting("attention.layer_norm_rms_epsilon", float))
    return Norm(weights, heads.size, epsilon, centre=False)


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
        suffix = "_exps" if expert else ""
        gate = f"{name}.ffn_gate{suffix}"
        up = f"{name}.ffn_up{suffix}"
        down = f"{name}.ffn_down{suffix}"
        names = [gate, up] if w.has(gate) else [up]
        self.up = w.linear(names, w.width, gated=fused or w.has(gate), expert=expert)
        self.down = w.linear(down, self.up.width, w.width, expert=expert)
        chosen = w.setting("hidden_activation", str, None)
        self.activation = activation_named(chosen) if chosen else activation
        self.post_norm = post_norm
        # Seen as a mixture, it has one expert, which every token uses.
        self.experts: tuple[Expert, ...] = (Expert(self.up, self.activation, self.down),)
        self.used = 1

    def __call__(self, ops: Ops[Activations], x: Activations, residual: Activations) -> Activations:
        hidden = ops.linear(x, self.up, self.activation)
        return _add_to_residual(ops, hidden, self.down, self.post_norm, residual)


class Experts:
    """A router picks a few feed-forward blocks for each token, and mixes their results."""

    def __init__(self, w: Weights, name: str, activation: str, *, renormalize: bool) -> None:
        count = w.count("expert_count", limit=1024)
        self.used = w.count("expert_used_count", limit=count)
        router = w.linear(f"{name}.ffn_gate_inp", w.width, count, exact=True)
        blocks = [FeedForward(w, name, activation, expert=(index, count)) for index in range(count)]
        self.experts = tuple(block.experts[0] for block in blocks)
        bias_name = f"{name}.ffn_exps_bias"
        bias = w.table(bias_name, 1) if w.has(bias_name) else None
        self._mixture = Mixture(router, self.experts, self.used, renormalize, bias)

    def __call__(self, ops: Ops[Activations], x: Activations, residual: Activations) -> Activations:
        return ops.experts(x, self._mixture, add_to=residual)


class Layer(NamedTuple):
    attention: Attention
    attention_norm: Norm | None
    feed_forward: FeedForward | Experts
    feed_forward_norm: Norm


def pre_norm_stack(
    ops: Ops[Activations], x: Activations, batch: Batch, layers: list[Layer]
) -> Activations:
    for layer in layers:
        normed = ops.norm(x, layer.attention_norm) if layer.attention_norm else x
        x = layer.attention(ops, normed, batch, residual=x)
        normed = ops.norm(x, layer.feed_forward_norm)
        x = layer.feed_forward(ops, normed, residual=x)
    return x


def post_norm_stack(
    ops: Ops[Activations], x: Activations, qkv: Activations, batch: Batch, layers: list[Layer]
) -> Activations:
    """`qkv` is the first layer's."""
    for depth, layer in enumerate(layers):
        assert layer.attention_norm
        if depth > 0:
            qkv = ops.linear(x, layer.attention.qkv)
        x = layer.attention.mix(ops, qkv, batch, residual=x)
        x = ops.norm(x, layer.attention_norm)
        x = layer.feed_forward(ops, x, residual=x)
        x = ops.norm(x, layer.feed_forward_norm)
    return x
