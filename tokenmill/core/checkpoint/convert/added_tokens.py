"""The tokens that transformers adds to a vocabulary, gathered from a folder's several files."""

from pathlib import Path
from typing import Any

import tokenizers

from tokenmill.core.checkpoint.convert.tokenizer_classes import Options, token_text
from tokenmill.core.checkpoint.folder import read_json
from tokenmill.core.text.vocabulary import Spec

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def tokens_by_role(options: Options) -> Options:
    """By keys such as `bos_token`. Each is a text, or a dict of its `content` and flags."""
    named = {}
    for name, token in options.items():
        if name.endswith("_token") and isinstance(token, str | dict) and token:
            named[name] = token
    extra = options.get("extra_special_tokens")
    if isinstance(extra, dict):
        named |= extra
    return named


def _special_tokens(options: Options) -> list[Any]:
    extra = options.get("extra_special_tokens")
    if not extra or isinstance(extra, dict):
        extra = options.get("additional_special_tokens") or []
    return [*tokens_by_role(options).values(), *extra]


def listed_tokens(folder: Path, options: Options, saved: Spec) -> list[Spec]:
    """The added tokens that have an id, in the order of their ids."""
    if "added_tokens_decoder" in options:
        by_id = {int(index): token for index, token in options["added_tokens_decoder"].items()}
    else:
        special = {token_text(token) for token in _special_tokens(options)}
        by_id = {}
        for text, index in read_json(folder / "added_tokens.json", {}).items():
            by_id[index] = {"content": text, "special": text in special}
        for token in saved["added_tokens"]:
            by_id[token["id"]] = token
    return [by_id[index] for index in sorted(by_id)]


def add_tokens(pipeline: Any, options: Options, listed: list[Spec]) -> None:
    """Add the listed tokens, and then any special ones that the pipeline still lacks."""
    named = set(map(token_text, tokens_by_role(options).values()))
    tokens = {token["content"]: token for token in listed}
    present = {token.content for token in pipeline.get_added_tokens_decoder().values()}
    for token in _special_tokens(options):
        text = token_text(token)
        flags = token if isinstance(token, dict) else {}
        if text not in tokens and text not in present:
            tokens[text] = flags | {"special": True}
    added = []
    for text, token in tokens.items():
        flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
        if text in named:
            flags["special"] = True
        added.append(tokenizers.AddedToken(text, **flags))
    pipeline.add_tokens(added)
