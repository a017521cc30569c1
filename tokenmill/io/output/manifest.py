"""The record of a job that its output folder keeps: its settings, and its plan."""

import json
from typing import Any

import msgspec

from tokenmill.errors import MismatchError
from tokenmill.io.output.receipt import FORMAT_VERSION
from tokenmill.io.source.reading import from_format_1
from tokenmill.io.source.units import Unit
from tokenmill.io.stored_json import digest, from_values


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


class Manifest(msgspec.Struct):
    fingerprint: dict[str, Any]  # the settings that decide a row's result, by name
    models: list[StoredModel]
    arithmetic_version: int
    identity: str = ""  # of the computation. It stays the same when the inputs change
    generation: int = 0  # how often the output has been overwritten
    sample_every: int = 1  # one row in this many is kept for comparing neighbours
    keep: tuple[str, ...] | None = None  # the input columns to copy, as they were named
    query_prompt: str | None = None  # for queries only, so it decides no row's result
    shard_rows: int | None = None  # as it was last given
    root: str = ""  # the folder that the inputs' names start from
    units: list[Unit] = []
    # Once the plan is published: by each unit's id, its parts' content hashes.
    parts: dict[str, list[str]] = {}
    kept: str = ""  # and the schema of the input columns that they copy
    revision: int = 0  # how many plans the output has published
    format: int = FORMAT_VERSION

    @property
    def is_published(self) -> bool:
        return bool(self.parts)

    @property
    def part_count(self) -> int:
        """Of a published plan."""
        return sum(map(len, self.parts.values()))

    @property
    def limit(self) -> int | None:
        return self.fingerprint.get("limit")

    @property
    def unit_ids(self) -> list[str]:
        return [unit.id for unit in self.units]

    def set_identity(self) -> None:
        """It is stored, so that a later release need not be able to work it out."""
        choices = [model.arithmetic | {"accuracy": None} for model in self.models]
        settings = [self.fingerprint, self.arithmetic_version, self.sample_every]
        self.identity = digest([settings, choices, self.generation])

    @staticmethod
    def from_json(data: bytes, name: str) -> "Manifest":
        try:
            values = json.loads(data)
            if values["format"] > FORMAT_VERSION:
                raise MismatchError(
                    f"{name} has format {values['format']}, from a later tokenmill; upgrade to "
                    "open it."
                )
            if values["format"] == 1:  # it had the arithmetic version among its settings
                values["arithmetic_version"] = values["fingerprint"].pop("arithmetic_version")
                names = [source["name"] for source in values["inputs"]]
                values["fingerprint"] = from_format_1(values["fingerprint"], names)
            return from_values(values, Manifest)
        except MismatchError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError):
            raise MismatchError(f"{name} is damaged; pass --overwrite to start again.") from None
