"""Split text into tokens. Text never becomes a control token unless it is marked first.

In the pipeline, each control token is renamed to a string that holds a random secret. That also
keeps it from the unigram and merge searches, which would otherwise find `</s>` in plain text.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from tokenmill.core.text.japanese import MecabSplitter
from tokenmill.core.text.vocabulary import SPACE, WAYS_ROUND, Spec
from tokenmill.errors import RequestError
from tokenmill.system import cache

_SPEC_VERSION = 2
_PLACEHOLDER = "tokenmillcontrolsecret"
_PIECE_CHARACTERS = 1 << 17  # longer texts are split in pieces, to bound memory
_CONTEXT = 256  # characters on each side that are checked before a cut
_WORD_GAP, _SPACE = re.compile(r"(?<=\w)\s"), re.compile(r"\s")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_REMEMBERED_BYTES = 32 << 20


class Located(NamedTuple):
    ids: np.ndarray
    spans: np.ndarray  # [token, (first character, end)]
    word_starts: np.ndarray  # whether each token begins a word


def _hide_controls(spec: Spec) -> bytes:
    """Two lines of JSON: facts about the pipeline, then the pipeline."""
    model, added = (
        spec["model"],
        sorted(spec.get("added_tokens", []), key=lambda token: token["id"]),
    )
    hidden = {t["content"]: f"\x02{_PLACEHOLDER}{t['id']}\x03" for t in added if t["special"]}
    if isinstance(vocabulary := model["vocab"], list):
        vocabulary += [(t["content"], 0.0) for t in added if t["id"] >= len(vocabulary)]
        model["vocab"] = [(hidden.get(token, token), score) for token, score in vocabulary]
    else:
        vocabulary |= {token["content"]: token["id"] for token in added}
        model["vocab"] = {hidden.get(token, token): index for token, index in vocabulary.items()}
    if "merges" in model:
        merges = (m.split(" ") if isinstance(m, str) else m for m in model["merges"])
        model["merges"] = [m for m in merges if hidden.keys().isdisjoint((*m, m[0] + m[1]))]
        model["dropout"] = None
    if model.get("unk_token") in hidden:
        model["unk_token"] = hidden[model["unk_token"]]
    normalizer, splitter = spec.get("normalizer") or {}, spec.get("pre_tokenizer") or {}
    facts = {
        "controls": {token["content"]: token["id"] for token in added if token["special"]},
        "literal": [token["id"] for token in added],
        "byte_level": '"ByteLevel"' in json.dumps(splitter),
        "mecab": spec.get("mecab"),
        "by_words": (normalizer.get("type"), splitter.get("type"))
        == ("BertNormalizer", "BertPreTokenizer")
        and not any(" " in token["content"] for token in added),
    }
    for token in added:
        if token["special"]:
            token.update(content=hidden[token["content"]], normalized=False, single_word=False)
    pipeline = {"normalizer": normalizer or None, "pre_tokenizer": splitter or None}
    pipeline |= {"model": model, "added_tokens": added}
    return f"{json.dumps(facts)}\n{json.dumps(pipeline)}".encode()


class Splitter:
    def __init__(self, identity: str, label: str, read_spec: Callable[[], Spec]) -> None:
        self.secret = secrets.token_hex(12)
        try:
            stored = cache.fetch_bytes(
                "tokenizer", (identity, _SPEC_VERSION), label, lambda: _hide_controls(read_spec())
            )
            facts, pipeline = stored.decode().split("\n")
            self._pipeline = tokenizers.Tokenizer.from_str(
                pipeline.replace(_PLACEHOLDER, self.secret)
            )
            self._facts = json.loads(facts)
            if mecab := self._facts["mecab"]:
                words = MecabSplitter(**mecab)
                self._pipeline.pre_tokenizer = tokenizers.pre_tokenizers.PreTokenizer.custom(words)
        except (RequestError, KeyboardInterrupt):
            raise
        except BaseException as error:  # the library raises bare Exceptions, and Rust's panics
            raise RequestError(
                f"The tokenizer of {label} is damaged ({error}); {WAYS_ROUND}."
            ) from None
        self.controls: dict[str, int] = self._facts["controls"]
        self.size: int = self._pipeline.get_vocab_size()
        self._words: dict[str, list[int]] = {}
        self._remembered = 0

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        return re.compile(
            "|".join(map(re.escape, sorted(self.controls, key=len, reverse=True))) or "(?!)"
        )

    def mark_controls(self, text: str) -> str:
        """Make the control tokens that are spelt out in `text` count as such."""
        return self.control_pattern.sub(
            lambda m: f"\x02{self.secret}{self.controls[m[0]]}\x03", text
        )

    def split(self, texts: Sequence[str]) -> list[np.ndarray]:
        short = [text for text in texts if len(text) <= _PIECE_CHARACTERS]
        by_words = self._facts["by_words"] and len(short) > 1
        lists = iter(self._split_by_words(short) if by_words else self._encode(short))
        return [
            np.array(next(lists), np.int32)
            if len(text) <= _PIECE_CHARACTERS
            else np.concatenate(list(self.stream(text)))
            for text in texts
        ]

    def split_heads(self, texts: Sequence[str], count: int) -> list[tuple[np.ndarray, int]]:
        """At least the first `count` tokens of each text, and an estimate of how many it has."""
        found: dict[int, tuple[np.ndarray, int]] = {}
        reach, enough = 5 * count + 128, count + 8  # a cut can change only the last few tokens
        while waiting := [i for i in range(len(texts)) if i not in found]:
            heads = [_head(texts[i], reach) for i in waiting]
            for i, head, ids in zip(waiting, heads, self.split(heads), strict=True):
                if len(head) == len(texts[i]) or len(ids) >= enough:
                    found[i] = ids, len(ids) * len(texts[i]) // len(head) if head else len(ids)
            reach *= 3
        return [found[i] for i in range(len(texts))]

    def stream(self, text: str) -> Iterator[np.ndarray]:
        for context, _, piece in self._pieces(text):
            yield np.array(self._encode([piece])[0][context:], np.int32)

    def locate(self, text: str) -> Located:
        """Tokens with their places in `text`."""
        parts = []
        for context, origin, piece in self._pieces(text):
            found = self._pipeline.encode(piece, add_special_tokens=False)
            spans = (
                np.fromiter(chain.from_iterable(found.offsets), np.int64).reshape(-1, 2) + origin
            )
            starts = np.diff(np.array(found.word_ids, np.int64), prepend=-1) != 0
            parts.append(
                (np.array(found.ids, np.int32)[context:], spans[context:], starts[context:])
            )
        return Located(*map(np.concatenate, zip(*parts, strict=True)))

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        if len(texts) == 1 and len(texts[0]) < 1024:  # not worth waking the library's threads
            return [self._pipeline.encode(texts[0], add_special_tokens=False).ids]
        return [
            found.ids for found in self._pipeline.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def _split_by_words(self, texts: Sequence[str]) -> list[list[int]]:
        """WordPiece never looks across a space, and most words of a corpus have come before."""
        if self._remembered > _REMEMBERED_BYTES:
            self._words, self._remembered = {}, 0
        known, rows = self._words, [text.split(" ") for text in texts]
        new = [word for word in dict.fromkeys(chain.from_iterable(rows)) if word not in known]
        known.update(zip(new, self._encode(new), strict=True))
        self._remembered += 200 * len(new) + 12 * sum(map(len, new))
        return [list(chain.from_iterable(map(known.__getitem__, words))) for words in rows]

    def _pieces(self, text: str) -> Iterator[tuple[int, int, str]]:
        """Overlapping pieces: how many tokens repeat the piece before, the origin, the text."""
        context = start = 0
        while True:
            origin = max(0, start - _CONTEXT)
            start, following = self._next_cut(text, start + _PIECE_CHARACTERS)
            yield context, origin, text[origin:start]
            if start >= len(text):
                return
            context = following

    def _next_cut(self, text: str, position: int) -> tuple[int, int]:
        """A place where the tokens before do not depend on the text after."""
        for _ in range(1024):
            if position >= len(text):
                break
            gap = _WORD_GAP.search(text, position, position + _PIECE_CHARACTERS)
            cut = gap.start() if gap else position
            before, across = (
                self._encode([text[cut - _CONTEXT : cut + more]])[0] for more in (0, _CONTEXT)
            )
            if across[: len(before)] == before:
                return cut, len(before)
            position = cut + 1
        return len(text), 0

    def same_tokens(self, other: "Splitter") -> bool:
        """Added tokens aside: each converter spells those, and fills gaps, in its own way."""
        apart = self._literal | other._literal
        ordinary = (token for token in range(min(self.size, other.size)) if token not in apart)
        return all(self.piece(token) == other.piece(token) for token in ordinary)

    def is_control(self, token: int) -> bool:
        return token in self._control_names

    def token_of(self, piece: str) -> int | None:
        """The ordinary token that the vocabulary spells so."""
        return self._pipeline.token_to_id(piece)

    def piece(self, token: int) -> str:
        """A token as its vocabulary spells it."""
        return self._control_names.get(token) or self._pipeline.id_to_token(token) or ""

    @cached_property
    def _control_names(self) -> dict[int, str]:
        return {token: name for name, token in self.controls.items()}

    def spelling(self, token: int) -> bytes:
        """The bytes of text that a token stands for."""
        piece = self.piece(token)
        if token in self._literal:
            return piece.replace(SPACE, " ").encode()
        if self._facts["byte_level"]:
            return piece.translate(_BYTE_ALPHABET).encode("latin-1", "replace")
        if _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace(SPACE, " ").encode()

    @cached_property
    def _literal(self) -> frozenset[int]:
        return frozenset(self._facts["literal"])

    def count_bytes(self, ids: np.ndarray) -> int:
        sizes = self._sizes
        for token in np.unique(ids[sizes[ids] < 0]).tolist():
            sizes[token] = len(self.spelling(token))
        return int(sizes[ids].sum())

    @cached_property
    def _sizes(self) -> Any:
        return np.full(self.size + (1 << 16), -1)


def _head(text: str, reach: int) -> str:
    if len(text) <= reach:
        return text
    space = _SPACE.search(text, reach, reach + _PIECE_CHARACTERS)
    return text[: space.start() if space else reach + _PIECE_CHARACTERS]


# Byte-level vocabularies spell each unprintable byte with a character from U+0100 on.
_BYTE_ALPHABET = dict(enumerate([*range(33), *range(127, 161), 173], start=256))
