"""Translate a transformers configuration into a GGUF architecture and its settings."""

import math
from typing import Any

import numpy as np

from tokenmill.errors import RequestError

Config = dict[str, Any]

_ARCHITECTURES = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "distilbert"), "bert"),
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    **dict.fromkeys(("t5", "mt5"), "t5encoder"),
    **{name: name for name in ("mpnet", "gpt2", "qwen2", "qwen3", "phi3")},
    "nomic_bert": "nomic-bert",
    "modernbert": "modern-bert",
    "gemma3_text": "gemma3",
    "gpt_oss": "gpt-oss",
}
_ALIASES = {
    "embedding_length": "hidden_size n_embd d_model dim",
    "block_count": "num_hidden_layers n_layer num_layers n_layers",
    "feed_forward_length": "intermediate_size n_inner d_ff hidden_dim",
    "context_length": "n_positions max_position_embeddings",
    "attention.head_count": "num_attention_heads n_head num_heads n_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim d_kv",
    "attention.value_length": "head_dim d_kv",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok moe_top_k",
    "moe_every_n_layers": "moe_every_n_layers",
    "final_logit_softcapping": "final_logit_softcapping",
    "vocab_size": "vocab_size",
}
# Values that configurations may leave out, because transformers assumes them.
_DEFAULTS: dict[str, Config] = {
    "gemma3_text": {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "vocab_size": 262208,
    },
    "t5": {"n_positions": 512},
    "mt5": {"n_positions": 512, "feed_forward_proj": "gated-gelu"},
    "mistral": {"sliding_window": 4096},
    "qwen3": {"head_dim": 128},
    "modernbert": {"local_attention": 128, "norm_eps": 1e-5},
    "gpt2": {"layer_norm_epsilon": 1e-5},
    "phi3": {"rms_norm_eps": 1e-5},
}
# Settings that change the result, and the only values of them that are implemented.
_REQUIRED = {
    "position_embedding_type": "absolute",
    "add_cross_attention": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "attn_logit_softcapping": None,
    "relative_attention_max_distance": 128,
    "swiglu_limit": 7.0,
    "swiglu_alpha": 1.702,
    "prenorm": False,
    "use_rms_norm": False,
    "parallel_block": False,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "moe_normalize_expert_weights": False,
    "num_shared_experts": 0,
    "clip_qkv": None,
}
_BASES = {
    "nomic-bert": 1e3,
    "nomic-bert-moe": 1e4,
    "modern-bert": 160e3,
    "gpt-oss": 150e3,
    "gemma3": 1e6,
    "gemma-embedding": 1e6,
}
_WITHOUT_ROPE = ("bert", "mpnet", "gpt2", "t5encoder")
_WITH_LAYER_NORM = ("bert", "mpnet", "gpt2", "nomic-bert", "nomic-bert-moe", "modern-bert")


def _first(config: Config, names: str, default: Any = None) -> Any:
    return next((config[name] for name in names.split() if config.get(name) is not None), default)


