"""Split text into tokens. Text never becomes a control token unless it is marked first."""

import json
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import tokenizers

from tokenmill.core.ragged import Ragged
from tokenmill.core.text.controls import PLACEHOLDER, Facts, control_mark, hide_controls
from tokenmill.core.text.japanese import MecabSplitter
from tokenmill.core.text.texts import Texts
from tokenmill.core.text.vocabulary import SPACE, WAYS_ROUND, Spec
from tokenmill.core.text.words.cuts import Cuts
from tokenmill.errors import RequestError
from tokenmill.system import cache

if TYPE_CHECKING:
    from tokenmill.core.text.words.cache import WordCache

_SPEC_VERSION = 3
_PIECE_CHARACTERS = 1 << 17  # longer texts are split in pieces, to bound memory
_CONTEXT = 256  # characters on each side that are checked before a cut
_CUTS_TRIED = 1024
_WORD_GAP = re.compile(r"(?<=\w)\s")
_WHITE_SPACE = re.compile(r"\s")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# Byte-level vocabularies spell each unprintable byte with a character from U+0100 on.
_BYTE_ALPHABET = dict(enumerate([*range(33), *range(127, 161), 173], start=256))
# Texts go by words once this many characters have been split, so a small command loads no numba.
_CHARACTERS_BEFORE_WORDS = 1 << 14
_CHARACTERS_WORTH_CUTTING = 160  # in one call; the library alone is quicker for fewer
# Words are used only if they give the library's own tokens for these.
_PROBES = (
    "It's a test, isn't it? Yes: \"one (or two)\"; 12,345.6 more!",
    " A space first,  two  between,\ta tab.\n\nAnd one last ",
    ", \u00c9t\u00e9 e\u0301 \u0301 \u96ea \u306e\u99c5 \u0939\u093f \ufb01 \u00a8 x",
    "",
)


class Located(NamedTuple):
    ids: np.ndarray
    spans: np.ndarray  # [token, (first character, end)]
    word_starts: np.ndarray  # whether each token begins a word


class _Piece(NamedTuple):
    """Part of a long text. It begins with the end of the piece before, for context."""

    text: str
    origin: int  # where it begins in the whole text
    repeated: int  # the tokens of that context


