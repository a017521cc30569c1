"""The plan and the parts of an output of format 1, which are only ever read.

Such a plan lists each input's rows, and cuts them into shards. A part is named by its shard.
"""

import hashlib
import json
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.errors import MismatchError
from tokenmill.io.output.part_file import RECEIPT_KEY, Part
from tokenmill.io.output.receipt import Receipt
from tokenmill.io.output.store import Store, part_name
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.pieces import read_pieces, reading_errors
from tokenmill.io.source.reading import Reading
from tokenmill.io.source.schemas import unify
from tokenmill.io.stored_json import digest, from_json
from tokenmill.io.stored_schema import decode_schema, encode_schema

# How shards were sized without --shard-rows.
_PRODUCTS_IN_A_SECOND = {"exact": 120e9, "high": 300e9, "mixed": 350e9, "fast": 430e9}
_SECONDS_A_TOKEN = 2e-6
_SHORTEST_SECONDS = 2
_LONGEST_SECONDS = 60
_SHARDS_IN_SMALL_JOB = 64
_SHARD_BYTES = 32 << 20
_TOKENS_PER_ROW = 4
_BYTES_PER_ROW = 256


class Piece(NamedTuple):
    """Rows of a file that were read together."""

    rows: int
    tokens: int  # estimated
    bytes: int


class Input(msgspec.Struct):
    name: str  # absolute
    size: int
    modified: int
    sha256: str
    schema: str
    pieces: list[Piece]

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)


class RowRange(NamedTuple):
    """Rows of one piece, by their numbers in its file."""

    source: Input
    piece: Piece
    start: int
    stop: int


class OldPlan(msgspec.Struct, dict=True):
    fingerprint: dict[str, Any]
    models: list[dict[str, Any]]
    kept: str  # the schema of the input columns that are copied
    inputs: list[Input]
    windows: Input | None  # if the inputs are joined, the rows that shards cover instead
    shard_ends: list[int]  # counting rows across all sources
    sample_every: int

    @property
    def sources(self) -> list[Input]:
        return [self.windows] if self.windows else self.inputs

    @property
    def rows(self) -> int:
        return self.shard_ends[-1] if self.shard_ends else 0

    @cached_property
    def found(self) -> str:
        """The schema of all its sources."""
        return encode_schema(unify(decode_schema(source.schema) for source in self.sources))

    def bounds(self, shard: int) -> tuple[int, int]:
        start = self.shard_ends[shard - 1] if shard else 0
        return start, self.shard_ends[shard]

    @cached_property
    def _pieces(self) -> list[RowRange]:
        pieces = []
        for source in self.sources:
            row = 0
            for piece in source.pieces:
                if piece.rows:
                    pieces.append(RowRange(source, piece, row, row + piece.rows))
                row += piece.rows
        return pieces

    @cached_property
    def _piece_starts(self) -> list[int]:
        """In the whole job."""
        starts = [0]
        for whole in self._pieces:
            starts.append(starts[-1] + whole.piece.rows)
        return starts

    def ranges_of(self, shard: int) -> Iterator[RowRange]:
        start, stop = self.bounds(shard)
        starts = self._piece_starts
        for index in range(bisect_right(starts, start) - 1, bisect_left(starts, stop)):
            whole = self._pieces[index]
            shift = whole.start - starts[index]  # from a row of the job to one of the file
            yield whole._replace(
                start=max(whole.start, start + shift), stop=min(whole.stop, stop + shift)
            )

    @cached_property
    def identity(self) -> str:
        choices = []
        for model in self.models:
            arithmetic = model["arithmetic"]
            choices.append([arithmetic[name] for name in arithmetic if name != "accuracy"])
        return digest([self.fingerprint, choices, self.kept, self.sample_every])

    def shard_identity(self, shard: int) -> str:
        """What its part's footer must say."""
        first_row, _ = self.bounds(shard)
        rows = []
        for source, _, start, stop in self.ranges_of(shard):
            rows.append((source.name, source.sha256, start, stop))
        return digest([self.identity, first_row, rows])

    def receipt(self, shard: int, counts: dict[str, int]) -> Receipt:
        """In today's form. Its part has no ledger and no checksum."""
        return Receipt(
            job=self.identity,
            unit="",
            number=shard,
            counts=counts,
            found=self.found,
            kept=self.kept,
            arithmetic_version=self.fingerprint["arithmetic_version"],
            format=1,
        )

    def given_shard_rows(self, products_per_token: int) -> int | None:
        """The --shard-rows of its first run, which was not recorded and shows only in the cuts."""
        if len(self.shard_ends) < 2 or self._first_shard_is_full(products_per_token):
            return None
        size = self.shard_ends[0]
        for shard in range(len(self.shard_ends)):
            start, stop = self.bounds(shard)
            *_, last = self.ranges_of(shard)
            ends_a_run = stop - start < size and last.stop == last.source.rows
            if stop - start != size and not ends_a_run:
                return None
        *_, last = self.ranges_of(0)
        is_whole_first_run = last.stop == last.source.rows and self.shard_ends[1] != 2 * size
        return None if is_whole_first_run else size

    def _first_shard_is_full(self, products_per_token: int) -> bool:
        """Whether its last row is the one that reached a shard's nominal time or its bytes."""
        speed = _PRODUCTS_IN_A_SECOND[self.models[0]["arithmetic"]["precision"]]
        seconds_per_token = products_per_token / speed + _SECONDS_A_TOKEN
        pieces = [whole.piece for whole in self._pieces]
        tokens = sum(piece.tokens + _TOKENS_PER_ROW * piece.rows for piece in pieces)
        seconds = tokens * seconds_per_token / _SHARDS_IN_SMALL_JOB
        shard_tokens = min(max(seconds, _SHORTEST_SECONDS), _LONGEST_SECONDS) / seconds_per_token
        filled = 0.0
        row_fraction = 0.0
        for _, piece, start, stop in self.ranges_of(0):
            by_tokens = (piece.tokens / piece.rows + _TOKENS_PER_ROW) / shard_tokens
            by_bytes = (piece.bytes / piece.rows + _BYTES_PER_ROW) / _SHARD_BYTES
            row_fraction = max(by_tokens, by_bytes)
            filled += (stop - start) * row_fraction
        return math.isclose(filled, 1) or 1 < filled < 1 + row_fraction


