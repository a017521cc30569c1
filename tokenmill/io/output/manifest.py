"""The record of a job that its output folder keeps: its settings, and its frozen plan."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from tokenmill.errors import MismatchError
from tokenmill.io.source.corpus import Source, digest

# Format 1 is read as it is. It lacks `shard_rows`, `query_prompt` and its results' checksums.
FORMAT_VERSION = 2


@dataclass
class Manifest:
    fingerprint: dict[str, Any]  # all that decides a row's result, by name
    models: list[dict[str, Any]]  # the name, hash and arithmetic of each
    kept: str = ""  # the schema of the input columns that are copied
    inputs: list[Source] = field(default_factory=list)
    windows: Source | None = None  # if the inputs are joined, the rows that shards cover instead
    shard_ends: list[int] = field(default_factory=list)  # counting rows across all sources
    shard_rows: int | None = None  # as it was last given
    share_tokens: int = 0  # a longer row is scored in shares of this size
    sample_every: int = 1  # rows between those kept for comparing neighbours
    query_prompt: str | None = None  # for queries only, so it decides no row's result
    format: int = FORMAT_VERSION

    @property
    def sources(self) -> list[Source]:
        return [self.windows] if self.windows else self.inputs

    @property
    def rows(self) -> int:
        return self.shard_ends[-1] if self.shard_ends else 0

    @property
    def has_checksums(self) -> bool:
        return self.format >= 2

    def owner(self) -> str:
        """A token that two drivers share only if they would write the same parts."""
        return digest([self.identity(), self.shard_ends, [s.sha256 for s in self.sources]])

    def identity(self) -> str:
        """Of the computation. It stays the same when inputs are added."""
        arithmetic = [
            [value for name, value in model["arithmetic"].items() if name != "accuracy"]
            for model in self.models
        ]
        return digest([self.fingerprint, arithmetic, self.kept, self.sample_every])

    def to_json(self) -> bytes:
        return json.dumps(self.__dict__, default=asdict).encode()

    @staticmethod
    def from_json(data: bytes, name: str) -> "Manifest":
        try:
            values = json.loads(data)
            if values["format"] > FORMAT_VERSION:
                raise MismatchError(
                    f"{name} has format {values['format']}, from a later tokenmill; upgrade to "
                    "open it."
                )
            values["inputs"] = [Source(**source) for source in values["inputs"]]
            if values["windows"]:
                values["windows"] = Source(**values["windows"])
            return Manifest(**values)
        except MismatchError:
            raise
        except (ValueError, KeyError, TypeError):
            raise MismatchError(f"{name} is damaged; pass --overwrite to start again.") from None
