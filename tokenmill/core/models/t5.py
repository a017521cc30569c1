"""T5's encoder (Raffel et al., 2020): unscaled attention, with a learned bias by distance."""

from tokenmill.core.models import blocks
from tokenmill.core.models.batch import Batch
from tokenmill.core.models.blocks import Attention, FeedForward, Layer
from tokenmill.core.models.ops import Activations, Ops
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.models.weights import Weights


class T5Encoder(Transformer):
    def build(self, w: Weights) -> None:
        w.ignore("dec.")
        self.layers = []
        for n in range(self.depth):
            name = f"enc.blk.{n}"
            if n == 0 or w.has(f"{name}.attn_rel_b"):
                bias = blocks.relative_bias(w, f"{name}.attn_rel_b")
            layer = Layer(
                Attention(w, n, self.causal, scale=1, bias=bias, prefix="enc.blk", output="attn_o"),
                w.rms_norm(f"{name}.attn_norm"),
                FeedForward(w, name, "gelu_tanh" if w.has(f"{name}.ffn_gate") else "relu"),
                w.rms_norm(f"{name}.ffn_norm"),
            )
            self.layers.append(layer)
        self.output_norm = w.rms_norm("enc.output_norm")

    def forward(self, ops: Ops[Activations], batch: Batch) -> Activations:
        x = ops.lookup([self.tokens], [batch.ids])
        return ops.norm(blocks.pre_norm_stack(ops, x, batch, self.layers), self.output_norm)
