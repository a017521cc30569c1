"""Match paths against globs: those in arguments, and those of --include and --exclude."""

import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from tokenmill.io.location import Location
from tokenmill.io.uri import parse_uri

Parts = tuple[str, ...]  # of a path or a glob, between its slashes
WILDCARD = re.compile(r"[*?[]")


def fits(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def matches(parts: Parts, pattern: Parts) -> bool:
    if not pattern:
        return not parts
    if pattern[0] == "**":
        return any(matches(parts[start:], pattern[1:]) for start in range(len(parts) + 1))
    return bool(parts) and fits(parts[0], pattern[0]) and matches(parts[1:], pattern[1:])


def parts_of(location: Location) -> Parts:
    return _split(location.path if location.is_local else location.name)


def common_parent(folders: Iterable[Location]) -> Parts:
    shared = []
    for names in zip(*map(parts_of, folders), strict=False):
        if len(set(names)) > 1:
            break
        shared.append(names[0])
    return tuple(shared)


def _split(path: str) -> Parts:
    return tuple(path.rstrip("/").split("/"))


class Place(NamedTuple):
    """A file or a folder that an argument leads to."""

    parts: Parts  # of its whole path
    searched: int  # how many of them name the folder that the argument searches


class Glob:
    """As in .gitignore: without a slash it matches a name, and with one, a path."""

    def __init__(self, text: str, top: Parts) -> None:
        """`top` is the common parent of the folders that are searched."""
        self.is_used = False
        self._top = len(top)
        self._wants_folder = text.endswith("/")
        path = parse_uri(text).name if "://" in text else text.rstrip("/")
        self.text = path if "://" in text else text  # without credentials
        self._is_name = "/" not in path
        self._relative = _split(os.path.normpath(path).lstrip("/"))
        self.last_part = self._relative[-1]
        # People also give a path as they would an input, or as a message names it.
        self._whole: Parts | None = None
        if "://" in path:
            self._whole = _split(path)
        elif path.startswith("/") or not _may_lie_in(top, self._relative[0]):
            self._whole = parts_of(Location.parse(path))

    def matches(self, place: Place, is_folder: bool) -> bool:
        if self._wants_folder and not is_folder:
            return False
        if not fits(place.parts[-1], self.last_part):
            return False
        is_match = self._is_name or self._matches_path(place)
        self.is_used |= is_match
        return is_match

    def _matches_path(self, place: Place) -> bool:
        for start in (self._top, place.searched):
            if len(place.parts) > start and matches(place.parts[start:], self._relative):
                return True
        return self._whole is not None and matches(place.parts, self._whole)


def _may_lie_in(folder: Parts, pattern: str) -> bool:
    return bool(WILDCARD.search(pattern)) or os.path.lexists("/".join([*folder, pattern]))


class Globs:
    """Those of one option. A glob that matches a folder covers all that the folder holds."""

    def __init__(self, texts: Sequence[str], top: Parts) -> None:
        self.globs = [Glob(text, top) for text in texts]
        self._top = len(top)
        self._by_folder: dict[Place, list[Glob]] = {}

    def of_file(self, file: Place) -> list[Glob]:
        """Those that match the file itself."""
        return [glob for glob in self.globs if glob.matches(file, is_folder=False)]

    def above(self, file: Place) -> list[Glob]:
        """Those that match a folder between it and the common parent."""
        return self.of_folder(Place(file.parts[:-1], file.searched))

    def of_folder(self, folder: Place) -> list[Glob]:
        if len(folder.parts) <= self._top:
            return []
        if folder not in self._by_folder:
            own = [glob for glob in self.globs if glob.matches(folder, is_folder=True)]
            self._by_folder[folder] = own + self.above(folder)
        return self._by_folder[folder]

    def unused(self) -> list[str]:
        return [glob.text for glob in self.globs if not glob.is_used]
