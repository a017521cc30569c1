"""Translate a transformers configuration into a GGUF architecture and its settings."""

import math
from typing import Any

import numpy as np

from tokenmill.core.checkpoint.convert.config import FAMILIES, Config
from tokenmill.core.checkpoint.folder import refuse_setting
from tokenmill.errors import RequestError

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
_NOMIC_BASES = {"nomic-bert": 1e3, "nomic-bert-moe": 1e4}
_GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_WITH_TWO_ROPES = ("modern-bert", "gemma3", "gemma-embedding")
_WITHOUT_ROPE = ("bert", "mpnet", "gpt2", "t5encoder")
_WITH_LAYER_NORM = ("bert", "mpnet", "gpt2", "nomic-bert", "nomic-bert-moe", "modern-bert")


def _first(config: Config, names: str, default: Any = None) -> Any:
    return next((config[name] for name in names.split() if config.get(name) is not None), default)


def _is_sliding(layer_type: str) -> bool:
    if layer_type not in ("full_attention", "attention", "sliding_attention"):
        refuse_setting("config.json", "layer_types", layer_type)
    return layer_type == "sliding_attention"


class Settings:
    """`values` are keyed as in a GGUF, without the architecture's name."""

    def __init__(self, config: Config) -> None:
        """`config` is what `read_config` gives."""
        self.config = config
        self.model_type = kind = config["model_type"]
        self.architecture = FAMILIES[kind].architecture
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
        self.first_position = self._first_position()
        self.values["context_length"] -= self.first_position
        self._layers()
        self._windows()
        if self.architecture not in _WITHOUT_ROPE:
            self._rope()
        if self.classifies:
            self._classifier()

    def _first_position(self) -> int:
        """Some models count positions from just past the padding token's id."""
        if self.model_type == "mpnet":
            return 2  # whatever its configuration says
        if self.model_type in ("roberta", "xlm-roberta", "camembert"):
            return int(self.config["pad_token_id"]) + 1
        return 0

    def _is_causal(self) -> bool:
        config = self.config
        if self.architecture == "gemma-embedding":
            return False
        if "is_decoder" in config and config["is_causal"] is None:
            return bool(config["is_decoder"])
        if config.get("is_causal") and config.get("is_decoder") is False:
            refuse_setting("config.json", "is_causal", True)
        if "is_causal" in config:
            return config["is_causal"] is not False
        return bool(config.get("causal"))

    def _layers(self) -> None:
        config, values, name = self.config, self.values, self.architecture
        values.setdefault("feed_forward_length", 4 * values["embedding_length"])
        epsilons = "rms_norm_eps layer_norm_epsilon norm_eps layer_norm_eps"
        if name in _WITH_LAYER_NORM:
            values["attention.layer_norm_epsilon"] = float(_first(config, epsilons, 1e-12))
        else:
            values["attention.layer_norm_rms_epsilon"] = float(_first(config, epsilons))
        activation = _first(
            config, "hidden_activation dense_act_fn activation_function hidden_act activation"
        )
        if name == "t5encoder" and not activation:
            activation = (
                config["feed_forward_proj"].replace("gated-gelu", "gelu_new").removeprefix("gated-")
            )
        if activation and name != "gpt-oss":
            values["hidden_activation"] = {"swiglu": "silu", "geglu": "gelu"}.get(
                activation, activation
            )
        values["attention.causal"] = self._is_causal()
        if name.startswith("gemma"):
            values["attention.scale"] = config["query_pre_attn_scalar"] ** -0.5
        if name == "gpt-oss":
            values["expert_feed_forward_length"] = values["feed_forward_length"]
        if name == "t5encoder":
            values["attention.relative_buckets_count"] = config["relative_attention_num_buckets"]

    def _window(self) -> int | None:
        """For a layer that attends both ways, it counts the tokens on both sides."""
        config = self.config
        window = config.get("sliding_window")
        if self.architecture == "modern-bert" and not window:
            return config["local_attention"]
        if not window or not config.get("use_sliding_window", True):
            return None
        if self.values["attention.causal"] or self.architecture == "gemma-embedding":
            return window
        return 2 * window

    def _windows(self) -> None:
        config = self.config
        window = self._window()
        if window or self.architecture == "phi3":
            self.values["attention.sliding_window"] = window or 0
        pattern = _first(config, "global_attn_every_n_layers sliding_window_pattern")
        if config.get("layer_types"):
            pattern = [_is_sliding(kind) for kind in config["layer_types"]]
        elif "max_window_layers" in config:
            layers = range(self.values["block_count"])
            pattern = [layer >= config["max_window_layers"] for layer in layers]
        if window and pattern:
            self.values["attention.sliding_window_pattern"] = pattern

    def _rope_parameters(self, layer_type: str) -> Config:
        config = self.config
        parameters = config["rope_parameters"] or {}
        scaling = config["rope_scaling"] or {}  # the older name
        if self.architecture in _WITH_TWO_ROPES:
            is_scaled = layer_type == "full_attention" or self.architecture == "modern-bert"
            parameters = (parameters.get(layer_type) or {}) | (scaling if is_scaled else {})
        else:
            parameters = scaling or parameters
            parameters = parameters.get(layer_type) or parameters
        if not parameters and self.architecture == "gpt-oss":
            return _GPT_OSS_ROPE
        return {key: value for key, value in parameters.items() if value is not None}

    def _local_rope(self) -> None:
        local = self._rope_parameters("sliding_attention")
        if self.architecture not in _WITH_TWO_ROPES:
            if local != self._rope_parameters("full_attention"):
                refuse_setting("config.json", "rope_parameters", self.config["rope_parameters"])
            return
        if _first(local, "rope_type type", "default") != "default":
            raise RequestError("RoPE scaling in sliding-window layers is not implemented.")
        base = local.get("rope_theta", _first(self.config, "rope_local_base_freq local_rope_theta"))
        self.values["rope.freq_base_swa"] = float(base)

    def _rope(self) -> None:
        config, values = self.config, self.values
        self._local_rope()
        rope = self._rope_parameters("full_attention")
        bases = "rope_theta global_rope_theta rotary_emb_base"
        base = values["rope.freq_base"] = float(
            _first(config | rope, bases, _NOMIC_BASES.get(self.architecture))
        )
        share = config.get("rotary_emb_fraction") or 1
        if self.architecture == "phi3":  # the others turn the whole head, whatever this says
            share = _first(config | rope, "partial_rotary_factor", 1)
        turned = values["rope.dimension_count"] = int(self.head_size * share)
        if config.get("rotary_scaling_factor"):  # nomic's dynamic scaling starts past this
            values["context_length"] = config["max_trained_positions"] or 2048

        kind = _first(rope, "rope_type type", "default")
        if self.architecture == "phi3" and kind in ("su", "yarn"):  # its older names
            kind = "longrope"
        original = (
            config["original_max_position_embeddings"]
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
        elif kind == "longrope":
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
        self.values["classifier.output_labels"] = [str(labels[i]) for i in sorted(labels, key=int)]
        if self.architecture == "modern-bert":
            self.values["classifier.pooling_type"] = (
                1 if config.get("classifier_pooling") == "mean" else 2
            )
            self.values["classifier.activation"] = config["classifier_activation"]
        elif self.architecture == "mpnet":
            self.values["classifier.activation"] = "tanh"