class _Footer(msgspec.Struct):
    shard: str
    counts: dict[str, int]


def read_plan(store: Store) -> OldPlan:
    location = store.manifest_location
    try:
        return msgspec.convert(json.loads(location.read()), OldPlan)
    except ValueError:
        raise MismatchError(
            f"{location.name} is damaged; pass --overwrite to start again."
        ) from None


def committed_parts(store: Store, plan: OldPlan) -> list[Part]:
    """In order. Only their footers are read."""
    shards = range(len(plan.shard_ends))
    parts = store.map(partial(_read_part, store, plan), shards)
    return [part for part in parts if part]


def _read_part(store: Store, plan: OldPlan, shard: int) -> Part | None:
    location = store.folder / part_name(0, shard)
    try:
        file = location.open()
    except FileNotFoundError:
        return None
    with file:
        try:
            footer = from_json(pq.read_metadata(file).metadata[RECEIPT_KEY], _Footer)
        except (pa.ArrowException, OSError, KeyError, TypeError, ValueError):
            return None  # Arrow raises OSError for a footer that it cannot parse
    if footer.shard != plan.shard_identity(shard):
        return None
    return Part(location, plan.receipt(shard, footer.counts))


def input_hash(file: InputFile, reading: Reading) -> str:
    """What an `Input` has as its `sha256`."""
    total = hashlib.sha256()
    if file.location is None:
        for table, _ in read_pieces(file, reading):
            total.update(repr(table.to_pydict()).encode())
        return total.hexdigest()
    with reading_errors(file), file.location.open() as raw:
        while block := raw.read_buffer(1 << 20):
            total.update(block)
    return total.hexdigest()
