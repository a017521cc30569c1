"""Expand INPUT arguments into corpus files: each once, in a stable order, none dropped unseen."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from tokenmill.errors import RequestError
from tokenmill.io.location import Location
from tokenmill.io.source.globs import (
    WILDCARD,
    Globs,
    Parts,
    Place,
    common_parent,
    fits,
    matches,
    parts_of,
)
from tokenmill.io.source.inputs import InputFile, is_document, kind_of
from tokenmill.io.source.listing import Entry, Kind, is_inside, list_folder, look_up, real_name

# What a folder holds besides its data, by the path below it.
_HIDDEN = re.compile(r"(^|/)\.")
_UNDERSCORE = re.compile(r"(^|/)_")
_README = re.compile(r"(^|/)(README|LICEN[CS]E)(\.\w+)?$")
_METADATA = re.compile(
    r"(^|/)((dataset_infos?|dataset_dict|state)\.json|cache-[0-9a-f]+[^/]*\.arrow)$"
)
_NOT_DATA = {
    re.compile(r"\.tokenmill/"): "a job's state",
    _HIDDEN: "a name that starts with . or _",
    _UNDERSCORE: "a name that starts with . or _",
    _README: "a README or licence",
    _METADATA: "a data set's metadata",
}
_EXCLUDED = "matched by --exclude"
_NOT_INCLUDED = "not matched by --include"
_PART = re.compile(r"part-\d{10}\.parquet")
_PARTITION = re.compile(r"(\w+)=(.*)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass
class Inputs:
    files: list[InputFile] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by name
    # The folder that each argument searches: itself, a file's parent, or a glob's fixed prefix.
    folders: list[str] = field(default_factory=list)
    idle_globs: list[str] = field(default_factory=list)  # that matched nothing, with their flags


class _Argument(NamedTuple):
    location: Location
    entry: Entry
    folder: Location  # that it searches
    pattern: Parts  # the rest of a glob


class _Found(NamedTuple):
    file: InputFile
    real_name: str


def find_inputs(
    arguments: Sequence[str | os.PathLike[str]],
    outputs: Sequence[Location],
    any_name: bool = False,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
) -> Inputs:
    """Arguments keep their order, and the files that each one finds are sorted by name.

    With `any_name`, a folder's files count even if their names give no format.
    """
    if not arguments:
        raise RequestError("No input was given.")
    locations = Location.parse_all(arguments)
    given = list(map(_as_argument, locations, look_up(locations)))
    folders = {argument.folder for argument in given}
    top = common_parent(folders)
    written = [real_name(output) for output in outputs]
    finder = _Finder(written, any_name, Globs(include, top), Globs(exclude, top))
    finder.refuse_idle_include(given)
    for argument in given:
        finder.add(argument)
    inputs = finder.inputs()
    inputs.folders = [argument.folder.name for argument in given]
    return inputs


def _as_argument(location: Location, entry: Entry) -> _Argument:
    if entry.kind not in (Kind.FOLDER, Kind.MISSING):
        return _Argument(location, entry, location.parent, ())
    folder = location
    while WILDCARD.search(folder.path) and look_up([folder])[0].kind is not Kind.FOLDER:
        folder = folder.parent
    pattern = tuple(part for part in location.path[len(folder.path) :].split("/") if part)
    return _Argument(location, entry, folder, pattern)


def _place(argument: _Argument) -> Place:
    return Place(parts_of(argument.location), len(parts_of(argument.folder)))


class _Finder:
    def __init__(self, written: list[str], any_name: bool, include: Globs, exclude: Globs) -> None:
        self._written = written  # the real names of the job's own output
        self._any_name = any_name
        self._include = include
        self._exclude = exclude
        self._files: dict[str, InputFile] = {}  # by name
        self._first_names: dict[str, str] = {}  # by real name
        self._skipped: dict[str, str] = {}

    def refuse_idle_include(self, arguments: Sequence[_Argument]) -> None:
        """It would be accepted and ignored."""
        if not self._include.globs or any(each.entry.kind is not Kind.FILE for each in arguments):
            return
        for argument in arguments:
            place = _place(argument)
            if not (self._include.of_file(place) or self._include.above(place)):
                raise RequestError(
                    f"--include chooses among a folder's files, but {argument.location} is named "
                    "outright; name its folder, or use --exclude."
                )

    def add(self, argument: _Argument) -> None:
        location, entry, _, _ = argument
        if is_inside(entry.real_name, self._written):
            raise RequestError(f"The input {location} is inside the output.")
        if not argument.pattern and self._is_excluded(_place(argument), entry):
            self._skipped[location.name] = _EXCLUDED
        elif entry.kind is Kind.FILE:
            self._take([_found(location, entry, 0)])
        elif entry.kind is Kind.SPECIAL:
            raise RequestError(
                f"The input {location} is a pipe or a device; save it to a file first."
            )
        elif entry.kind is Kind.FORBIDDEN:
            raise _forbidden(location.name)
        else:
            self._add_folder(argument)

    def inputs(self) -> Inputs:
        skipped = {name: why for name, why in self._skipped.items() if name not in self._files}
        if not self._files:
            raise self._nothing_chosen()
        idle_globs = [f"--include {text!r}" for text in self._include.unused()]
        idle_globs += [f"--exclude {text!r}" for text in self._exclude.unused()]
        return Inputs(list(self._files.values()), skipped, idle_globs=idle_globs)

    def _nothing_chosen(self) -> RequestError:
        if self._include.globs and len(self._include.unused()) == len(self._include.globs):
            return RequestError(
                f"No file matches --include {self._include.globs[0].text!r}; give the option once "
                "for each glob, such as '*.py' or 'docs/**/*.md'."
            )
        # The most telling is a file that --include asked for.
        names = sorted(self._skipped, key=lambda name: self._skipped[name] == _NOT_INCLUDED)
        example = f": {names[0]} was left out ({self._skipped[names[0]]})" if names else ""
        return RequestError(f"No corpus file remains{example}; check --include and --exclude.")

    def _take(self, found: list[_Found]) -> None:
        # Of several names for one file, prefer the one that passes through no link.
        for file, real in sorted(found, key=lambda each: each.real_name != each.file.name):
            self._first_names.setdefault(real, file.name)
        for file, real in found:
            first = self._first_names[real]
            if first == file.name:
                self._files[file.name] = file
            else:
                self._skipped[file.name] = f"another name for {first}"

    def _is_excluded(self, place: Place, entry: Entry) -> bool:
        if entry.kind in (Kind.FOLDER, Kind.FORBIDDEN):
            return bool(self._exclude.of_folder(place))
        return bool(self._exclude.above(place) or self._exclude.of_file(place))

    def _add_folder(self, argument: _Argument) -> None:
        location = argument.location
        found, skipped = self._search(argument.folder, argument.pattern)
        self._skipped |= skipped
        self._take(found)
        is_there = argument.entry.kind is Kind.FOLDER or bool(skipped)
        # The options may leave nothing of one argument among several.
        if found or (is_there and (self._include.globs or self._exclude.globs)):
            return
        if skipped:
            name, reason = min(skipped.items())
            raise RequestError(
                f"The input {location} holds no corpus files: {name} was left out ({reason}); "
                "choose files with --include, as in --include '*.py', or give --format."
            )
        problem = "holds no corpus files" if is_there else "does not exist"
        raise RequestError(f"The input {location} {problem}.")

    def _search(self, root: Location, pattern: Parts) -> tuple[list[_Found], dict[str, str]]:
        """The files that the pattern matches, or that lie in a folder that it matches."""
        above = parts_of(root)
        fixed = pattern[: pattern.index("**")] if "**" in pattern else pattern

        def enters(parts: Parts) -> bool:
            place = Place(above + parts, len(above))
            return all(map(fits, parts, fixed)) and not self._exclude.of_folder(place)

        listing = list_folder(root, enters, deep=len(pattern) != 1 or pattern == ("**",))
        # A pattern such as */README.md asks for what is otherwise left out.
        rules = [rule for rule in _NOT_DATA if not rule.search("/".join(pattern))]
        found = []
        outputs = []
        skipped = {}
        for name, entry in sorted(listing.items()):
            parts = tuple(name.split("/"))
            if entry.kind is Kind.FORBIDDEN:  # what the pattern matches may lie below it
                is_meant = all(map(fits, parts, fixed))
            else:
                is_meant = not pattern or matches(parts, (*pattern, "**"))
            if not is_meant or is_inside(entry.real_name, self._written):
                continue
            file = root / name
            place = Place(above + parts, len(above))
            if self._is_excluded(place, entry):
                skipped[file.name] = _EXCLUDED
            elif entry.kind is Kind.FOLDER:
                continue
            elif reason := self._left_out(name, entry, place, rules, matches(parts, pattern)):
                skipped[file.name] = reason
            elif _is_output(name, listing):
                outputs.append(_found(file, entry, len(parts) - 1))
            else:
                found.append(_found(file, entry, len(parts) - 1))
        # Results are a corpus too, but not when they lie among the files that they came from.
        if not found:
            return outputs, skipped
        return found, skipped | {file.name: "another job's output" for file, _ in outputs}

    def _left_out(
        self, name: str, entry: Entry, place: Place, rules: list[re.Pattern[str]], is_named: bool
    ) -> str:
        """Why, or "" for a file that is read. `is_named` if the argument's glob matches it."""
        own = self._include.of_file(place)
        # *.js is about files, though a folder may be named chart.js.
        of_folders = [glob for glob in self._include.above(place) if glob.text[:2] != "*."]
        asking = own + of_folders
        if self._include.globs and not asking and entry.kind is not Kind.FORBIDDEN:
            return _NOT_INCLUDED
        for glob in asking:
            rules = [rule for rule in rules if not rule.search(glob.text.removeprefix("./"))]
        if any(glob.last_part.strip("*") for glob in own):
            is_named = True
            rules = [rule for rule in rules if rule is not _README]
        if asking and is_document(name):  # such as __init__.py, or _posts/a.md
            is_named = True
            rules = [rule for rule in rules if rule is not _UNDERSCORE]

        for rule in rules:
            if rule.search(name):
                return _NOT_DATA[rule]
        if entry.kind is Kind.FORBIDDEN:
            raise _forbidden("/".join(place.parts))
        if entry.kind is not Kind.FILE:
            return entry.kind.value
        if not (is_named or self._any_name or kind_of(name)[0]):
            return "a name that gives no format"
        return ""


def _forbidden(name: str) -> RequestError:
    return RequestError(
        f"Cannot read the input {name}: permission denied; mend that, or leave it out with "
        "--exclude."
    )


def _is_output(name: str, listing: dict[str, Entry]) -> bool:
    base_name = name.rpartition("/")[2]
    if _PART.fullmatch(base_name):
        return name.removesuffix(base_name) + "_manifest.json" in listing
    return f"{name}.tokenmill" in listing


def _found(location: Location, entry: Entry, depth: int) -> _Found:
    """`depth` counts the folders between the argument and the file."""
    partition = _partition(location.name.rpartition("/")[0], depth)
    file = InputFile(location, entry.size, entry.modified, None, partition, entry.status_changed)
    return _Found(file, entry.real_name)


@lru_cache
def _partition(path: str, depth: int) -> tuple[tuple[str, str | None], ...]:
    partition: dict[str, str | None] = {}
    for height, folder in enumerate(reversed(path.split("/"))):
        match = _PARTITION.fullmatch(folder)
        if match:
            value = None if match[2] == _NULL_PARTITION else unquote(match[2])
            partition.setdefault(match[1], value)
        elif height >= depth:
            break
    return tuple(reversed(partition.items()))
