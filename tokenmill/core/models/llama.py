"""Llama (Touvron et al., 2023), and with it Mistral and Mixtral."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from tokenmill.core.models import blocks
from tokenmill.core.models.batch import Batch
from tokenmill.core.models.blocks import Attention, Experts, FeedForward, Layer
from tokenmill.core.models.conversion.base import DECODER_FIXED
from tokenmill.core.models.conversion.config import sizes
from tokenmill.core.models.conversion.rotary import ROPE_DEFAULTS, RopeConversion
from tokenmill.core.models.conversion.tensors import (
    PlannedTensor,
    StoredTensor,
    unimplemented_tensor,
)
from tokenmill.core.models.ops import Activations, Ops
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.models.weights import Weights


class Llama(Transformer):
    decoder = True
    classifier_pooling = "last"
    adjacent_rope = True  # RoPE pairs adjacent channels, and not a head's two halves
    head_norms = False  # each head of queries and keys is normalised
    fused_gate = False  # `ffn_up` holds the gates too

    def build(self, w: Weights) -> None:
        rope = blocks.rope(w, base=10_000, adjacent=self.adjacent_rope)
        self.layers = []
        for index, window in enumerate(blocks.windows(w)):
            name = f"blk.{index}"
            attention = Attention(
                w, index, self.causal, rope=rope, window=window, head_norms=self.head_norms
            )
            layer = Layer(
                attention=attention,
                attention_norm=w.rms_norm(f"{name}.attn_norm"),
                feed_forward=self.feed_forward(w, name),
                feed_forward_norm=w.rms_norm(f"{name}.ffn_norm"),
            )
            self.layers.append(layer)
        self.output_norm = w.rms_norm("output_norm")

    def feed_forward(self, w: Weights, name: str) -> FeedForward | Experts:
        if w.has(f"{name}.ffn_gate_inp"):  # a router
            return Experts(w, name, "silu", renormalize=True)
        return FeedForward(w, name, "silu", fused=self.fused_gate)

    def forward(self, ops: Ops[Activations], batch: Batch) -> Activations:
        x = ops.lookup([self.tokens], [batch.ids])
        x = blocks.pre_norm_stack(ops, x, batch, self.layers)
        return ops.norm(x, self.output_norm)


# What Llama and the models that vary it have in common.
LLAMA_DEFAULTS = ROPE_DEFAULTS | {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "num_key_value_heads": None,
    "rope_theta": 1e4,
    "is_causal": True,
}
_MISTRAL_DEFAULTS = {
    **LLAMA_DEFAULTS,
    **sizes(width=4096, layers=32, heads=32, feed_forward=14336, positions=131072),
    "num_key_value_heads": 8,
}
_EXPERT = (
    r"(model\.)?layers\.(?P<layer>\d+)\.block_sparse_moe"
    r"\.experts\.(?P<expert>\d+)\.(?P<matrix>w[123])\.weight"
)
_EXPERT_MATRICES = {"w1": "ffn_gate_exps", "w2": "ffn_down_exps", "w3": "ffn_up_exps"}


class LlamaConversion(RopeConversion):
    architecture = "llama"
    defaults = {
        **LLAMA_DEFAULTS,
        **sizes(width=4096, layers=32, heads=32, feed_forward=11008, positions=2048),
        "attention_bias": False,
        "mlp_bias": False,
    }
    fixed = DECODER_FIXED

    def convert_tensor(self, name: str, tensor: StoredTensor) -> PlannedTensor:
        if ".attn_q." not in name and ".attn_k." not in name:
            return super().convert_tensor(name, tensor)
        # A GGUF's RoPE pairs adjacent channels, where the original pairs a head's two halves.
        shape = tensor.values.shape
        halves = tensor.values.reshape(-1, 2, self.head_size // 2, *shape[1:])
        pairs = halves.swapaxes(1, 2)
        return PlannedTensor(name, shape, tensor.dtype, lambda: pairs.reshape(shape))


class MistralConversion(LlamaConversion):
    defaults = _MISTRAL_DEFAULTS | {"sliding_window": 4096, "layer_types": None}
    tokenizer_class = "TokenizersBackend"

    def unimplemented_tokenizer_options(self, vocabulary_size: int) -> tuple[str, ...]:
        if vocabulary_size > 100_000:  # transformers leaves smaller vocabularies alone
            return ("fix_mistral_regex",)
        return ()


class MixtralConversion(LlamaConversion):
    defaults = _MISTRAL_DEFAULTS | {
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    aliases = {"num_experts": "num_local_experts"}
    tokenizer_class = "TokenizersBackend"

    def convert_experts(
        self, name: str, stored: Mapping[str, StoredTensor]
    ) -> Iterator[PlannedTensor]:
        match = re.fullmatch(_EXPERT, name)
        if not match:
            raise unimplemented_tensor(name)
        if match["expert"] != "0":  # it is stacked with the first
            return
        matrices = []
        for expert in range(self.settings["expert_count"]):
            matrices.append(stored[name.replace(".experts.0.", f".experts.{expert}.")].values)
        yield PlannedTensor(
            name=f"blk.{match['layer']}.{_EXPERT_MATRICES[match['matrix']]}.weight",
            shape=(len(matrices), *matrices[0].shape),
            dtype=stored[name].dtype,
            read=lambda: np.stack(matrices),
        )


ARCHITECTURES = {"llama": Llama}
MODEL_TYPES = {"llama": LlamaConversion, "mistral": MistralConversion, "mixtral": MixtralConversion}
