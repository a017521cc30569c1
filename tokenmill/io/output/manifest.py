"""The record of a job that its output folder keeps: its settings, and its frozen plan."""

import json
from typing import Any

import msgspec

from tokenmill.errors import MismatchError
from tokenmill.io.source.corpus import Source, digest
from tokenmill.io.source.reading import from_format_1
from tokenmill.io.stored_json import from_values

FORMAT_VERSION = 2


class StoredModel(msgspec.Struct, omit_defaults=True):
    label: str
    source: str  # names the model from any working directory
    paths: tuple[str, ...]
    sha256: str
    size: int
    arithmetic: dict[str, Any]  # the fields of the core's `Arithmetic`
    source_sha256: str | None = None  # of the folder, if it was converted. Format 1 has none

    @property
    def precision(self) -> str:
        return str(self.arithmetic["precision"])

    def as_dict(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))


class Verdict(msgspec.Struct, omit_defaults=True):
    """What an audit found, on comparing a shard's older results with today's."""

    fault: str | None = None  # why they must be computed again
    tokens: int = 0  # that its rows have today
    # Then the model's tokenizer or prompt has been mended, and any row's ids may have changed.
    token_counts_differ: bool = False


class OlderPart(msgspec.Struct, omit_defaults=True):
    """Results of an earlier arithmetic version. They count once an audit has found no fault."""

    arithmetic_version: int
    shard: str = ""  # the identity in its receipt. A finished single file has no receipts
    crc32: int | None = None  # of a part that has no checksum of its own
    verdict: Verdict | None = None

    @property
    def is_outdated(self) -> bool:
        return self.verdict is not None and self.verdict.fault is not None


class Manifest(msgspec.Struct):
    fingerprint: dict[str, Any]  # the settings that decide a row's result, by name
    models: list[StoredModel]
    arithmetic_version: int  # of every part but the `older_parts`
    identity: str = ""  # of the computation. It stays the same when inputs are added
    kept: str = ""  # the schema of the input columns that are copied
    keeps_partitions: bool = True  # whether folders such as lang=en give columns to copy
    inputs: list[Source] = []
    windows: Source | None = None  # if the inputs are joined, the rows that shards cover instead
    shard_ends: list[int] = []  # counting rows across all sources
    shard_rows: int | None = None  # as it was last given
    # A longer row is split into sections of this size.
    section_tokens: int = msgspec.field(default=0, name="share_tokens")
    sample_every: int = 1  # rows between those kept for comparing neighbours
    query_prompt: str | None = None  # for queries only, so it decides no row's result
    older_parts: dict[int, OlderPart] = {}  # by shard
    format: int = FORMAT_VERSION

    @property
    def sources(self) -> list[Source]:
        return [self.windows] if self.windows else self.inputs

    @property
    def rows(self) -> int:
        return self.shard_ends[-1] if self.shard_ends else 0

    def bounds(self, index: int) -> tuple[int, int]:
        """A shard's first row, and the row after its last."""
        start = self.shard_ends[index - 1] if index else 0
        return start, self.shard_ends[index]

    def owner(self) -> str:
        """A token that two drivers share only if they would write the same parts."""
        hashes = [source.sha256 for source in self.sources]
        return digest([self.identity, self.shard_ends, hashes])

    def set_identity(self) -> None:
        """It is stored, so that a later release need not be able to work it out."""
        arithmetic = [model.arithmetic for model in self.models]
        self.identity = _identity(
            [self.fingerprint, self.arithmetic_version], arithmetic, self.kept, self.sample_every
        )

    @staticmethod
    def from_json(data: bytes, name: str) -> "Manifest":
        try:
            values = json.loads(data)
            if values["format"] > FORMAT_VERSION:
                raise MismatchError(
                    f"{name} has format {values['format']}, from a later tokenmill; upgrade to "
                    "open it."
                )
            if values["format"] == 1:
                values = _from_format_1(values)
            return from_values(values, Manifest)
        except MismatchError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError):
            raise MismatchError(f"{name} is damaged; pass --overwrite to start again.") from None


def _identity(settings: object, arithmetic: list[dict[str, Any]], kept: str, every: int) -> str:
    choices = []
    for of_model in arithmetic:
        choices.append([value for name, value in of_model.items() if name != "accuracy"])
    return digest([settings, choices, kept, every])


def _from_format_1(values: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored no identity, and had the arithmetic version among its settings."""
    fingerprint = values["fingerprint"]
    arithmetic = [model["arithmetic"] for model in values["models"]]
    values["identity"] = _identity(fingerprint, arithmetic, values["kept"], values["sample_every"])
    values["arithmetic_version"] = fingerprint.pop("arithmetic_version")
    names = [source["name"] for source in values["inputs"]]
    values["fingerprint"] = from_format_1(fingerprint, names)
    values["keeps_partitions"] = False
    return values
