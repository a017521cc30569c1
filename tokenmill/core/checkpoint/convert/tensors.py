"""Choose the tensors of a folder that its GGUF needs, and give them their names there."""

import re
from collections.abc import Iterator

import gguf
import numpy as np

from tokenmill.core.models.conversion.base import Conversion
from tokenmill.core.models.conversion.tensors import (
    PlannedTensor,
    StoredTensor,
    unimplemented_tensor,
)
from tokenmill.errors import RequestError

_MULTIMODAL_PREFIX = r"(model\.)?language_model(\.model)?\."
_UNUSED = (
    r"(^|\.)(position_ids|token_type_ids|inv_freq|masked_bias)$",  # buffers
    r"^(cls\.|qa_outputs\.|lm_head\.(dense|layer_norm|decoder|bias))",  # heads for other tasks
    r"^decoder\.|(^|\.)(vision_tower|multi_modal_projector)\.",  # the other half of a model
)
_CLASSIFIER = r"(^|\.)pooler\.|^(classifier|pre_classifier|head|score)\."
_CLASSIFIER_NAMES = {
    r"pooler\.dense|classifier\.dense": "cls",
    r"classifier(\.out_proj)?|score": "cls.output",
}
_TOKEN_TABLE = r"(^|\.)(embed_tokens|wte|word_embeddings)\.weight$"
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
_MXFP4_SUFFIXES = ("_blocks", "_scales")


def plan_tensors(
    conversion: Conversion, stored: dict[str, StoredTensor]
) -> Iterator[PlannedTensor]:
    names = _GGUFNames(conversion)
    for stored_name, tensor in stored.items():
        name = _without_prefix(conversion, stored_name)
        name = name.replace(".gamma", ".weight").replace(".beta", ".bias")  # TensorFlow's words
        if _is_unused(conversion, name):
            continue
        if name == "lm_head.weight" and not _is_own_output(conversion, tensor, stored):
            continue
        if tensor.dtype not in _FLOAT_TYPES and not name.endswith(_MXFP4_SUFFIXES):
            raise RequestError(
                f"Tensor {stored_name} has type {tensor.dtype}, which cannot be read."
            )
        if ".experts." in name:
            yield from conversion.convert_experts(stored_name, stored)
            continue
        gguf_name = names.find(name)
        if not _is_unused_bias(conversion, gguf_name):
            yield conversion.convert_tensor(gguf_name, tensor)
    yield from conversion.computed_tensors


class _GGUFNames:
    """The architecture's own patterns come first, and then the gguf package's table."""

    def __init__(self, conversion: Conversion) -> None:
        self._patterns = {**conversion.tensor_names, **_CLASSIFIER_NAMES}
        self._table = None
        listed_as = conversion.tensor_names_from or conversion.architecture
        for architecture, name in gguf.MODEL_ARCH_NAMES.items():
            if name == listed_as:
                layers = conversion.settings["block_count"]
                self._table = gguf.get_tensor_name_map(architecture, layers)

    def find(self, name: str) -> str:
        if name.endswith((".weight", ".bias")):
            stem, suffix = name.rsplit(".", 1)
        else:
            stem = name
            suffix = "weight"
        found = self._by_pattern(stem) or self._by_table(stem)
        if not found:
            raise unimplemented_tensor(name)
        return f"{found}.{suffix}"

    def _by_pattern(self, stem: str) -> str | None:
        for pattern, replacement in self._patterns.items():
            if match := re.fullmatch(pattern, stem):
                return match.expand(replacement)
        return None

    def _by_table(self, stem: str) -> str | None:
        if self._table is None:
            return None
        spellings = (
            f"model.{stem}",
            stem,
            stem.removeprefix("model."),
            stem.removeprefix("transformer."),
        )
        for spelling in spellings:
            if found := self._table.get_name(spelling):
                return found
        return None


def _without_prefix(conversion: Conversion, name: str) -> str:
    for prefix in conversion.tensor_prefixes:
        if name.startswith(prefix):
            return name.removeprefix(prefix)
    return re.sub(f"^{_MULTIMODAL_PREFIX}", "", name)


def _is_unused(conversion: Conversion, name: str) -> bool:
    patterns = [*_UNUSED, *conversion.unused_tensors]
    if not conversion.classifies:
        patterns.append(_CLASSIFIER)
    return any(re.search(pattern, name) for pattern in patterns)


def _is_own_output(
    conversion: Conversion, output: StoredTensor, stored: dict[str, StoredTensor]
) -> bool:
    """transformers ties the output matrix to the token table unless the two differ."""
    if not conversion.is_causal():
        return False
    if not conversion.config.get("tie_word_embeddings"):
        return True
    tables = [tensor for name, tensor in stored.items() if re.search(_TOKEN_TABLE, name)]
    return not any(_are_equal(output.values, table.values) for table in tables)


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    """Row by row, so that no array of their size is made."""
    return first.shape == second.shape and all(map(np.array_equal, first, second))


def _is_unused_bias(conversion: Conversion, gguf_name: str) -> bool:
    """transformers leaves a bias in the file where the configuration says that there is none."""
    for setting, pattern in conversion.optional_biases.items():
        if conversion.config.get(setting) is False and re.search(pattern, gguf_name):
            return True
    return False
