"""MPNet (Song et al., 2020): BERT with one learned bias by distance, which all layers share."""

import numpy as np

from tokenmill.core.models import blocks
from tokenmill.core.models.bert import BERT_DEFAULTS, Bert, LearnedPositionsConversion
from tokenmill.core.models.conversion.base import Settings
from tokenmill.core.models.weights import Weights


class Mpnet(Bert):
    def attention_bias(self, w: Weights) -> np.ndarray:
        return blocks.relative_bias(w, "attn_rel_b")


class MpnetConversion(LearnedPositionsConversion):
    architecture = "mpnet"
    defaults = BERT_DEFAULTS
    fixed = {"relative_attention_num_buckets": 32}
    tokenizer_class = "MPNetTokenizer"
    tensor_prefixes = ("mpnet.",)
    tensor_names_from = "bert"
    tensor_names = {
        r"encoder\.relative_attention_bias": "attn_rel_b",
        r"encoder\.layer\.(\d+)\.attention\.attn\.([qkv])": r"blk.\1.attn_\2",
        r"encoder\.layer\.(\d+)\.attention\.attn\.o": r"blk.\1.attn_output",
        r"encoder\.layer\.(\d+)\.attention\.LayerNorm": r"blk.\1.attn_output_norm",
    }

    def first_position(self) -> int:
        return 2  # whatever its configuration says

    def classifier_settings(self) -> Settings:
        return super().classifier_settings() | {"classifier.activation": "tanh"}


ARCHITECTURES = {"mpnet": Mpnet}
MODEL_TYPES = {"mpnet": MpnetConversion}
