"""Find the files that a MODEL argument names, downloading them if need be, and identify them."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tokenmill.core.checkpoint.folder import module_folders
from tokenmill.errors import RequestError
from tokenmill.system import cache

_HUB_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[\w.-]+))?(/(?P<file>.+\.gguf))?"
)
_HUB_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE")
_SUFFIXES = (".json", ".safetensors", ".txt", ".jinja")
# The names of the files that decide a result. Outputs record their hash, so a change to this
# pattern makes every output refuse a model that has a file which only one version matches.
_DECIDING = re.compile(
    r"(config|modules|config_sentence_transformers|sentence_.*_config|tokenizer|tokenizer_config"
    r"|special_tokens_map|added_tokens|chat_template|model\.safetensors\.index)\.json"
    r"|vocab\.txt|.*\.jinja|.*\.safetensors"
)


class Stamp(NamedTuple):
    """What changes when a file is written or replaced."""

    path: str
    size: int
    modified: int
    changed: int
    inode: int


def stamp(path: Path) -> Stamp:
    return restamp(str(path.resolve()))


def restamp(resolved: str) -> Stamp:
    """For the path in a stamp. It takes one system call, so each batch can afford it."""
    found = os.stat(resolved)
    return Stamp(resolved, found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)


def sha256_of(paths: Sequence[Path], label: str) -> str:
    """Of the files joined. It is remembered until one of them changes."""

    def digest() -> bytes:
        total = hashlib.sha256()
        for path in paths:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: total)
        return total.hexdigest().encode()

    return cache.fetch_bytes("hash", [stamp(path) for path in paths], label, digest).decode()


def model_files(folder: Path) -> list[Path]:
    """The data files in a folder, and then those in the numbered folders of its modules."""
    paths = [*sorted(folder.glob("*")), *sorted(folder.glob("[0-9]*/*"))]
    return [path for path in paths if path.suffix in _SUFFIXES and path.is_file()]


@dataclass(frozen=True)
class Source:
    """A local GGUF file or model folder."""

    path: Path
    label: str
    repo: str | None = None  # on the hub, if it came from there
    # Files that the repository may have and the hub's cache lacks, when the hub cannot be asked.
    unseen: tuple[str, ...] = ()

    def refuse_unseen(self) -> None:
        if self.unseen:
            raise RequestError(
                f"The hub cannot be reached, and its cache may lack {self.unseen[0]} of "
                f"{self.label}; run this once with the network, or give the folder {self.path} "
                "if it is whole."
            )

    def files(self) -> list[Path]:
        """All that a conversion of the folder may read."""
        paths = set(model_files(self.path))
        for folder in (self.path / "additional_chat_templates", *module_folders(self.path)):
            paths.update(model_files(folder))
        return sorted(paths)

    def sha256(self) -> str:
        """Of the folder's own files, which stay the same when the converter changes."""
        deciding = [path for path in self.files() if _DECIDING.fullmatch(path.name)]
        names = [path.relative_to(self.path).as_posix() for path in deciding]
        listing = json.dumps([names, sha256_of(deciding, self.label)])
        return hashlib.sha256(listing.encode()).hexdigest()


def find_source(name: str | os.PathLike[str]) -> Source:
    label = os.fspath(name)
    path = Path(label).expanduser()
    if label and path.exists():
        return Source(path, label)
    hub = _HUB_NAME.fullmatch(label)
    if not hub or _is_meant_as_path(hub, path):
        raise RequestError(
            f"The model {label} does not exist; give a .gguf file, a folder or a hub id."
        )
    return _from_hub(label, hub["repo"], hub["revision"], hub["file"])


def _is_meant_as_path(hub: re.Match[str], path: Path) -> bool:
    """A mistyped path to a GGUF can look like a name on the hub."""
    if hub["repo"].endswith(".gguf"):
        return True
    return hub["file"] is not None and Path(path.parts[0]).exists()


class _UnlistedError(Exception):
    """Keeps a snapshot that may lack files out of the cache."""

    def __init__(self, source: Source) -> None:
        self.source = source


def _from_hub(label: str, repo: str, revision: str | None, file: str | None) -> Source:
    """A model that is known to be whole is looked up once, and then reused."""

    def look_up() -> bytes:
        from tokenmill.core.checkpoint.hub import download

        snapshot = download(repo, revision, file)
        if snapshot.files is None:
            raise _UnlistedError(Source(snapshot.path, label, repo, snapshot.unseen))
        return json.dumps({"path": str(snapshot.path), "files": snapshot.files}).encode()

    key = (label, [os.environ.get(name) for name in _HUB_CACHE_VARIABLES])
    try:
        found = json.loads(cache.fetch_bytes("download", key, label, look_up))
        if not all(os.path.exists(path) for path in found["files"]):
            found = json.loads(look_up())
    except _UnlistedError as unlisted:
        return unlisted.source
    return Source(Path(found["path"]), label, repo)
