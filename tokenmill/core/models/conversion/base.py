"""How one of transformers' model types becomes a GGUF: its settings, and its tensors.

An architecture subclasses `Conversion`, fills in the tables, and overrides a method wherever it
departs from the usual. `test_model_settings.py` holds the tables against transformers' classes.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tokenmill.core.models.conversion.config import Config, first_given, unimplemented_setting
from tokenmill.core.models.conversion.tensors import (
    PlannedTensor,
    StoredTensor,
    planned,
    unimplemented_tensor,
)

Settings = dict[str, Any]  # keyed as in a GGUF, without the architecture's name

POOLING_TYPES = {"mean": 1, "cls": 2, "last": 3, "rank": 4}  # as a GGUF numbers them
# The `fixed` settings of most encoders, and of most decoders. Where a decoder's own code acts on
# its one, the model was not trained to attend one way.
ENCODER_FIXED: Config = {"is_causal": False}
DECODER_FIXED: Config = {"use_bidirectional_attention": False}
_GATED_ACTIVATIONS = {"swiglu": "silu", "geglu": "gelu"}


class PromptedReranker(NamedTuple):
    """Published models that rerank by answering a prompt, though their files do not say so."""

    template: str  # with {query} and {document}
    answers: tuple[str, str]  # the tokens for relevant and for irrelevant
    max_tokens: int
    hub_ids: tuple[str, ...]  # in lower case, since the hub ignores case
    weights: tuple[dict[int, str], ...]  # for each model, each file's SHA-256 by its size


class Conversion:
    architecture: str  # the GGUF's

    # config.json. A key that is in none of these tables is ignored, as transformers ignores it.
    defaults: Config  # the settings that are implemented, and what transformers assumes
    fixed: Config  # the settings of which only this value is implemented
    aliases: Mapping[str, str] = {}  # keys that a file may use for those of `defaults`
    own_names: Mapping[str, str] = {}  # by the usual name, which the methods here read
    multimodal_types: tuple[str, ...] = ()  # model types whose `text_config` is of this one
    own_code: str | None = None  # a pattern for the classes in `auto_map` that are implemented
    has_position_limit = True  # if not, the context is as long as the tokenizer allows

    # The tokenizer. Without a class here, the one that the folder names is taken.
    tokenizer_class: str | None = None
    overrides_tokenizer_class = False  # whether that class wins over the one that a folder names

    # Tensors. Each pattern is matched against a name without its prefix.
    tensor_prefixes: tuple[str, ...] = ()  # what a model with a head puts before each name
    unused_tensors: tuple[str, ...] = ()
    tensor_names: Mapping[str, str] = {}  # by pattern, names that the gguf package lacks
    tensor_names_from: str | None = None  # whose table in that package, if not this architecture's
    optional_biases: Mapping[str, str] = {  # GGUF names, by the setting that turns them off
        "attention_bias": r"attn_(q|k|v|qkv|output)\.bias",
        "mlp_bias": r"ffn_(gate|up|down)\.bias",
    }

    reranker: PromptedReranker | None = None

    def __init__(self, config: Config) -> None:
        """`config` has every key of `defaults`."""
        self.config = dict(config)
        for usual, own in self.own_names.items():
            self.config[usual] = first_given(config[own], config.get(usual))
        classes = config.get("architectures") or ()
        self.classifies = any(name.endswith("SequenceClassification") for name in classes)
        self.computed_tensors: list[PlannedTensor] = []  # those that the settings give

        # The file's bytes, and so its hash, depend on the order of the keys.
        sizes = self.size_settings() | {"vocab_size": config.get("vocab_size")}
        self.settings: Settings = {key: value for key, value in sizes.items() if value}
        self.settings.setdefault("feed_forward_length", 4 * self.settings["embedding_length"])
        self.settings |= self.layer_settings()
        self.settings |= self.window_settings()
        self.settings |= self.position_settings()
        if self.classifies:
            self.settings |= self.classifier_settings()

    @property
    def head_size(self) -> int:
        if "attention.key_length" in self.settings:
            return self.settings["attention.key_length"]
        return self.settings["embedding_length"] // self.settings["attention.head_count"]

    def size_settings(self) -> Settings:
        """Those that are None or 0 are left out of the file."""
        config = self.config
        return {
            "embedding_length": config["hidden_size"],
            "block_count": config["num_hidden_layers"],
            "feed_forward_length": config["intermediate_size"],
            "context_length": config["max_position_embeddings"],
            "attention.head_count": config["num_attention_heads"],
            "attention.head_count_kv": config.get("num_key_value_heads"),
            "attention.key_length": config.get("head_dim"),
            "attention.value_length": config.get("head_dim"),
            "expert_count": config.get("num_local_experts"),
            "expert_used_count": config.get("num_experts_per_tok"),
        }

    def layer_settings(self) -> Settings:
        settings: Settings = {}
        if "rms_norm_eps" in self.config:
            settings["attention.layer_norm_rms_epsilon"] = float(self.config["rms_norm_eps"])
        else:
            epsilon = first_given(self.config.get("layer_norm_eps"), 1e-12)
            settings["attention.layer_norm_epsilon"] = float(epsilon)
        activation = self.activation()
        if activation:
            settings["hidden_activation"] = _GATED_ACTIVATIONS.get(activation, activation)
        settings["attention.causal"] = self.is_causal()
        return settings

    def activation(self) -> str | None:
        return self.config["hidden_act"]

    def is_causal(self) -> bool:
        """A decoder has `is_causal` among its defaults, and only false turns it off."""
        return self.config.get("is_causal", False) is not False

    def window_settings(self) -> Settings:
        window = self.sliding_window()
        layer_types = self.config.get("layer_types")
        pattern: int | list[bool] | None
        if layer_types:
            pattern = [_is_sliding(layer_type) for layer_type in layer_types]
        else:
            pattern = self.sliding_window_pattern()
        settings: Settings = {}
        if window:
            settings["attention.sliding_window"] = window
        if window and pattern:
            settings["attention.sliding_window_pattern"] = pattern
        return settings

    def sliding_window(self) -> int | None:
        """For a layer that attends both ways, it counts the tokens on both sides."""
        window = self.config.get("sliding_window")
        if window and not self.is_causal():
            return 2 * window
        return window

    def sliding_window_pattern(self) -> int | list[bool] | None:
        """Without `layer_types`: the period of the global layers, or whether each layer slides."""
        return None

    def position_settings(self) -> Settings:
        return {}

    def classifier_settings(self) -> Settings:
        labels = self.config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}
        in_order = [str(labels[index]) for index in sorted(labels, key=int)]
        return {"classifier.output_labels": in_order}

    def unimplemented_tokenizer_options(self, vocabulary_size: int) -> tuple[str, ...]:
        """Keys of tokenizer_config.json that transformers acts on only for this model type."""
        return ()

    def convert_tensor(self, name: str, tensor: StoredTensor) -> PlannedTensor:
        """Lay a tensor out as a GGUF does. `name` is the GGUF's."""
        return planned(name, tensor.values, tensor.dtype)

    def convert_experts(
        self, name: str, stored: Mapping[str, StoredTensor]
    ) -> Iterator[PlannedTensor]:
        """What becomes of `stored[name]`, which has `.experts.` in its name.

        A GGUF stacks a layer's experts as [expert, output, input].
        """
        raise unimplemented_tensor(name)


def _is_sliding(layer_type: str) -> bool:
    if layer_type not in ("full_attention", "attention", "sliding_attention"):
        raise unimplemented_setting("config.json", "layer_types", layer_type)
    return layer_type == "sliding_attention"
