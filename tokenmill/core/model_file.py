"""Find the GGUF that a MODEL argument names, downloading and converting it if need be."""

import hashlib
import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from tokenmill.core import cache
from tokenmill.core.gguf_file import GGUFFile, Strings, split_paths
from tokenmill.core.models import read_transformer
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.text.splitter import Splitter
from tokenmill.core.text.vocabulary import read_spec
from tokenmill.errors import RequestError

_CONVERTER_VERSION = 1
_HUB_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[\w.-]+))?(/(?P<file>.+\.gguf))?"
)


class ModelFile:
    def __init__(self, paths: Sequence[Path], label: str) -> None:
        self.file, self.label = GGUFFile([path.absolute() for path in paths]), label

    @cached_property
    def transformer(self) -> Transformer:
        return read_transformer(self.file)

    @cached_property
    def splitter(self) -> Splitter:
        return Splitter(self.sha256, self.label, lambda: read_spec(self.file))

    @cached_property
    def vocabulary_size(self) -> int:
        table = self.file.tensors.get("token_embd.weight")
        return table.shape[0] if table else len(self.file.get("tokenizer.ggml.tokens", Strings, ()))

    @cached_property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.file.paths)

    @cached_property
    def sha256(self) -> str:
        """Of the file, or of its parts joined. It is remembered until a part changes."""

        def digest() -> bytes:
            total = hashlib.sha256()
            for path in self.file.paths:
                with path.open("rb") as file:
                    hashlib.file_digest(file, lambda: total)
            return total.hexdigest().encode()

        return cache.fetch_bytes("hash", _stamps(self.file.paths), self.label, digest).decode()


def open_model(name: str | os.PathLike[str]) -> ModelFile:
    label, source = os.fspath(name), find_source(name)
    if not source.is_dir():
        return ModelFile(split_paths(source), label)

    def convert(path: Path) -> None:
        from tokenmill.core.convert import convert_folder

        convert_folder(source, path, label)

    suffixes = (".json", ".safetensors", ".txt", ".jinja")
    files = [
        p
        for pattern in ("*", "[0-9]*/*")
        for p in sorted(source.glob(pattern))
        if p.suffix in suffixes
    ]
    try:
        return ModelFile(
            [cache.fetch("model", (_stamps(files), _CONVERTER_VERSION), label, convert)], label
        )
    except OSError as error:
        raise RequestError(f"Cannot convert {label} into {cache.directory()}: {error}.") from None


def find_source(name: str | os.PathLike[str]) -> Path:
    """A local GGUF file or model folder. A hub model is downloaded once, and then reused."""
    text = os.fspath(name)
    path = Path(text).expanduser()
    if text and path.exists():
        return path
    hub = _HUB_NAME.fullmatch(text)
    if not hub or hub["repo"].endswith(".gguf") or (hub["file"] and Path(path.parts[0]).exists()):
        raise RequestError(
            f"The model {text} does not exist; give a .gguf file, a folder or a hub id."
        )

    def download() -> bytes:
        from tokenmill.core.hub import download

        return os.fsencode(download(hub["repo"], hub["revision"], hub["file"]))

    path = Path(
        os.fsdecode(
            cache.fetch_bytes("download", (text, os.environ.get("HF_HOME")), text, download)
        )
    )
    return path if path.exists() else Path(os.fsdecode(download()))


def _stamps(paths: list[Path]) -> list[tuple[object, ...]]:
    stats = [(str(path.resolve()), path.stat()) for path in paths]
    return [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for name, s in stats]
