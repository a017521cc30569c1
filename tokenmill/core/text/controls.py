"""Rewrite a tokenizer's pipeline so that no text can become one of its control tokens.

Each control token is renamed to a mark that holds a random secret. That also keeps it from the
unigram and merge searches, which would otherwise find `</s>` in plain text.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenmill.core.text.vocabulary import Spec
from tokenmill.core.text.words.cuts import find_cuts

# Stands for the secret in the cache. Each `Splitter` puts its own in its place.
PLACEHOLDER = "tokenmillcontrolsecret"


class Facts(NamedTuple):
    """What a `Splitter` must know of its pipeline, without parsing the vocabulary again."""

    controls: dict[str, int]  # ids, by the tokens' real names
    literal: list[int]  # the added tokens, which are spelt as their text is
    byte_level: bool
    mecab: dict[str, Any] | None  # the arguments of a `MecabSplitter`
    cuts: Sequence[str] | None  # the fields of its `Cuts`


def control_mark(secret: str, token: int | str) -> str:
    return f"\x02{secret}{token}\x03"


def hide_controls(spec: Spec) -> bytes:
    """Two lines of JSON: the `Facts`, and then the pipeline. `spec` is changed on the way."""
    added = sorted(spec.get("added_tokens", []), key=lambda token: token["id"])
    facts = _facts(spec, added)
    marks = {name: control_mark(PLACEHOLDER, token) for name, token in facts.controls.items()}
    _rename_in_model(spec["model"], added, marks)
    for token in added:
        if token["special"]:
            token.update(content=marks[token["content"]], normalized=False, single_word=False)
    pipeline = {
        "normalizer": spec.get("normalizer") or None,
        "pre_tokenizer": spec.get("pre_tokenizer") or None,
        "model": spec["model"],
        "added_tokens": added,
    }
    return f"{json.dumps(facts._asdict())}\n{json.dumps(pipeline)}".encode()


def _facts(spec: Spec, added: list[Spec]) -> Facts:
    pre_tokenizer = spec.get("pre_tokenizer") or {}
    return Facts(
        controls={token["content"]: token["id"] for token in added if token["special"]},
        literal=[token["id"] for token in added],
        byte_level='"ByteLevel"' in json.dumps(pre_tokenizer),
        mecab=spec.get("mecab"),
        cuts=find_cuts(spec),
    )


def _rename_in_model(model: Spec, added: list[Spec], marks: dict[str, str]) -> None:
    """The added tokens join the vocabulary, so that each keeps its id under its new name."""
    vocabulary = model["vocab"]
    if isinstance(vocabulary, list):  # a unigram's tokens and scores, in the order of their ids
        vocabulary += [(token["content"], 0.0) for token in added if token["id"] >= len(vocabulary)]
        model["vocab"] = [(marks.get(token, token), score) for token, score in vocabulary]
    else:
        vocabulary |= {token["content"]: token["id"] for token in added}
        model["vocab"] = {marks.get(token, token): index for token, index in vocabulary.items()}
    if "merges" in model:
        model["merges"] = _merges_without(model["merges"], marks)
        model["dropout"] = None
    if model.get("unk_token") in marks:
        model["unk_token"] = marks[model["unk_token"]]


def _merges_without(merges: list[Any], marks: dict[str, str]) -> list[Any]:
    """Those that neither use a control token nor make one."""
    kept = []
    for merge in merges:
        pair = merge.split(" ") if isinstance(merge, str) else merge
        left, right = pair
        if left not in marks and right not in marks and left + right not in marks:
            kept.append(pair)
    return kept
