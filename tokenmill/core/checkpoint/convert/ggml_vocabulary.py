"""A tokenizer's vocabulary as llama.cpp reads it: the keys under `tokenizer.ggml`."""

import base64
import re
from typing import Any

from gguf.constants import TokenType

from tokenmill.core.text import splits
from tokenmill.core.text.vocabulary import SPACE, Spec, steps_of


def ggml_vocabulary(spec: Spec, ids: dict[str, int], size: int) -> dict[str, Any]:
    """`size` counts the rows of the model's table. A kind that llama.cpp lacks gives no keys."""
    vocabulary = _Vocabulary(spec, ids, size)
    model = spec["model"]
    if model["type"] == "WordPiece":
        metadata = _wordpiece(vocabulary)
    elif model["type"] == "Unigram":
        metadata = _unigram(vocabulary)
    elif model["type"] == "BPE" and vocabulary.has_step("ByteLevel"):
        metadata = _byte_level_bpe(vocabulary)
    elif model["type"] == "BPE" and model["byte_fallback"]:
        metadata = _sentencepiece(vocabulary)
    else:
        return {}
    metadata["tokens"] = vocabulary.tokens
    metadata["token_type"] = [int(token_type) for token_type in vocabulary.types]
    return metadata


class _Vocabulary:
    """A token and a type for each row of the model's table. Each kind then amends them."""

    def __init__(self, spec: Spec, ids: dict[str, int], size: int) -> None:
        self.model = spec["model"]
        self.steps = [*steps_of(spec["normalizer"]), *steps_of(spec["pre_tokenizer"])]
        self.tokens = [f"[PAD{index}]" for index in range(size)]
        self.types = [TokenType.UNUSED] * size
        for token, index in ids.items():
            if index < size:
                self.tokens[index] = token
                self.types[index] = TokenType.NORMAL
        for added in spec["added_tokens"]:
            if added["id"] < size:
                token_type = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
                self.types[added["id"]] = token_type

    def step(self, kind: str) -> Spec:
        """The last step of that kind, or an empty one."""
        for step in reversed(self.steps):
            if step["type"] == kind:
                return step
        return {}

    def has_step(self, kind: str) -> bool:
        return bool(self.step(kind))

    def adds_space_prefix(self) -> bool:
        scheme = self.step("Metaspace").get("prepend_scheme", "never")
        return self.has_step("Prepend") or scheme != "never"


def _wordpiece(vocabulary: _Vocabulary) -> dict[str, Any]:
    # The file marks the start of a word, where the original marks a continuation.
    for index, token in enumerate(vocabulary.tokens):
        if vocabulary.types[index] != TokenType.NORMAL:
            continue
        if token.startswith("##") and token != "##":
            vocabulary.tokens[index] = token.removeprefix("##")
        else:
            vocabulary.tokens[index] = SPACE + token
    normalizer = vocabulary.step("BertNormalizer")
    lowercase = bool(normalizer.get("lowercase")) or vocabulary.has_step("Lowercase")
    return {
        "model": "bert",
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": normalizer.get("strip_accents"),
    }


def _unigram(vocabulary: _Vocabulary) -> dict[str, Any]:
    unknown = vocabulary.model["unk_id"]
    if unknown is not None:
        vocabulary.types[unknown] = TokenType.UNKNOWN
    size = len(vocabulary.tokens)
    scores = [float(score) for _, score in vocabulary.model["vocab"][:size]]
    scores += [0.0] * (size - len(scores))
    charsmap = vocabulary.step("Precompiled").get("precompiled_charsmap")
    collapses_spaces = vocabulary.has_step("WhitespaceSplit") or vocabulary.has_step("Replace")
    return {
        "model": "t5",
        "scores": scores,
        "add_space_prefix": vocabulary.adds_space_prefix(),
        "remove_extra_whitespaces": collapses_spaces,
        "precompiled_charsmap": base64.b64decode(charsmap) if charsmap else None,
    }


def _byte_level_bpe(vocabulary: _Vocabulary) -> dict[str, Any]:
    return {
        "model": "gpt2",
        "merges": [" ".join(merge) for merge in vocabulary.model["merges"]],
        "pre": _split_name(vocabulary.steps, vocabulary.model["ignore_merges"]),
    }


def _sentencepiece(vocabulary: _Vocabulary) -> dict[str, Any]:
    """The earlier the merge that makes a token, the higher its score."""
    merges = vocabulary.model["merges"]
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        ranks.setdefault("".join(merge), rank)
    for index, token in enumerate(vocabulary.tokens):
        if re.fullmatch("<0x..>", token):
            vocabulary.types[index] = TokenType.BYTE
    return {
        "model": "llama",
        "scores": [-float(ranks.get(token, len(merges))) for token in vocabulary.tokens],
        "add_space_prefix": vocabulary.adds_space_prefix(),
    }


def _split_name(steps: list[Spec], whole_words: bool) -> str | None:
    """The `pre` name with these patterns, and if possible with the same `whole_words`."""
    patterns = []
    for step in steps:
        if step["type"] == "Split":
            patterns.append(step["pattern"].get("Regex"))
        elif step["type"] == "Digits":
            patterns.append(splits.DIGIT if step["individual_digits"] else splits.DIGIT + "+")
        elif step["type"] == "ByteLevel" and step["use_regex"]:
            patterns.append(splits.GPT2)
    names = [name for name, split in splits.SPLITS.items() if split.patterns == tuple(patterns)]
    for name in names:
        if splits.SPLITS[name].whole_words == whole_words:
            return name
    return names[0] if names else None
