"""The one rule for start and end tokens. CLS is BOS, and SEP is EOS."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.gguf_file import GGUFFile
from tokenmill.core.models.batch import Tokens
from tokenmill.core.text.splits import SPLITS
from tokenmill.core.text.vocabulary import kind_of, split_name
from tokenmill.errors import RequestError

_NONE = np.zeros(0, np.int32)
# By vocabulary type: BOS id, EOS id, add BOS, add EOS.
_DEFAULTS = {
    "llama": (1, 2, True, False),
    "t5": (None, 1, False, True),
    "bert": (101, 102, True, True),
}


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
        for name, token, added in (
            ("bos", self.bos, self.add_bos),
            ("eos", self.eos, self.add_eos),
        ):
            if added and token is None:
                raise RequestError(
                    f"The model names no {name.upper()} token to add; pass --no-add-{name}."
                )

    @cached_property
    def _edges(self) -> list[np.ndarray]:
        return [
            np.array([self.bos] * self.add_bos, np.int32),
            np.array([self.eos] * self.add_eos, np.int32),
        ]

    def frame(self, body: np.ndarray) -> Framed:
        """The tokens of a text, with the edges that the model expects."""
        return Framed(self._edges[0], body, self._edges[1])

    def frame_as_given(self, ids: np.ndarray) -> Framed:
        """The same ids, with any edges that they already have recognised as such."""
        start = int(self.add_bos and len(ids) > 0 and ids[0] == self.bos)
        end = len(ids) - int(self.add_eos and len(ids) > start and ids[-1] == self.eos)
        return Framed(ids[:start], ids[start:end], ids[end:])

    def frame_once(self, ids: np.ndarray) -> Framed:
        """For a template's output: an edge that it wrote is not added a second time."""
        return self.frame(self.frame_as_given(ids).body)

    def frame_pair(self, first: np.ndarray, second: np.ndarray, limit: int) -> tuple[Tokens, bool]:
        """Two texts as one input, and whether it was cut. The longer text is cut first."""
        start, _, end = self.frame(_NONE)
        between = np.repeat(end, self.pair_separators)
        room = limit - len(start) - len(between) - len(end)
        if cut := len(first) + len(second) > room:
            shorter = min(len(first), len(second), room // 2)
            both_are_cut = min(len(first), len(second)) > shorter
            if len(first) > len(second) or (both_are_cut and self.pair_favours_first):
                sizes = (room - shorter, shorter)
            else:
                sizes = (shorter, room - shorter)
            first, second = first[: sizes[0]], second[: sizes[1]]
        ids = np.concatenate([start, first, between, second, end])
        boundary = len(ids) - len(second) - len(end)
        return Tokens(ids, 0, len(ids), boundary if self.pair_segments else None), cut


def special_from_gguf(file: GGUFFile) -> Special:
    def get(key: str, kind: type, default: Any) -> Any:
        value = file.get(f"tokenizer.ggml.{key}", kind, default)
        return default if kind is int and value is not None and not 0 <= value < 2**31 else value

    kind, split = kind_of(file), SPLITS.get(split_name(file) or "")
    architecture = file.get("general.architecture", str)
    bos, eos, add_bos, add_eos = _DEFAULTS.get(
        kind, (None, None, bool(split and split.add_bos), False)
    )
    bos = get("bos_token_id", int, get("cls_token_id", int, bos))
    eos = get("eos_token_id", int, get("seperator_token_id", int, eos))  # sic
    if kind == "bert":  # WordPiece models always have both, whatever old files' flags say
        bos, eos = get("cls_token_id", int, bos), get("seperator_token_id", int, eos)
    else:
        # RoBERTa and XLM-R were trained with both, too.
        roberta = architecture in ("bert", "nomic-bert-moe") and kind in ("t5", "gpt2")
        bos = 0 if roberta and bos is None else bos
        add_bos = get("add_bos_token", bool, add_bos or roberta) or kind == "gemma4"
        add_eos = get("add_eos_token", bool, add_eos or roberta)
    doubled = architecture == "bert" and kind in ("t5", "gpt2")
    separators = min(max(file.get("tokenmill.pair_separators", int, 1 + doubled), 0), 2)
    segments = file.get("tokenmill.pair_segments", bool, kind == "bert")
    favours_first = file.get("tokenmill.pair_favours_first", bool, False)
    return Special(bos, eos, add_bos, add_eos, separators, segments, favours_first)


def special_from_pipeline(pipeline: Any, bos: int | None, eos: int | None) -> Special:
    """What a `tokenizers.Tokenizer` adds. `bos` and `eos` stand where it adds nothing."""
    pipeline.no_padding()
    pipeline.no_truncation()
    single, pair = pipeline.encode("a"), pipeline.encode("a", "a")
    added = single.special_tokens_mask
    before = added.index(0) if 0 in added else len(added) // 2
    after = sum(added) - before
    if before > 1 or after > 1:
        raise RequestError("A tokenizer that adds several tokens at one end is not supported.")
    return Special(
        single.ids[0] if before else bos,
        single.ids[-1] if after else eos,
        bool(before),
        bool(after),
        sum(pair.special_tokens_mask) - before - after,
        any(pair.type_ids),
    )