class Splitter:
    def __init__(self, identity: str, label: str, read_spec: Callable[[], Spec]) -> None:
        """`read_spec` is called only if the cache has no pipeline for `identity`."""
        self.secret = secrets.token_hex(12)
        try:
            key = (identity, _SPEC_VERSION)
            stored = cache.fetch_bytes("tokenizer", key, label, lambda: hide_controls(read_spec()))
            facts, pipeline = stored.decode().split("\n")
            self._facts = Facts(**json.loads(facts))
            pipeline = pipeline.replace(PLACEHOLDER, self.secret)
            self._pipeline = tokenizers.Tokenizer.from_str(pipeline)
            if self._facts.mecab:
                mecab = MecabSplitter(**self._facts.mecab)
                self._pipeline.pre_tokenizer = tokenizers.pre_tokenizers.PreTokenizer.custom(mecab)
        except (RequestError, KeyboardInterrupt):
            raise
        except BaseException as error:  # the library raises bare Exceptions, and Rust's panics
            raise RequestError(
                f"The tokenizer of {label} is damaged ({error}); {WAYS_ROUND}."
            ) from None
        self.controls = self._facts.controls
        self.size: int = self._pipeline.get_vocab_size()
        self._characters_split = 0

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        if not self.controls:
            return re.compile("(?!)")  # which matches nothing
        longest_first = sorted(self.controls, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)))

    def mark_controls(self, text: str) -> str:
        """Make the control tokens that are spelt out in `text` count as such."""
        return self.control_pattern.sub(self._mark, text)

    def _mark(self, match: re.Match[str]) -> str:
        return control_mark(self.secret, self.controls[match[0]])

    def split(self, texts: Sequence[str]) -> Ragged:
        """Each text's tokens."""
        if len(texts) == 1 and len(texts[0]) <= _PIECE_CHARACTERS:
            return self._encode([texts[0]])
        sizes = _sizes(texts)
        if sizes.max(initial=0) > _PIECE_CHARACTERS:
            return Ragged.of([np.concatenate(list(self.stream(text))) for text in texts])
        characters = int(sizes.sum())
        self._characters_split += characters
        is_busy = self._characters_split >= _CHARACTERS_BEFORE_WORDS
        if is_busy and characters >= _CHARACTERS_WORTH_CUTTING and self._words:
            return self._words.split(Texts.of(texts))
        return self._encode(list(texts))

    @cached_property
    def _words(self) -> "WordCache | None":
        if self._facts.cuts is None:
            return None
        from tokenmill.core.text.words.cache import WordCache  # which loads numba

        words = WordCache(Cuts(*self._facts.cuts), self._encode)
        found = words.split(Texts.of(_PROBES))
        expected = self._encode(_PROBES)
        same_lengths = np.array_equal(found.lengths, expected.lengths)
        return words if same_lengths and np.array_equal(found.values, expected.values) else None

    def split_heads(self, texts: Sequence[str], count: int) -> tuple[Ragged, np.ndarray]:
        """At least the first `count` tokens of each text, and an estimate of how many it has."""
        enough = count + 8  # a cut can change only the last few tokens
        return self._split_heads(texts, enough, characters=5 * count + 128)

    def _split_heads(
        self, texts: Sequence[str], enough: int, characters: int
    ) -> tuple[Ragged, np.ndarray]:
        if _sizes(texts).max(initial=0) <= characters:
            tokens = self.split(texts)
            return tokens, tokens.lengths
        texts = list(texts)
        heads = [_head(text, characters) for text in texts]
        tokens = self.split(heads)
        whole = _sizes(texts)
        read = _sizes(heads)
        is_cut = read < whole
        counts = np.where(is_cut, tokens.lengths * whole // np.maximum(read, 1), tokens.lengths)
        (again,) = (is_cut & (tokens.lengths < enough)).nonzero()
        if len(again):
            sparse = [texts[index] for index in again]
            longer, their_counts = self._split_heads(sparse, enough, 3 * characters)
            tokens = tokens.replaced(again, longer)
            counts[again] = their_counts
        return tokens, counts

    def stream(self, text: str) -> Iterator[np.ndarray]:
        """The tokens of a text of any length, a piece at a time."""
        for piece in self._pieces(text):
            ids = self._encode_one(piece.text)
            yield np.array(ids[piece.repeated :], np.int32)

    def locate(self, text: str) -> Located:
        """Tokens with their places in `text`."""
        parts = [self._locate_piece(piece) for piece in self._pieces(text)]
        return Located(
            ids=np.concatenate([part.ids for part in parts]),
            spans=np.concatenate([part.spans for part in parts]),
            word_starts=np.concatenate([part.word_starts for part in parts]),
        )

    def _locate_piece(self, piece: _Piece) -> Located:
        encoding = self._pipeline.encode(piece.text, add_special_tokens=False)
        ids = np.array(encoding.ids, np.int32)
        offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64)
        spans = offsets.reshape(-1, 2) + piece.origin
        words = np.array(encoding.word_ids, np.int64)
        word_starts = np.diff(words, prepend=-1) != 0
        new = slice(piece.repeated, None)
        return Located(ids[new], spans[new], word_starts[new])

    def _encode(self, texts: Sequence[str]) -> Ragged:
        rows = self._encode_lists(texts)
        ids = np.fromiter(chain.from_iterable(rows), np.int32)
        return Ragged.with_lengths(ids, list(map(len, rows)))

    def _encode_one(self, text: str) -> list[int]:
        return self._encode_lists([text])[0]

    def _encode_lists(self, texts: Sequence[str]) -> list[list[int]]:
        if len(texts) == 1 and len(texts[0]) < 1024:  # not worth waking the library's threads
            return [self._pipeline.encode(texts[0], add_special_tokens=False).ids]
        encodings = self._pipeline.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _pieces(self, text: str) -> Iterator[_Piece]:
        start = 0
        repeated = 0
        while True:
            origin = max(0, start - _CONTEXT)
            end, context_tokens = self._next_cut(text, start + _PIECE_CHARACTERS)
            yield _Piece(text[origin:end], origin, repeated)
            if end >= len(text):
                return
            start = end
            repeated = context_tokens

    def _next_cut(self, text: str, position: int) -> tuple[int, int]:
        """A place where the tokens before do not depend on the text after.

        With it comes the number of tokens in the context before it.
        """
        for _ in range(_CUTS_TRIED):
            if position >= len(text):
                break
            gap = _WORD_GAP.search(text, position, position + _PIECE_CHARACTERS)
            cut = gap.start() if gap else position
            before = self._encode_one(text[cut - _CONTEXT : cut])
            across = self._encode_one(text[cut - _CONTEXT : cut + _CONTEXT])
            if across[: len(before)] == before:
                return cut, len(before)
            position = cut + 1
        return len(text), 0

    def same_tokens(self, other: "Splitter") -> bool:
        """Added tokens aside: each converter spells those, and fills gaps, in its own way."""
        added = self._literal | other._literal
        ordinary = (token for token in range(min(self.size, other.size)) if token not in added)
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
        if self._facts.byte_level:
            return piece.translate(_BYTE_ALPHABET).encode("latin-1", "replace")
        if _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace(SPACE, " ").encode()

    @cached_property
    def _literal(self) -> frozenset[int]:
        return frozenset(self._facts.literal)

    def count_bytes(self, ids: np.ndarray) -> np.ndarray:
        """The bytes of text that each of these tokens stands for."""
        counts = self._byte_counts
        uncounted = np.unique(ids[counts[ids] < 0])
        for token in uncounted.tolist():
            counts[token] = len(self.spelling(token))
        return counts[ids]

    @cached_property
    def _byte_counts(self) -> np.ndarray:
        """By token, or -1 until it is needed. A model's table can outrun its vocabulary."""
        return np.full(self.size + (1 << 16), -1)


def _sizes(texts: Sequence[str]) -> np.ndarray:
    """Each text's characters or, where those are not at hand, its bytes, which are no fewer."""
    if isinstance(texts, Texts):
        return texts.utf8.lengths
    return np.array(list(map(len, texts)), np.int64)


def _head(text: str, characters: int) -> str:
    """At least that many characters, up to the next white space."""
    if len(text) <= characters:
        return text
    furthest = characters + _PIECE_CHARACTERS
    space = _WHITE_SPACE.search(text, characters, furthest)
    end = space.start() if space else furthest
    return text[:end]
