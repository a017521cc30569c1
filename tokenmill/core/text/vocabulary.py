"""Describe a GGUF's vocabulary as a `tokenizers` pipeline, from its metadata alone."""

import base64
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from gguf.constants import TokenType

from tokenmill.core.gguf_file import GGUFFile, Strings
from tokenmill.core.text.splits import SPLITS
from tokenmill.errors import RequestError

Spec = dict[str, Any]  # the contents of a tokenizer.json

SPACE = "\u2581"
ORIGINAL_KEY = "tokenizer.huggingface.json"
UNIMPLEMENTED_KEY = "tokenmill.unimplemented_tokenizer"
WAYS_ROUND = "give --tokenizer tokenizer.json, or token ids with --input-type ids"
_CONTROL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
_ADDED_TYPES = (*_CONTROL_TYPES, TokenType.USER_DEFINED)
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
REPLACE_SPACES: Spec = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_TO_BYTES = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}


def split_step(pattern: Spec, behavior: str) -> Spec:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


def steps_of(component: Spec | None) -> Iterator[Spec]:
    """The steps of a normalizer or a pre-tokenizer, in order."""
    if not component:
        return
    if component["type"] != "Sequence":
        yield component
        return
    for step in component.get("normalizers") or component.get("pretokenizers") or ():
        yield from steps_of(step)


def kind_of(file: GGUFFile) -> str:
    """The type of the vocabulary, which llama.cpp names after the first model that had it."""
    return str(file.get("tokenizer.ggml.model", str, "none"))


def split_name(file: GGUFFile) -> str | None:
    """The name in `SPLITS` of a BPE vocabulary's pre-tokenizer."""
    kind = kind_of(file)
    if kind == "gemma4":
        return "gemma4"
    if kind != "gpt2":
        return None
    # Old files name none. Only GPT-2's own can be known.
    default = "gpt-2" if file.get("general.architecture", str) == "gpt2" else None
    return file.get("tokenizer.ggml.pre", str, default)


def read_spec(file: GGUFFile) -> Spec:
    if needed := file.get(UNIMPLEMENTED_KEY, str):
        raise RequestError(f"The model's tokenizer ({needed}) is not implemented; {WAYS_ROUND}.")
    original = file.get(ORIGINAL_KEY, str)
    if original is not None:
        return dict(json.loads(original))
    kind = kind_of(file)
    if kind in ("none", "no_vocab"):
        raise RequestError(f"The model has no vocabulary; {WAYS_ROUND}.")
    if kind not in _BUILDERS:
        raise RequestError(f"The vocabulary type {kind} is not supported; {WAYS_ROUND}.")
    vocabulary = _Vocabulary(file)
    spec = _BUILDERS[kind](vocabulary)  # which may respell tokens and change their types
    return spec | {"added_tokens": vocabulary.added_tokens()}


class _Vocabulary:
    def __init__(self, file: GGUFFile) -> None:
        self.file = file
        self.tokens = self.strings("tokens")
        self.types = self._numbers("token_type", TokenType.NORMAL)
        self.scores = self._numbers("scores", 0.0)

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        return self.file.get(f"tokenizer.ggml.{key}", kind, default)

    def strings(self, key: str) -> list[str]:
        strings = self.get(key, Strings)
        if strings is None:
            raise RequestError(f"The model's vocabulary lacks its {key}; {WAYS_ROUND}.")
        return list(strings.decode())

    def _numbers(self, key: str, default: float) -> list[Any]:
        values = self.get(key, np.ndarray, np.full(len(self.tokens), default))
        return list(values[: len(self.tokens)].tolist())

    def unknown_id(self, default: int) -> int:
        if TokenType.UNKNOWN in self.types:
            default = self.types.index(TokenType.UNKNOWN)
        return int(self.get("unknown_token_id", int, default))

    def ids(self) -> dict[str, int]:
        """A token that is listed twice has its first id."""
        return {token: index for index, token in reversed(list(enumerate(self.tokens)))}

    def added_tokens(self) -> list[Spec]:
        # The file does not record which tokens swallow the spaces beside them.
        is_sentencepiece = kind_of(self.file) == "llama"
        strips_right = is_sentencepiece and _is_phi3(self.file)
        added = []
        for index, (token, token_type) in enumerate(zip(self.tokens, self.types, strict=True)):
            if not token or token_type not in _ADDED_TYPES:
                continue
            added_token = {
                "id": index,
                "content": token,
                "special": token_type in _CONTROL_TYPES or token in _TURN_MARKERS,
                "single_word": False,
                "lstrip": token in ("<mask>", "[MASK]") and not is_sentencepiece,
                "rstrip": strips_right and token not in ("<unk>", "<s>", "<|endoftext|>"),
                "normalized": False,
            }
            added.append(added_token)
        return added


def _is_phi3(file: GGUFFile) -> bool:
    """Some of its files have Llama's architecture, and only their name tells."""
    name = file.get("general.name", str, "").lower()
    return "phi3" in name or "phi-3" in name or file.get("general.architecture", str) == "phi3"


