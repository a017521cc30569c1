"""Gemma 3 and EmbeddingGemma: a norm on both sides of each block, five local layers in six."""

import math

from tokenmill.core.models import blocks
from tokenmill.core.models.batch import Batch
from tokenmill.core.models.blocks import Attention, FeedForward, Layer
from tokenmill.core.models.ops import Activations, Ops
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.models.weights import Weights


class Gemma3(Transformer):
    decoder = True

    def build(self, w: Weights) -> None:
        self.softcap = float(w.setting("final_logit_softcapping", float, 0))
        far, near = blocks.rope(w, 1_000_000), blocks.rope(w, 10000, local=True)
        # llama.cpp's files lack the scale. Only the 27B model, with 62 layers, has its own.
        scale = (w.width / w.count("attention.head_count")) ** -0.5 if self.depth == 62 else None
        self.layers = [
            Layer(
                Attention(
                    w,
                    n,
                    self.causal,
                    rope=near if window else far,
                    window=window,
                    scale=scale,
                    head_norms=True,
                    post_norm=w.rms_norm(f"blk.{n}.post_attention_norm"),
                ),
                w.rms_norm(f"blk.{n}.attn_norm"),
                FeedForward(
                    w, f"blk.{n}", "gelu_tanh", post_norm=w.rms_norm(f"blk.{n}.post_ffw_norm")
                ),
                w.rms_norm(f"blk.{n}.ffn_norm"),
            )
            for n, window in enumerate(blocks.windows(w, period=6))
        ]
        self.output_norm = w.rms_norm("output_norm")

    def forward(self, ops: Ops[Activations], batch: Batch) -> Activations:
        x = ops.lookup([self.tokens], [batch.ids], scale=math.sqrt(self.width))
        return ops.norm(blocks.pre_norm_stack(ops, x, batch, self.layers), self.output_norm)


class GemmaEmbedding(Gemma3):
    decoder = False
