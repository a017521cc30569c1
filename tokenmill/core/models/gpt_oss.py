"""gpt-oss: Llama with attention sinks, a window in alternate layers, and clamped experts."""

from tokenmill.core.models import blocks
from tokenmill.core.models.blocks import Attention, Experts, Layer
from tokenmill.core.models.llama import Llama
from tokenmill.core.models.weights import Weights


class GptOss(Llama):
    def build(self, w: Weights) -> None:
        rope = blocks.rope(w, 150000)
        self.layers = [
            Layer(
                Attention(w, n, self.causal, rope=rope, window=window, sinks=True),
                w.rms_norm(f"blk.{n}.attn_norm"),
                Experts(w, f"blk.{n}", "clamped_silu", renormalize=True),
                w.rms_norm(f"blk.{n}.post_attention_norm"),
            )
            for n, window in enumerate(blocks.windows(w, period=2))
        ]
        self.output_norm = w.rms_norm("output_norm")
