"""Decide from a tokenizer's pipeline where its texts can be cut without changing a token.

A text is cut before a space that has visible characters on both sides and, for some pipelines,
between an ASCII letter and a punctuation mark. A word is what lies between two cuts. A pipeline
gets cuts only if each of its steps is known to keep the two sides of one apart.
"""

import re
import string
from typing import NamedTuple

from tokenmill.core.text.splits import DIGIT, GPT2, SPLITS
from tokenmill.core.text.vocabulary import REPLACE_SPACES, SPACE, Spec, split_step, steps_of

# No contraction and no pattern of a word goes on from a letter with one of these.
_PUNCTUATION = ',.;:!?)"'
# Each changes a character with its marks, whatever is beside it, and leaves a space a space.
_LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "StripAccents", "NFC", "NFD", "NFKC", "NFKD"}
_SPLITS_AT_SPACES = {"BertPreTokenizer", "WhitespaceSplit", "Whitespace"}
_PATTERNS = {split.patterns for split in SPLITS.values() if split.by_words}
_PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}
# Gemma's, which finds nothing, since its normalizer has replaced the spaces.
_IDLE_SPLIT = split_step({"String": " "}, "MergedWithPrevious")
_SPANS_A_SPACE = re.compile(rf"[^\s{SPACE}][ {SPACE}]")
_VISIBLE_ASCII = re.compile("[!-~]+")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class Cuts(NamedTuple):
    punctuation: str = ""  # the marks that may start a word
    never_after: str = ""  # characters that may not end a word
    # If the pipeline treats a text's start specially, later words are tokenized after this word.
    context: str = ""


def find_cuts(spec: Spec) -> Cuts | None:
    """None if no place is known to be safe."""
    if spec.get("mecab"):
        return None
    normalizers = list(steps_of(spec.get("normalizer")))
    steps = list(steps_of(spec.get("pre_tokenizer")))
    cuts = (
        _of_split_at_spaces(normalizers, steps)
        or _of_patterns(normalizers, steps)
        or _of_merges(normalizers, steps, spec["model"])
    )
    # Control tokens become marks, which no cut falls in or beside.
    for token in spec.get("added_tokens", []):
        if cuts and not token["special"]:
            cuts = _sparing(token, cuts, normalizers)
    return cuts


def _types(steps: list[Spec]) -> set[str]:
    return {step["type"] for step in steps}


def _of_split_at_spaces(normalizers: list[Spec], steps: list[Spec]) -> Cuts | None:
    """WordPiece and unigram models, which never see two words at once."""
    if _types(steps) == {"BertPreTokenizer"} and _types(normalizers) <= _LOCAL_NORMALIZERS:
        return Cuts(_PUNCTUATION)
    if not steps or not _types(normalizers) <= _LOCAL_NORMALIZERS | {"Precompiled"}:
        return None
    for step in steps:
        if step["type"] not in _SPLITS_AT_SPACES and not _starts_each_word(step):
            return None
    return Cuts()


def _starts_each_word(step: Spec) -> bool:
    return (
        step["type"] == "Metaspace"
        and step.get("split", True)
        and step.get("prepend_scheme") != "first"
    )


def _of_patterns(normalizers: list[Spec], steps: list[Spec]) -> Cuts | None:
    """Byte-level BPE, whose patterns start a new piece at every cut."""
    patterns = []
    for step in steps:
        pattern = step.get("pattern", {}).get("Regex")
        if pattern and step == split_step({"Regex": pattern}, "Isolated"):
            patterns.append(pattern)
        elif step == {"type": "Digits", "individual_digits": True}:
            patterns.append(DIGIT)
        elif step["type"] != "ByteLevel" or step["add_prefix_space"] or step is not steps[-1]:
            return None
        elif step.get("use_regex", True):
            patterns.append(GPT2)
    if tuple(patterns) in _PATTERNS and _types(normalizers) <= {"NFC"}:
        return Cuts(_PUNCTUATION)
    return None


def _of_merges(normalizers: list[Spec], steps: list[Spec], model: Spec) -> Cuts | None:
    """SentencePiece's BPE sees a whole text, but joins only characters that some merge does."""
    if not _only_marks_spaces(normalizers, steps) or not _only_merges(model):
        return None
    joined = set()  # of two characters each
    for merge in model["merges"]:
        left, right = merge.split(" ") if isinstance(merge, str) else merge
        for half in (left, right):
            if half == model["unk_token"] or _BYTE_TOKEN.fullmatch(half):
                return None  # it stands for characters that it does not spell
        joined.add(left[-1:] + right[:1])
    never_after = "".join(sorted(pair[0] for pair in joined if pair[1:] == SPACE))
    punctuation = ""
    for mark in _PUNCTUATION:
        after_letters = (letter + mark for letter in string.ascii_letters)
        if mark in model["vocab"] and joined.isdisjoint(after_letters):
            punctuation += mark
    return _with_context(Cuts(punctuation, never_after))


def _only_marks_spaces(normalizers: list[Spec], steps: list[Spec]) -> bool:
    if normalizers:
        replaces = normalizers in ([REPLACE_SPACES], [_PREPEND_SPACE, REPLACE_SPACES])
        return replaces and steps in ([], [_IDLE_SPLIT])
    if len(steps) != 1 or steps[0]["type"] != "Metaspace":
        return False
    return steps[0]["replacement"] == SPACE and not steps[0].get("split", True)


def _only_merges(model: Spec) -> bool:
    """Unknown characters must keep a token, or their neighbours would meet."""
    whole_piece_rules = ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")
    if "merges" not in model or any(map(model.get, whole_piece_rules)):
        return False
    return bool(model.get("unk_token")) and SPACE in model["vocab"]


def _with_context(cuts: Cuts) -> Cuts | None:
    for letter in string.ascii_letters:
        if letter not in cuts.never_after:
            return cuts._replace(context=letter)
    return None


def _sparing(token: Spec, cuts: Cuts, normalizers: list[Spec]) -> Cuts | None:
    """The cuts that leave an added token as it is. Those are found before anything is split."""
    content = token["content"]
    if token.get("single_word") or token.get("rstrip") or _SPANS_A_SPACE.search(content):
        return None
    # A token that is itself normalized may gain a space.
    is_normalized = token.get("normalized") and not _types(normalizers) <= {"NFC"}
    if is_normalized and (cuts.context or not _VISIBLE_ASCII.fullmatch(content)):
        return None
    kept = [mark for mark in cuts.punctuation if mark not in content[1:]]
    cuts = cuts._replace(punctuation="".join(kept))
    if not cuts.context:
        return cuts
    # What follows the token starts as a new text does.
    never_after = "".join(sorted({*cuts.never_after, *content[-1:]}))
    return _with_context(cuts._replace(never_after=never_after))
