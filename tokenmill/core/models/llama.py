"""Llama (Touvron et al., 2023), Mistral and Mixtral, and the models that vary it a little."""

from tokenmill.core.models import blocks
from tokenmill.core.models.batch import Batch
from tokenmill.core.models.blocks import Attention, Experts, FeedForward, Layer
from tokenmill.core.models.ops import Activations, Ops
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.models.weights import Weights


class Llama(Transformer):
    decoder = True
    classifier_pooling = "last"
    adjacent_rope, head_norms, fused_gate = True, False, False

    def build(self, w: Weights) -> None:
        rope = blocks.rope(w, 10000, adjacent=self.adjacent_rope)
        self.layers = [
            Layer(
                Attention(w, n, self.causal, rope=rope, window=window, head_norms=self.head_norms),
                w.rms_norm(f"blk.{n}.attn_norm"),
                Experts(w, f"blk.{n}", "silu", renormalize=True)
                if w.has(f"blk.{n}.ffn_gate_inp")
                else FeedForward(w, f"blk.{n}", "silu", fused=self.fused_gate),
                w.rms_norm(f"blk.{n}.ffn_norm"),
            )
            for n, window in enumerate(blocks.windows(w))
        ]
        self.output_norm = w.rms_norm("output_norm")

    def forward(self, ops: Ops[Activations], batch: Batch) -> Activations:
        x = ops.lookup([self.tokens], [batch.ids])
        return ops.norm(blocks.pre_norm_stack(ops, x, batch, self.layers), self.output_norm)


class Qwen2(Llama):
    adjacent_rope = False


class Qwen3(Qwen2):
    head_norms = True


class Phi3(Qwen2):
    fused_gate = True
