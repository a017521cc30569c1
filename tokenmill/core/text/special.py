"""The one rule for start and end tokens. CLS is BOS, and SEP is EOS."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.gguf_file import GGUFFile
from tokenmill.core.ragged import Ragged, side_by_side
from tokenmill.core.text.splits import SPLITS
from tokenmill.core.text.vocabulary import kind_of, split_name
from tokenmill.errors import RequestError

_NO_TOKENS = np.zeros(0, np.int32)


class Framed(NamedTuple):
    """A row's tokens. Cutting shortens the body and keeps both edges."""

    start: np.ndarray
    body: np.ndarray
    end: np.ndarray

    def room(self, limit: int) -> int:
        return limit - len(self.start) - len(self.end)

    def ids(self, limit: int | None = None) -> np.ndarray:
        body = self.body if limit is None else self.body[: self.room(limit)]
        return np.concatenate([self.start, body, self.end])


class FramedPairs(NamedTuple):
    tokens: Ragged
    second_starts: np.ndarray  # [pair]: where its second text starts
    is_truncated: np.ndarray  # [pair]


@dataclass(frozen=True)
class Special:
    bos: int | None
    eos: int | None
    add_bos: bool
    add_eos: bool
    pair_separators: int = 1  # end tokens between the two texts of a pair
    pair_segments: bool = False  # whether the second text has a segment id of its own
    # Where both texts are cut, an odd token goes to the first one, and not to the longer one.
    pair_favours_first: bool = False

    def __post_init__(self) -> None:
        if self.add_bos and self.bos is None:
            raise RequestError("The model names no BOS token to add; pass --no-add-bos.")
        if self.add_eos and self.eos is None:
            raise RequestError("The model names no EOS token to add; pass --no-add-eos.")

    @cached_property
    def start(self) -> np.ndarray:
        return np.array([self.bos], np.int32) if self.add_bos else _NO_TOKENS

    @cached_property
    def end(self) -> np.ndarray:
        return np.array([self.eos], np.int32) if self.add_eos else _NO_TOKENS

    def frame(self, body: np.ndarray) -> Framed:
        """The tokens of a text, with the edges that the model expects."""
        return Framed(self.start, body, self.end)

    def frame_as_given(self, ids: np.ndarray) -> Framed:
        """The same ids, with any edges that they already have recognised as such."""
        start = 0
        end = len(ids)
        if self.add_bos and end > 0 and ids[0] == self.bos:
            start += 1
        if self.add_eos and end > start and ids[-1] == self.eos:
            end -= 1
        return Framed(ids[:start], ids[start:end], ids[end:])

    def frame_once(self, ids: np.ndarray) -> Framed:
        """For a template's output: an edge that it wrote is not added a second time."""
        return self.frame(self.frame_as_given(ids).body)

    def frame_all(self, bodies: Ragged, limit: int) -> Ragged:
        """As `frame` and then `Framed.ids`, for many texts at once."""
        start = Ragged.repeated(self.start, len(bodies))
        end = Ragged.repeated(self.end, len(bodies))
        return side_by_side([start, bodies.heads(self.room(limit)), end])

    def without_edges(self, tokens: Ragged) -> Ragged:
        """The bodies that `frame_as_given` finds."""
        skipped = np.zeros(len(tokens), np.int64)
        lengths = tokens.lengths.copy()
        if self.add_bos:
            (rows,) = lengths.nonzero()
            opened = rows[tokens.values[tokens.offsets[rows]] == self.bos]
            skipped[opened] = 1
            lengths[opened] -= 1
        if self.add_eos:
            (rows,) = lengths.nonzero()
            closed = rows[tokens.values[tokens.offsets[rows + 1] - 1] == self.eos]
            lengths[closed] -= 1
        return tokens.cut(skipped, lengths)

    def room(self, limit: int) -> int:
        """For a text's own tokens."""
        return limit - len(self.start) - len(self.end)

    def frame_pairs(self, first: Ragged, second: Ragged, limit: int) -> FramedPairs:
        """Each two texts as one input."""
        count = len(first)
        between = np.repeat(self.end, self.pair_separators)
        room = self.room(limit) - len(between)
        is_truncated = first.lengths + second.lengths > room
        if is_truncated.any():
            first_room = self._room_for_first(first.lengths, second.lengths, room)
            first = first.heads(np.where(is_truncated, first_room, room))
            second = second.heads(np.where(is_truncated, room - first_room, room))
        start = Ragged.repeated(self.start, count)
        middle = Ragged.repeated(between, count)
        end = Ragged.repeated(self.end, count)
        tokens = side_by_side([start, first, middle, second, end])
        return FramedPairs(tokens, first.lengths + len(self.start) + len(between), is_truncated)

    def _room_for_first(self, first: np.ndarray, second: np.ndarray, room: int) -> np.ndarray:
        """For texts of those lengths. The longer one is cut first."""
        shorter = np.minimum(first, second)
        smaller_room = np.minimum(shorter, room // 2)
        gets_more = first > second
        if self.pair_favours_first:
            gets_more |= shorter > smaller_room  # both are cut
        return np.where(gets_more, room - smaller_room, smaller_room)


def special_from_gguf(file: GGUFFile) -> Special:
    """What the file says, and for what old files leave out, what such models were trained with."""
    kind = kind_of(file)
    architecture = file.get("general.architecture", str)
    usual = _usual_special(file)

    bos = _token_id(file, "cls_token_id", usual.bos)
    eos = _token_id(file, "seperator_token_id", usual.eos)  # sic
    bos = _token_id(file, "bos_token_id", bos)
    eos = _token_id(file, "eos_token_id", eos)
    if kind == "bert":  # WordPiece models always have CLS and SEP, whatever old files' flags say
        bos = _token_id(file, "cls_token_id", bos)
        eos = _token_id(file, "seperator_token_id", eos)
        add_bos = True
        add_eos = True
    else:
        add_bos = file.get("tokenizer.ggml.add_bos_token", bool, usual.add_bos) or kind == "gemma4"
        add_eos = file.get("tokenizer.ggml.add_eos_token", bool, usual.add_eos)

    usual_separators = 2 if architecture == "bert" and _is_roberta(file) else 1
    separators = file.get("tokenmill.pair_separators", int, usual_separators)
    return Special(
        bos,
        eos,
        add_bos,
        add_eos,
        pair_separators=min(max(separators, 0), 2),
        pair_segments=file.get("tokenmill.pair_segments", bool, kind == "bert"),
        pair_favours_first=file.get("tokenmill.pair_favours_first", bool, False),
    )


class _Usual(NamedTuple):
    bos: int | None
    eos: int | None
    add_bos: bool
    add_eos: bool


def _usual_special(file: GGUFFile) -> _Usual:
    """For the file's type of vocabulary."""
    kind = kind_of(file)
    if kind == "bert":
        return _Usual(bos=101, eos=102, add_bos=True, add_eos=True)
    if kind == "llama":
        return _Usual(bos=1, eos=2, add_bos=True, add_eos=False)
    if kind == "t5":
        usual = _Usual(bos=None, eos=1, add_bos=False, add_eos=True)
    else:
        split = SPLITS.get(split_name(file) or "")
        add_bos = split is not None and split.add_bos
        usual = _Usual(bos=None, eos=None, add_bos=add_bos, add_eos=False)
    if _is_roberta(file):
        return usual._replace(bos=0, add_bos=True, add_eos=True)
    return usual


def _is_roberta(file: GGUFFile) -> bool:
    """Or XLM-R: BERT's layers, with a vocabulary that is not WordPiece."""
    is_bert = file.get("general.architecture", str) in ("bert", "nomic-bert-moe")
    return is_bert and kind_of(file) in ("t5", "gpt2")


def _token_id(file: GGUFFile, key: str, default: int | None) -> int | None:
    """Some files store -1, signed or not, for a token that the model lacks."""
    token = file.get(f"tokenizer.ggml.{key}", int)
    if token is None or not 0 <= token < 2**31:
        return default
    return token


def special_from_pipeline(pipeline: Any, bos: int | None, eos: int | None) -> Special:
    """What a `tokenizers.Tokenizer` adds. `bos` and `eos` stand where it adds nothing."""
    pipeline.no_padding()
    pipeline.no_truncation()
    single = pipeline.encode("a")
    pair = pipeline.encode("a", "a")
    mask = single.special_tokens_mask  # 1 for each token that was added
    before = mask.index(0) if 0 in mask else len(mask) // 2
    after = sum(mask) - before
    if before > 1 or after > 1:
        raise RequestError("A tokenizer that adds several tokens at one end is not supported.")
    return Special(
        bos=single.ids[0] if before == 1 else bos,
        eos=single.ids[-1] if after == 1 else eos,
        add_bos=before == 1,
        add_eos=after == 1,
        pair_separators=sum(pair.special_tokens_mask) - before - after,
        pair_segments=any(pair.type_ids),
    )