def _wordpiece(vocabulary: _Vocabulary) -> Spec:
    # The file marks the start of a word, where the original marks a continuation.
    tokens = vocabulary.tokens
    for index, (token, token_type) in enumerate(zip(tokens, vocabulary.types, strict=True)):
        if token.startswith(SPACE) and len(token) > 1:
            tokens[index] = token[1:]
        elif token_type == TokenType.NORMAL and not _is_bracketed(token):
            tokens[index] = "##" + token
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "lowercase": vocabulary.get("normalizer.lowercase", bool, not _is_cased(vocabulary)),
            "strip_accents": vocabulary.get("normalizer.strip_accents", bool),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": vocabulary.ids(),
            "unk_token": tokens[vocabulary.unknown_id(default=100)],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }


def _is_bracketed(token: str) -> bool:
    return token.startswith("[") and token.endswith("]")


def _is_cased(vocabulary: _Vocabulary) -> bool:
    """Old files do not say, so the capitalised words are counted."""
    capitalised = 0
    for token, token_type in zip(vocabulary.tokens, vocabulary.types, strict=True):
        if (
            token_type == TokenType.NORMAL
            and token.istitle()
            and token.isascii()
            and token.isalpha()
        ):
            capitalised += 1
    return capitalised > 20


def _bpe(vocabulary: _Vocabulary) -> Spec:
    name = split_name(vocabulary.file)
    if name not in SPLITS:
        problem = f"has the unknown pre-tokenizer {name}" if name else "names no pre-tokenizer"
        raise RequestError(f"The model's vocabulary {problem}; {WAYS_ROUND}.")
    split = SPLITS[name]

    normalizer = None
    if split.nfc:
        normalizer = {"type": "NFC"}
    elif not split.byte_level:
        normalizer = REPLACE_SPACES

    steps = [split_step({"Regex": pattern}, "Isolated") for pattern in split.patterns]
    if split.byte_level:
        steps.append(_TO_BYTES)

    merges = []
    for merge in vocabulary.strings("merges"):
        space = merge.index(" ", 1)  # the left half can itself be a space
        merges.append((merge[:space], merge[space + 1 :]))
    return {
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {
            "type": "BPE",
            "vocab": vocabulary.ids(),
            "merges": merges,
            "ignore_merges": split.whole_words,
            "byte_fallback": not split.byte_level,
        },
    }


def _sentencepiece(vocabulary: _Vocabulary) -> Spec:
    normalizers: list[Spec] = []
    if vocabulary.get("add_space_prefix", bool, True):
        normalizers.append({"type": "Prepend", "prepend": SPACE})
    normalizers.append(REPLACE_SPACES)
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {
            "type": "BPE",
            "vocab": vocabulary.ids(),
            "merges": _merges_by_score(vocabulary),
            "unk_token": vocabulary.tokens[vocabulary.unknown_id(default=0)],
            "fuse_unk": True,
            "byte_fallback": True,
        },
    }


def _merges_by_score(vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the pair that makes the best-scoring token: BPE, ranked by score."""
    scores = vocabulary.scores
    ids = {}
    for token, index in vocabulary.ids().items():
        if vocabulary.types[index] in (TokenType.NORMAL, TokenType.USER_DEFINED):
            ids[token] = index
    has_scores = len({scores[index] for index in ids.values()}) > 1

    ranked = []
    for token, index in ids.items():
        for cut in range(1, min(len(token), 256)):
            left = token[:cut]
            if left not in ids:
                continue
            right = token[cut:]
            if right not in ids:
                continue
            if has_scores:  # among equals, the longer halves come first
                ranked.append(((-scores[index], -len(left), -len(right)), left, right))
            else:  # the ids are in the order of the merges
                ranked.append(((index, len(left), 0), left, right))
    return [(left, right) for _, left, right in sorted(ranked)]


def _unigram(vocabulary: _Vocabulary) -> Spec:
    normalizers: list[Spec] = []
    if vocabulary.get("normalizer.nfc", bool):
        normalizers.append({"type": "NFC"})
    charsmap = vocabulary.get("precompiled_charsmap", np.ndarray)
    if charsmap is not None:
        encoded = base64.b64encode(charsmap.tobytes()).decode()
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": encoded})

    steps: list[Spec] = []
    collapses_spaces = vocabulary.get("remove_extra_whitespaces", bool, False)
    if collapses_spaces:
        steps.append({"type": "WhitespaceSplit"})
    adds_prefix = collapses_spaces or vocabulary.get("add_space_prefix", bool, False)
    scheme = "always" if adds_prefix else "never"
    steps.append({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme})

    # Fillers such as [PAD250001] are not text.
    for index, token_type in enumerate(vocabulary.types):
        if token_type == TokenType.UNUSED and vocabulary.tokens[index].startswith("[PAD"):
            vocabulary.types[index] = TokenType.CONTROL
            vocabulary.scores[index] = 0.0
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {
            "type": "Unigram",
            "unk_id": vocabulary.unknown_id(default=2),
            "vocab": list(zip(vocabulary.tokens, vocabulary.scores, strict=True)),
        },
    }


_BUILDERS = {
    "bert": _wordpiece,
    "gpt2": _bpe,
    "gemma4": _bpe,
    "llama": _sentencepiece,
    "t5": _unigram,
}