class Settings:
    """`values` are keyed as in a GGUF, without the architecture's name."""

    def __init__(self, config: Config) -> None:
        if config.get("model_type") == "gemma3":  # the language model of one that also sees
            config = config | config["text_config"] | {"model_type": "gemma3_text"}
        self.model_type = kind = config.get("model_type")
        if kind not in _ARCHITECTURES:
            raise RequestError(
                f"The architecture {kind} is not supported; use one of {', '.join(_ARCHITECTURES)}."
            )
        self.config = config = _DEFAULTS.get(kind, {}) | config
        for key, implemented in _REQUIRED.items():
            if config.get(key) not in (None, implemented):
                raise RequestError(f"The model's setting {key} = {config[key]} is not implemented.")
        if (method := (config.get("quantization_config") or {}).get("quant_method")) not in (
            None,
            "mxfp4",
        ):
            raise RequestError(
                f"Weights quantised by {method} cannot be read; use the original or a GGUF."
            )
        self.architecture = _ARCHITECTURES[kind]
        if kind == "nomic_bert" and config.get("moe_every_n_layers"):
            self.architecture = "nomic-bert-moe"
        if kind == "gemma3_text" and config.get("use_bidirectional_attention"):
            self.architecture = "gemma-embedding"
        self.classifies = any(
            name.endswith("SequenceClassification") for name in config.get("architectures") or ()
        )

        self.values = {
            key: value for key, names in _ALIASES.items() if (value := _first(config, names))
        }
        self.tensors: dict[str, np.ndarray] = {}
        self.head_size: int = (
            self.values.get("attention.key_length")
            or self.values["embedding_length"] // self.values["attention.head_count"]
        )
        # These count positions from just past the padding token's id.
        counts_from_padding = kind in ("roberta", "xlm-roberta", "camembert", "mpnet")
        self.first_position: int = config.get("pad_token_id", 1) + 1 if counts_from_padding else 0
        self.values["context_length"] -= self.first_position
        self._layers()
        self._windows()
        if self.architecture not in _WITHOUT_ROPE:
            self._rope()
        if self.classifies:
            self._classifier()

    def _layers(self) -> None:
        config, values, name = self.config, self.values, self.architecture
        values.setdefault("feed_forward_length", 4 * values["embedding_length"])
        epsilons = "rms_norm_eps layer_norm_epsilon norm_eps layer_norm_eps"
        if name in _WITH_LAYER_NORM:
            values["attention.layer_norm_epsilon"] = float(_first(config, epsilons, 1e-12))
        else:
            values["attention.layer_norm_rms_epsilon"] = float(_first(config, epsilons, 1e-6))
        activation = _first(
            config, "hidden_activation dense_act_fn activation_function hidden_act activation"
        )
        if name == "t5encoder" and not activation:
            activation = (
                config.get("feed_forward_proj", "relu")
                .replace("gated-gelu", "gelu_new")
                .removeprefix("gated-")
            )
        if activation and name != "gpt-oss":
            values["hidden_activation"] = {"swiglu": "silu", "geglu": "gelu"}.get(
                activation, activation
            )
        decoder = name in ("gpt2", "llama", "qwen2", "qwen3", "phi3", "gemma3", "gpt-oss")
        values["attention.causal"] = bool(
            _first(config, "is_causal causal", decoder or bool(config.get("is_decoder")))
        )
        if name.startswith("gemma"):
            values["attention.scale"] = config["query_pre_attn_scalar"] ** -0.5
        if name == "gpt-oss":
            values["expert_feed_forward_length"] = values["feed_forward_length"]
        if name == "t5encoder":
            values["attention.relative_buckets_count"] = config.get(
                "relative_attention_num_buckets", 32
            )

    def _windows(self) -> None:
        config, name, layers = self.config, self.architecture, self.values["block_count"]
        window = config.get("local_attention" if name == "modern-bert" else "sliding_window")
        if (
            name.startswith("qwen") and not config.get("use_sliding_window")
        ) or self.model_type == "llama":
            window = None
        if window or name == "phi3":
            self.values["attention.sliding_window"] = window or 0
        pattern = _first(
            config, "global_attn_every_n_layers sliding_window_pattern _sliding_window_pattern"
        )
        if config.get("layer_types"):
            pattern = [kind == "sliding_attention" for kind in config["layer_types"]]
        elif name.startswith("qwen"):
            pattern = [layer >= config.get("max_window_layers", 28) for layer in range(layers)]
        if window and pattern:
            self.values["attention.sliding_window_pattern"] = pattern

    def _rope(self) -> None:
        config, values = self.config, self.values
        rope = _first(config, "rope_parameters rope_scaling", {})
        if self.architecture in ("modern-bert", "gemma3", "gemma-embedding"):
            shared = (
                rope if self.architecture == "modern-bert" and "full_attention" not in rope else {}
            )
            local, rope = rope.get("sliding_attention", shared), rope.get("full_attention", rope)
            if _first(local, "rope_type type", "default") != "default":
                raise RequestError("RoPE scaling in sliding-window layers is not implemented.")
            values["rope.freq_base_swa"] = float(
                _first(
                    config | local,
                    "rope_local_base_freq local_rope_theta",
                    local.get("rope_theta", 1e4),
                )
            )
        rope = {k: v for k, v in rope.items() if v is not None}
        bases = "rope_theta global_rope_theta rotary_emb_base"
        base = values["rope.freq_base"] = float(
            _first(config | rope, bases, _BASES.get(self.architecture, 1e4))
        )
        share = _first(config | rope, "partial_rotary_factor rotary_emb_fraction", 1)
        turned = values["rope.dimension_count"] = int(self.head_size * share)
        if config.get("rotary_scaling_factor"):  # nomic's dynamic scaling starts past this
            values["context_length"] = config.get("max_trained_positions", 2048)

        kind = _first(rope, "rope_type type", "default")
        original = (
            _first(rope | config, "original_max_position_embeddings")
            or rope.get("original_max_position_embeddings")
            or values["context_length"]
        )
        factor = float(rope.get("factor", values["context_length"] / original))
        if kind not in ("default", "dynamic", "llama3") or self.architecture == "phi3":
            values["rope.scaling.original_context_length"] = original
        if kind == "llama3":
            turns = original / (2 * math.pi * base ** (np.arange(0, turned, 2) / turned))
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = np.clip((turns - low) / (high - low), 0, 1)
            self.tensors["rope_freqs.weight"] = 1 / (kept + (1 - kept) / factor)
        elif "long_factor" in rope:
            for length in ("long", "short"):
                self.tensors[f"rope_factors_{length}.weight"] = np.array(rope[f"{length}_factor"])
            usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
            values["rope.scaling.attn_factor"] = float(rope.get("attention_factor", usual))
        elif kind in ("linear", "yarn") and not rope.get("mscale_all_dim"):
            values |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
            if kind == "yarn":
                values["rope.scaling.yarn_truncate"] = bool(rope.get("truncate", True))
                names = {
                    "beta_fast": "beta_fast",
                    "beta_slow": "beta_slow",
                    "attention_factor": "attn_factor",
                }
                values |= {
                    f"rope.scaling.yarn_{key}": float(rope[name])
                    for name, key in names.items()
                    if name in rope
                }
        elif kind not in ("default", "dynamic"):  # dynamic scaling starts past the context length
            raise RequestError(f"The model's RoPE scaling, {kind}, is not implemented.")

    def _classifier(self) -> None:
        config = self.config
        labels = config.get("id2label") or dict(enumerate(["LABEL_0", "LABEL_1"]))
        self.values["classifier.output_labels"] = [str(label) for label in labels.values()]
        if self.architecture == "modern-bert":
            self.values["classifier.pooling_type"] = (
                1 if config.get("classifier_pooling") == "mean" else 2
            )
            self.values["classifier.activation"] = config.get("classifier_activation", "gelu")
        elif self.architecture == "mpnet":
            self.values["classifier.activation"] = "tanh"
