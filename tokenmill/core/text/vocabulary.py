"""Describe a GGUF's vocabulary as a `tokenizers` pipeline, from its metadata alone."""

import base64
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from gguf.constants import TokenType

from tokenmill.core.gguf_file import GGUFFile, Strings
from tokenmill.core.text.splits import SPLITS, Split
from tokenmill.errors import RequestError

Spec = dict[str, Any]  # the contents of a tokenizer.json

SPACE = "\u2581"
ORIGINAL_KEY = "tokenizer.huggingface.json"
UNIMPLEMENTED_KEY = "tokenmill.unimplemented_tokenizer"
WAYS_ROUND = "give --tokenizer tokenizer.json, or token ids with --input-type ids"
_CONTROL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
# Some files mark these as ordinary, so that a user's text could start or end a turn.
_TURN_MARKERS = {
    "</s>",
    "<eos>",
    "<|endoftext|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<start_of_turn>",
    "<|im_start|>",
}
_RAW_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}


def steps_of(component: Spec | None) -> Iterator[Spec]:
    """The steps of a normalizer or a pre-tokenizer, in order."""
    if component and component["type"] == "Sequence":
        for step in component.get("normalizers") or component.get("pretokenizers") or ():
            yield from steps_of(step)
    elif component:
        yield component


def kind_of(file: GGUFFile) -> str:
    return str(file.get("tokenizer.ggml.model", str, "none"))


def split_name(file: GGUFFile) -> str | None:
    if kind_of(file) == "gemma4":
        return "gemma4"
    certain = "gpt-2" if file.get("general.architecture", str) == "gpt2" else None
    return file.get("tokenizer.ggml.pre", str, certain) if kind_of(file) == "gpt2" else None


def read_spec(file: GGUFFile) -> Spec:
    if needed := file.get(UNIMPLEMENTED_KEY, str):
        raise RequestError(f"The model's tokenizer ({needed}) is not implemented; {WAYS_ROUND}.")
    if (original := file.get(ORIGINAL_KEY, str)) is not None:
        return dict(json.loads(original))
    kind = kind_of(file)
    if kind in ("none", "no_vocab"):
        raise RequestError(f"The model has no vocabulary; {WAYS_ROUND}.")
    if kind not in _BUILDERS:
        raise RequestError(f"The vocabulary type {kind} is not supported; {WAYS_ROUND}.")
    vocabulary = _Vocabulary(file)
    return _BUILDERS[kind](vocabulary) | {"added_tokens": vocabulary.added_tokens()}


class _Vocabulary:
    def __init__(self, file: GGUFFile) -> None:
        self.file = file
        self.tokens = self.strings("tokens")
        self.types = self._numbers("token_type", TokenType.NORMAL)
        self.scores = self._numbers("scores", 0.0)

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        return self.file.get(f"tokenizer.ggml.{key}", kind, default)

    def strings(self, key: str) -> list[str]:
        if (strings := self.get(key, Strings)) is None:
            raise RequestError(f"The model's vocabulary lacks its {key}; {WAYS_ROUND}.")
        return list(strings.decode())

    def _numbers(self, key: str, default: float) -> list[Any]:
        values = self.get(key, np.ndarray, np.full(len(self.tokens), default))
        return list(values[: len(self.tokens)].tolist())

    def unknown(self, default: int) -> int:
        marked = self.types.index(TokenType.UNKNOWN) if TokenType.UNKNOWN in self.types else default
        return int(self.get("unknown_token_id", int, marked))

    def ids(self) -> dict[str, int]:
        return {token: index for index, token in reversed(list(enumerate(self.tokens)))}

    def added_tokens(self) -> list[Spec]:
        name = self.file.get("general.name", str, "").lower()
        phi3 = (
            "phi3" in name
            or "phi-3" in name
            or self.file.get("general.architecture", str) == "phi3"
        )
        added = []
        for index, (token, kind) in enumerate(zip(self.tokens, self.types, strict=True)):
            if token and (kind in _CONTROL_TYPES or kind == TokenType.USER_DEFINED):
                # The file does not record which tokens swallow the spaces beside them.
                lstrip = token in ("<mask>", "[MASK]") and kind_of(self.file) != "llama"
                rstrip = (
                    phi3
                    and kind_of(self.file) == "llama"
                    and token not in ("<unk>", "<s>", "<|endoftext|>")
                )
                special = kind in _CONTROL_TYPES or token in _TURN_MARKERS
                added.append(
                    added_token(index, token, special) | {"lstrip": lstrip, "rstrip": rstrip}
                )
        return added


