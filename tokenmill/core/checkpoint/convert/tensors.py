"""Give a transformers model's tensors their GGUF names and layouts, without changing a value."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import gguf
import numpy as np

from tokenmill.core.checkpoint.convert.settings import Settings
from tokenmill.core.checkpoint.folder import Stored
from tokenmill.errors import RequestError

# Buffers, heads for other tasks, and the halves of a model that are not text encoders.
_UNUSED = re.compile(
    r"(^|\.)(position_ids|token_type_ids|inv_freq|masked_bias)$|(^|\.)h\.\d+\.attn\.bias$"
    r"|^(cls\.|vocab_|qa_outputs\.|decoder\.|lm_head\.(dense|layer_norm|decoder|bias))"
    r"|(^|\.)(vision_tower|multi_modal_projector)\.|^encoder\.embed_tokens\."
)
_HEADS = re.compile(r"(^|\.)pooler\.|^(classifier|pre_classifier|head|score)\.")
_PREFIXES = re.compile(
    r"^(bert|roberta|distilbert|mpnet|nomic_bert|(model\.)?language_model(\.model)?)\."
)
# Names that the gguf package's table lacks, or reads otherwise.
_RENAMED = {
    r"pooler\.dense|pre_classifier|classifier\.dense|head\.dense": "cls",
    r"head\.norm": "cls.norm",
    r"classifier(\.out_proj)?|score": "cls.output",
    r"encoder\.relative_attention_bias": "attn_rel_b",
    r"encoder\.layer\.(\d+)\.attention\.attn\.([qkv])": r"blk.\1.attn_\2",
    r"encoder\.layer\.(\d+)\.attention\.attn\.o": r"blk.\1.attn_output",
    r"encoder\.layer\.(\d+)\.attention\.LayerNorm": r"blk.\1.attn_output_norm",
}
_TOKEN_TABLE = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings)\.weight$")
_BIASES = {
    "attention_bias": r"attn_(q|k|v|qkv|output)\.bias",
    "mlp_bias": r"ffn_(gate|up|down)\.bias",
    "norm_bias": r"norm\.bias",
    "classifier_bias": r"^cls\.bias",
}
_EXPERT = re.compile(
    r"(?:model\.)?layers\.(\d+)\.block_sparse_moe\.experts\.(\d+)\.w([123])\.weight"
)
_FUSED_EXPERTS = re.compile(
    r"(?:model\.)?layers\.(\d+)\.mlp\.experts\.(gate_up|down)_proj(_bias|_blocks|_scales)?"
)
_NOMIC_EXPERTS = re.compile(r"encoder\.layers\.(\d+)\.mlp\.experts\.(mlp\.w1|mlp\.w2|bias)")


class Planned(NamedTuple):
    """A tensor of the GGUF. It is read only when it is written."""

    name: str
    shape: tuple[int, ...]  # for MXFP4, of the raw bytes
    dtype: str
    read: Callable[[], np.ndarray]


def planned(
    name: str, values: np.ndarray, dtype: str = "F32", shape: tuple[int, ...] | None = None
) -> Planned:
    return Planned(
        name, shape or values.shape, dtype, lambda: values.reshape(shape or values.shape)
    )


def plan_tensors(settings: Settings, stored: dict[str, Stored]) -> Iterator[Planned]:
    known = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(
        known.get(settings.architecture, gguf.MODEL_ARCH.BERT), settings.values["block_count"]
    )
    for original, tensor in stored.items():
        name = _PREFIXES.sub("", original).replace(".gamma", ".weight").replace(".beta", ".bias")
        if _UNUSED.search(name) or (_HEADS.search(name) and not settings.classifies):
            continue
        if name == "lm_head.weight" and not _is_own_output(settings, tensor, stored):
            continue
        if tensor.dtype not in ("F64", "F32", "F16", "BF16") and not name.endswith(
            ("_blocks", "_scales")
        ):
            raise RequestError(f"Tensor {original} has type {tensor.dtype}, which cannot be read.")
        if ".experts." in name:
            yield from _experts(settings, original, stored)
        elif not _is_unused_bias(settings, renamed := _gguf_name(table, name)):
            yield _arranged(settings, renamed, tensor)
    yield from (
        planned(name, values.astype(np.float32)) for name, values in settings.tensors.items()
    )


def _is_own_output(settings: Settings, output: Stored, stored: dict[str, Stored]) -> bool:
    """transformers ties the output matrix to the token table unless the two differ."""
    if not settings.values["attention.causal"]:
        return False
    if not settings.config.get("tie_word_embeddings"):
        return True
    tables = [tensor for name, tensor in stored.items() if _TOKEN_TABLE.search(name)]
    return not any(_are_equal(output.values, table.values) for table in tables)


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    """Row by row, so that no array of their size is made."""
    return first.shape == second.shape and all(map(np.array_equal, first, second))


def _is_unused_bias(settings: Settings, name: str) -> bool:
    """transformers leaves a bias in the file where the configuration says that there is none."""
    return any(
        settings.config.get(key) is False and re.search(pattern, name)
        for key, pattern in _BIASES.items()
    )


def _gguf_name(table: gguf.TensorNameMap, name: str) -> str:
    stem, suffix = name.rsplit(".", 1) if name.endswith((".weight", ".bias")) else (name, "weight")
    for pattern, renamed in _RENAMED.items():
        if match := re.fullmatch(pattern, stem):
            return f"{match.expand(renamed)}.{suffix}"
    for candidate in (
        f"model.{stem}",
        stem,
        stem.removeprefix("model."),
        stem.removeprefix("transformer."),
    ):
        if found := table.get_name(candidate):
            return f"{found}.{suffix}"
    raise RequestError(f"The model has the tensor {name}, which is not implemented.")


def _arranged(settings: Settings, name: str, tensor: Stored) -> Planned:
    values, architecture = tensor.values, settings.architecture
    if name == "position_embd.weight":
        values = values[settings.first_position :]
    elif architecture == "gpt2" and name.startswith("blk.") and values.ndim == 2:
        values = values.T
    elif architecture.startswith("gemma") and name.endswith("norm.weight"):
        return planned(name, tensor.floats() + 1)
    elif architecture == "llama" and re.search(r"\.attn_[qk]\.", name):
        # GGUF's llama turns adjacent channels, where the original turns the two halves of a head.
        halves = values.reshape(-1, 2, settings.head_size // 2, *values.shape[1:])
        return planned(name, halves.swapaxes(1, 2), tensor.dtype, values.shape)
    return planned(name, values, tensor.dtype)


def _experts(settings: Settings, name: str, stored: dict[str, Stored]) -> Iterator[Planned]:
    """GGUF stacks a layer's experts as [expert, output, input]."""
    tensor, count = stored[name], settings.values["expert_count"]
    values = tensor.values
    if match := _EXPERT.fullmatch(name):
        if match[2] == "0":
            parts = [
                stored[name.replace(".experts.0.", f".experts.{e}.")].values for e in range(count)
            ]
            role = {"1": "gate", "2": "down", "3": "up"}[match[3]]
            yield Planned(
                f"blk.{match[1]}.ffn_{role}_exps.weight",
                (count, *values.shape),
                tensor.dtype,
                lambda: np.stack(parts),
            )
    elif match := _NOMIC_EXPERTS.fullmatch(name):
        if match[2] != "bias":
            stack = values.reshape(count, -1, values.shape[1])
            role, stack = ("up", stack) if match[2] == "mlp.w1" else ("down", stack.swapaxes(1, 2))
            yield planned(f"blk.{match[1]}.ffn_{role}_exps.weight", stack, tensor.dtype)
        else:
            yield planned(f"blk.{match[1]}.ffn_exps_bias.weight", tensor.floats()[None])
    elif (match := _FUSED_EXPERTS.fullmatch(name)) and settings.architecture == "gpt-oss":
        alternate = {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
        for role, rows in (alternate if match[2] == "gate_up" else {"down": slice(None)}).items():
            target = f"blk.{match[1]}.ffn_{role}_exps"
            if match[3] == "_bias":
                yield planned(f"{target}.bias", values[:, rows], tensor.dtype)
            elif match[3] == "_blocks":
                scales = stored[name.replace("_blocks", "_scales")].values
                yield _mxfp4(f"{target}.weight", values[:, rows], scales[:, rows])
            elif not match[3]:
                yield planned(f"{target}.weight", values.swapaxes(1, 2)[:, rows], tensor.dtype)
    else:
        raise RequestError(f"The model has the tensor {name}, which is not implemented.")


def _mxfp4(name: str, blocks: np.ndarray, scales: np.ndarray) -> Planned:
    """A byte of the original holds weights 2j and 2j + 1. GGUF's holds j and j + 16."""
    shape = (*scales.shape[:2], scales.shape[2] * 17)

    def read() -> np.ndarray:
        codes = np.stack([blocks & 15, blocks >> 4], axis=-1).reshape(*scales.shape, 32)
        packed = codes[..., :16] | codes[..., 16:] << 4
        return np.concatenate([scales[..., None], packed], axis=-1).reshape(shape)

    return Planned(name, shape, "MXFP4", read)
