"""Ask the storage what it holds, in few system calls or requests."""

import os
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from enum import Enum
from errno import ELOOP, ENOENT, ENOTDIR
from functools import cache
from typing import NamedTuple

from pyarrow import fs

from tokenmill.errors import RequestError
from tokenmill.io.location import Location
from tokenmill.io.retry import reason_of
from tokenmill.io.source.globs import Parts

_REQUESTS_AT_ONCE = 32
# Of more remote arguments than this, those that share a folder are found in its listing.
_FEW_ARGUMENTS = 1000
_FEW_IN_FOLDER = 4


class Kind(Enum):
    """Each value is the reason for leaving out something of that kind."""

    FILE = ""
    FOLDER = "a folder"
    MISSING = "a broken link"
    SPECIAL = "not a file"
    LOOP = "a link to a folder that is read already"
    FORBIDDEN = "no permission to look at it"


class Entry(NamedTuple):
    kind: Kind
    real_name: str  # through no link
    size: int = 0
    modified: int = 0
    status_changed: int = 0


_REMOTE_KINDS = {
    fs.FileType.File: Kind.FILE,
    fs.FileType.Directory: Kind.FOLDER,
    fs.FileType.NotFound: Kind.MISSING,
    fs.FileType.Unknown: Kind.SPECIAL,
}


def real_name(location: Location) -> str:
    return os.path.realpath(location.path) if location.is_local else location.name


def is_inside(name: str, folders: Sequence[str]) -> bool:
    return any(name == folder or name.startswith(folder.rstrip("/") + "/") for folder in folders)


@contextmanager
def listing_errors(location: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        name = error.filename or location
        raise RequestError(f"Cannot read the input {name}: {reason_of(error)}.") from None


def look_up(locations: Sequence[Location]) -> list[Entry]:
    remote = _look_up_remote([location for location in locations if not location.is_local])
    real_folder = cache(os.path.realpath)
    entries = []
    for location in locations:
        if not location.is_local:
            entries.append(remote[location])
            continue
        folder, name = os.path.split(location.path)
        with listing_errors(location):
            entries.append(_local_entry(location.path, os.path.join(real_folder(folder), name)))
    return entries


def _look_up_remote(locations: Sequence[Location]) -> dict[Location, Entry]:
    by_folder = defaultdict(list)
    for location in locations:
        by_folder[location.parent].append(location)
    groups = []
    for siblings in by_folder.values():
        if len(locations) > _FEW_ARGUMENTS and len(siblings) > _FEW_IN_FOLDER:
            groups.append(siblings)
        else:
            groups += [[location] for location in siblings]
    entries: dict[Location, Entry] = {}
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        for found in threads.map(_look_up_siblings, groups):
            entries |= found
    return entries


def _look_up_siblings(locations: Sequence[Location]) -> dict[Location, Entry]:
    entries = {}
    with listing_errors(locations[0]):
        listed = locations[0].parent.children() if len(locations) > 1 else {}
        for location in locations:
            info = listed.get(location.base_name) or location.info()
            entries[location] = _remote_entry(location.name, info)
    return entries


def _remote_entry(name: str, info: fs.FileInfo) -> Entry:
    return Entry(_REMOTE_KINDS[info.type], name, info.size or 0, info.mtime_ns or 0)


def _local_entry(path: str, in_real_folder: str) -> Entry:
    """`in_real_folder` is the same path, with the links among its folders resolved."""
    real = in_real_folder
    try:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            real = os.path.realpath(path)
            status = os.stat(path)
    except PermissionError:
        return Entry(Kind.FORBIDDEN, real)
    except OSError as error:
        if error.errno not in (ENOENT, ENOTDIR, ELOOP):
            raise
        return Entry(Kind.MISSING, real)
    if stat.S_ISREG(status.st_mode):
        return Entry(Kind.FILE, real, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return Entry(Kind.FOLDER if stat.S_ISDIR(status.st_mode) else Kind.SPECIAL, real)


def list_folder(root: Location, enters: Callable[[Parts], bool], deep: bool) -> dict[str, Entry]:
    """Files and folders, by their path below `root`, but none in a folder that it does not enter.

    An object store is quickest asked for all levels at once, which `deep` says is expected.
    """
    with listing_errors(root):
        if root.is_local:
            return _Walk(root, enters).entries
        infos = root.children(recursive=deep)
        folders = [name for name, info in infos.items() if not info.is_file]
        if not deep and any(enters((name,)) for name in folders):
            infos = root.children(recursive=True)

    @cache
    def is_reached(folder: Parts) -> bool:
        return not folder or (is_reached(folder[:-1]) and enters(folder))

    entries = {}
    for name, info in infos.items():
        if is_reached(tuple(name.split("/")[:-1])):
            entries[name] = _remote_entry(f"{root.name}/{name}", info)
    return entries


class _Walk:
    """Each link is followed once, and none that leads back up, so that a loop ends."""

    def __init__(self, root: Location, enters: Callable[[Parts], bool]) -> None:
        self.entries: dict[str, Entry] = {}
        self._enters = enters
        self._real_root = real_name(root)
        self._followed: set[str] = set()
        self._add(root.path, self._real_root, (), _names_in(root.path))

    def _add(self, folder: str, real_folder: str, parts: Parts, names: list[str]) -> None:
        for name in names:
            path = os.path.join(folder, name)
            in_real_folder = os.path.join(real_folder, name)
            below = (*parts, name)
            entry = _local_entry(path, in_real_folder)
            is_linked_folder = entry.kind is Kind.FOLDER and entry.real_name != in_real_folder
            if is_linked_folder and not self._follows(in_real_folder, entry.real_name):
                entry = entry._replace(kind=Kind.LOOP)
            if entry.kind is Kind.FOLDER and self._enters(below):
                try:
                    self._add(path, entry.real_name, below, _names_in(path))
                except PermissionError:
                    entry = entry._replace(kind=Kind.FORBIDDEN)
            self.entries["/".join(below)] = entry

    def _follows(self, link: str, target: str) -> bool:
        leads_up = is_inside(link, [target]) or is_inside(self._real_root, [target])
        if leads_up or link in self._followed:
            return False
        self._followed.add(link)
        return True


def _names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