def added_token(index: int, content: str, special: bool) -> Spec:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": index, "content": content, "special": special} | flags


def _wordpiece(v: _Vocabulary) -> Spec:
    # The file marks the start of a word, where the original marks a continuation.
    for index, (token, kind) in enumerate(zip(v.tokens, v.types, strict=True)):
        if token.startswith(SPACE) and len(token) > 1:
            v.tokens[index] = token[1:]
        elif kind == TokenType.NORMAL and not (token.startswith("[") and token.endswith("]")):
            v.tokens[index] = "##" + token
    ordinary = (t for t, kind in zip(v.tokens, v.types, strict=True) if kind == TokenType.NORMAL)
    cased = sum(token.isascii() and token.istitle() and token.isalpha() for token in ordinary) > 20
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "lowercase": v.get("normalizer.lowercase", bool, not cased),
            "strip_accents": v.get("normalizer.strip_accents", bool),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": v.ids(),
            "unk_token": v.tokens[v.unknown(100)],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }


def _bpe(v: _Vocabulary) -> Spec:
    name = split_name(v.file)
    if name not in SPLITS:
        problem = f"has the unknown pre-tokenizer {name}" if name else "names no pre-tokenizer"
        raise RequestError(f"The model's vocabulary {problem}; {WAYS_ROUND}.")
    split: Split = SPLITS[name]
    steps: list[Spec] = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in split.patterns
    ]
    if split.byte_level:
        steps.append(
            {
                "type": "ByteLevel",
                "add_prefix_space": False,
                "trim_offsets": False,
                "use_regex": False,
            }
        )
    # The left half of a merge can itself be a space.
    merges = [
        (merge[: (cut := merge.index(" ", 1))], merge[cut + 1 :]) for merge in v.strings("merges")
    ]
    return {
        "normalizer": {"type": "NFC"} if split.nfc else None if split.byte_level else _RAW_SPACES,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {
            "type": "BPE",
            "vocab": v.ids(),
            "merges": merges,
            "ignore_merges": split.whole_words,
            "byte_fallback": not split.byte_level,
        },
    }


def _sentencepiece(v: _Vocabulary) -> Spec:
    """SentencePiece joins the pair that makes the best-scoring token: BPE, ranked by score."""
    ids = {
        t: i for t, i in v.ids().items() if v.types[i] in (TokenType.NORMAL, TokenType.USER_DEFINED)
    }
    scored = len({v.scores[i] for i in ids.values()}) > 1
    ranked = sorted(
        (
            (-v.scores[i], -cut, cut - len(token)) if scored else (i, cut, 0),
            token[:cut],
            token[cut:],
        )
        for token, i in ids.items()
        for cut in range(1, min(len(token), 256))
        if token[:cut] in ids and token[cut:] in ids
    )
    prefix = (
        [{"type": "Prepend", "prepend": SPACE}] if v.get("add_space_prefix", bool, True) else []
    )
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*prefix, _RAW_SPACES]},
        "model": {
            "type": "BPE",
            "vocab": v.ids(),
            "merges": [merge[1:] for merge in ranked],
            "unk_token": v.tokens[v.unknown(0)],
            "fuse_unk": True,
            "byte_fallback": True,
        },
    }


def _unigram(v: _Vocabulary) -> Spec:
    normalizers: list[Spec] = [{"type": "NFC"}] if v.get("normalizer.nfc", bool) else []
    if (charsmap := v.get("precompiled_charsmap", np.ndarray)) is not None:
        encoded = base64.b64encode(charsmap.tobytes()).decode()
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": encoded})
    collapse = v.get("remove_extra_whitespaces", bool, False)
    prefix = collapse or v.get("add_space_prefix", bool, False)
    steps: list[Spec] = [{"type": "WhitespaceSplit"}] if collapse else []
    steps.append(
        {
            "type": "Metaspace",
            "replacement": SPACE,
            "prepend_scheme": "always" if prefix else "never",
        }
    )
    # Fillers such as [PAD250001] are not text.
    for index, kind in enumerate(v.types):
        if kind == TokenType.UNUSED and v.tokens[index].startswith("[PAD"):
            v.types[index], v.scores[index] = TokenType.CONTROL, 0.0
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {
            "type": "Unigram",
            "unk_id": v.unknown(2),
            "vocab": list(zip(v.tokens, v.scores, strict=True)),
        },
    }


_BUILDERS = {
    "bert": _wordpiece,
    "gpt2": _bpe,
    "gemma4": _bpe,
    "llama": _sentencepiece,
    "t5": _unigram,
}
