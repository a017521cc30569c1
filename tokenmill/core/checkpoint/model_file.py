"""Open the GGUF that a MODEL argument names, converting it first if need be."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenmill.core.checkpoint.damage import refuse_zeroed
from tokenmill.core.checkpoint.source import Source, find_source, restamp, sha256_of, stamp
from tokenmill.core.gguf_file import GGUFFile, Strings, split_paths
from tokenmill.core.models import read_transformer
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.text.splitter import Splitter
from tokenmill.core.text.vocabulary import read_spec
from tokenmill.errors import JobError, RequestError
from tokenmill.system import cache

_CONVERTER_VERSION = 2


class ModelFile:
    def __init__(self, paths: Sequence[Path], label: str, folder: Source | None = None) -> None:
        """`folder` is what the file was converted from."""
        self.file = GGUFFile([path.absolute() for path in paths])
        self.label = label
        self.folder = folder
        self._stamps = [stamp(path) for path in self.file.paths]

    @cached_property
    def transformer(self) -> Transformer:
        transformer = read_transformer(self.file)
        refuse_zeroed(self.file, self.label)
        return transformer

    @cached_property
    def splitter(self) -> Splitter:
        return Splitter(self.sha256, self.label, lambda: read_spec(self.file))

    @cached_property
    def prompts(self) -> dict[str, str]:
        """The prompts that the model stores, by name."""
        try:
            stored = json.loads(self.file.get("tokenmill.prompts", str, "{}"))
            return {name: str(text or "") for name, text in stored.items()}
        except (ValueError, AttributeError):
            raise RequestError(
                "The model's stored prompts are damaged; convert it again."
            ) from None

    @cached_property
    def vocabulary_size(self) -> int:
        table = self.file.tensors.get("token_embd.weight")
        if table:
            return table.shape[0]
        return len(self.file.get("tokenizer.ggml.tokens", Strings, ()))

    @cached_property
    def size(self) -> int:
        return sum(part.size for part in self._stamps)

    @cached_property
    def sha256(self) -> str:
        """Of the file as it was opened, or of its parts joined."""
        try:
            found = sha256_of(self.file.paths, self.label)
            stamps = [stamp(path) for path in self.file.paths]
        except FileNotFoundError:
            raise self._changed() from None
        if stamps != self._stamps:
            raise self._changed()
        return found

    @cached_property
    def source_sha256(self) -> str:
        """Of the files that the user named, whatever the converter makes of them."""
        return self.folder.sha256() if self.folder else self.sha256

    def is_same_as(self, stored: Mapping[str, Any]) -> bool:
        """Whether this is the model that a manifest records."""
        if stored["sha256"] == self.sha256:
            return True
        if "source_sha256" in stored:
            return bool(stored["source_sha256"] == self.source_sha256)
        if self.folder is None:
            return False
        from tokenmill.core.checkpoint.convert.first_version import was_converted_from

        return was_converted_from(self.folder, stored)

    def check_unchanged(self) -> None:
        """The file is mapped, so writing to it changes the weights of a model that is running."""
        for opened in self._stamps:
            try:
                now = restamp(opened.path)
            except FileNotFoundError:
                continue  # a mapping outlives the file's name
            written = now.inode == opened.inode and now != opened
            if written and sha256_of(self.file.paths, self.label) != self.sha256:
                raise self._changed()

    def _changed(self) -> JobError:
        return JobError(
            f"The model {self.label} was overwritten while it was in use; put the same file "
            "back to resume, or start again with the new one."
        )


def open_model(name: str | os.PathLike[str]) -> ModelFile:
    source = find_source(name)
    if not source.path.is_dir():
        return ModelFile(split_paths(source.path), source.label)

    def convert(path: Path) -> None:
        # Imported here, so that opening a GGUF or a cached conversion does not pay for it.
        from tokenmill.core.checkpoint.convert.converter import convert_folder

        convert_folder(source, path)

    try:
        key = ([stamp(path) for path in source.files()], source.repo, _CONVERTER_VERSION)
        converted = cache.fetch("model", key, source.label, convert)
    except OSError as error:
        raise RequestError(
            f"Cannot convert {source.label} into {cache.directory()}: {error}."
        ) from None
    return ModelFile([converted], source.label, source)
