"""Expand INPUT arguments into corpus files: each once, in a stable order, none dropped unseen."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from urllib.parse import unquote

from pyarrow import fs

from tokenmill.errors import RequestError
from tokenmill.io.location import Location
from tokenmill.io.source.inputs import InputFile, kind_of

# By their path below the argument, with the reason that is reported.
_NOT_DATA = {
    "a job's state": re.compile(r"\.tokenmill/"),
    "a name that starts with . or _": re.compile(r"(^|/)[._]"),
    "a README or licence": re.compile(r"(^|/)(README|LICEN[CS]E)(\.\w+)?$"),
    "a data set's metadata": re.compile(
        r"(^|/)((dataset_infos?|dataset_dict|state)\.json|cache-[0-9a-f]+[^/]*\.arrow)$"
    ),
}
_WILDCARD = re.compile(r"[*?[]")
_PART = re.compile(r"part-\d{10}\.parquet")
_PARTITION = re.compile(r"(\w+)=(.*)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass
class Inputs:
    files: list[InputFile] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by name
    # The folder that each argument searches: itself, a file's parent, or a glob's fixed prefix.
    folders: list[str] = field(default_factory=list)


def find_inputs(
    arguments: Sequence[str | os.PathLike[str]],
    outputs: Sequence[Location],
    any_name: bool = False,
) -> Inputs:
    """Arguments keep their order, and the files that each one finds are sorted by name.

    With `any_name`, a folder's files count even if their names give no format.
    """
    written = [_real_name(output) for output in outputs]
    found = Inputs()
    first_names: dict[str, str] = {}  # by real name
    for argument in arguments:
        location = Location.parse(argument)
        try:
            inputs = _expand(location, written, any_name)
        except OSError as error:
            raise RequestError(f"Cannot read the input {location}: {error}") from None
        found.skipped |= inputs.skipped
        found.folders += inputs.folders
        # Of several names for one file, prefer the one that passes through no link.
        for file in sorted(inputs.files, key=_is_linked):
            assert file.location
            first = first_names.setdefault(_real_name(file.location), file.name)
            if first != file.name:
                found.skipped[file.name] = f"another name for {first}"
        found.files += inputs.files
    if not found.files:
        raise RequestError("No input was given.")
    wanted = set(first_names.values())
    files_by_name = {file.name: file for file in found.files if file.name in wanted}
    found.files = list(files_by_name.values())
    found.skipped = {name: why for name, why in found.skipped.items() if name not in wanted}
    return found


def _real_name(location: Location) -> str:
    return os.path.realpath(location.path) if location.is_local else location.name


def _is_linked(file: InputFile) -> bool:
    return file.location is not None and _real_name(file.location) != file.name


def _is_inside(name: str, folders: Sequence[str]) -> bool:
    return any(name == folder or name.startswith(folder.rstrip("/") + "/") for folder in folders)


def _expand(location: Location, written: Sequence[str], any_name: bool) -> Inputs:
    if _is_inside(_real_name(location), written):
        raise RequestError(f"The input {location} is inside the output.")
    info = location.info()
    if info.type == fs.FileType.File:
        return Inputs([_input_file(location, info, 0)], folders=[location.parent.name])
    if info.type == fs.FileType.Unknown:
        raise RequestError(f"The input {location} is a pipe or a device; save it to a file first.")
    root = location
    while _WILDCARD.search(root.path) and root.info().type != fs.FileType.Directory:
        root = root.parent
    pattern = [part for part in location.path[len(root.path) :].split("/") if part]
    found = _search(root, pattern, written, any_name)
    if found.files:
        return found
    if found.skipped:
        name, reason = min(found.skipped.items())
        raise RequestError(
            f"The input {location} holds no corpus files: {name} was left out ({reason}); "
            "name a file outright to read it, or give --format."
        )
    problem = "holds no corpus files" if location.exists() else "does not exist"
    raise RequestError(f"The input {location} {problem}.")


def _search(root: Location, pattern: list[str], written: Sequence[str], any_name: bool) -> Inputs:
    """The files below `root` that the pattern matches, or that lie in a folder that it matches."""
    listing = _listing(root, pattern)
    # A pattern such as */README.md asks for what is otherwise left out.
    rules = {why: rule for why, rule in _NOT_DATA.items() if not rule.search("/".join(pattern))}
    found = Inputs(folders=[root.name])
    outputs = []
    for name, info in sorted(listing.items()):
        parts = name.split("/")
        file = root / name
        if not _matches(parts, [*pattern, "**"]) or _is_inside(_real_name(file), written):
            continue
        if info is not None and info.type == fs.FileType.Directory:
            continue
        reasons = [why for why, rule in rules.items() if rule.search(name)]
        if info is None:
            reasons.append("a link to a folder that is read already")
        elif not info.is_file:
            reasons.append("a broken link" if info.type == fs.FileType.NotFound else "not a file")
        elif not (kind_of(name)[0] or any_name or _matches(parts, pattern)):
            reasons.append("a name that gives no format")
        if reasons:
            found.skipped[file.name] = reasons[0]
        elif _is_output(name, listing):
            outputs.append(_input_file(file, info, len(parts) - 1))
        else:
            found.files.append(_input_file(file, info, len(parts) - 1))
    # Results are a corpus too, but not when they lie among the files that they came from.
    if found.files:
        found.skipped |= {file.name: "another job's output" for file in outputs}
    else:
        found.files = outputs
    return found


def _is_output(name: str, listing: dict[str, fs.FileInfo | None]) -> bool:
    base_name = name.rpartition("/")[2]
    if _PART.fullmatch(base_name):
        return name.removesuffix(base_name) + "_manifest.json" in listing
    return f"{name}.tokenmill" in listing


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern:
        return not parts
    if pattern[0] == "**":
        return any(_matches(parts[start:], pattern[1:]) for start in range(len(parts) + 1))
    return bool(parts) and _fits(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _fits(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _listing(root: Location, pattern: list[str]) -> dict[str, fs.FileInfo | None]:
    """Files and folders, by their path below `root`. A link that is not followed has None."""
    if root.is_local:
        return dict(_walk(root, [], pattern, set()))
    if len(pattern) == 1 and pattern != ["**"]:
        listing = root.children()
        if all(info.is_file or not _fits(name, pattern[0]) for name, info in listing.items()):
            return dict(listing)
    return dict(root.children(recursive=True))


def _walk(
    folder: Location, parts: list[str], pattern: list[str], followed: set[str]
) -> Iterator[tuple[str, fs.FileInfo | None]]:
    """Each link is followed once, and none that leads back up, so that a loop ends."""
    for name in sorted(folder.names()):
        child = folder / name
        path = [*parts, name]
        # Arrow raises an error for a link that leads to itself.
        info = child.info() if os.path.exists(child.path) else fs.FileInfo("", fs.FileType.NotFound)
        is_folder = info.type == fs.FileType.Directory
        if is_folder and os.path.islink(child.path):
            link = os.path.join(_real_name(folder), name)
            root = folder.path.removesuffix("/".join(parts))
            above = (_real_name(folder), os.path.realpath(root))
            if link in followed or any(_is_inside(real, [_real_name(child)]) for real in above):
                yield "/".join(path), None
                continue
            followed.add(link)
        yield "/".join(path), info
        fixed = pattern[: pattern.index("**")] if "**" in pattern else pattern
        if is_folder and all(map(_fits, path, fixed)):
            yield from _walk(child, path, pattern, followed)


def _input_file(location: Location, info: fs.FileInfo, depth: int) -> InputFile:
    """`depth` counts the folders between the argument and the file."""
    partition: dict[str, str | None] = {}
    folders = location.name.split("/")[:-1]
    for height, folder in enumerate(reversed(folders)):
        match = _PARTITION.fullmatch(folder)
        if match:
            value = None if match[2] == _NULL_PARTITION else unquote(match[2])
            partition.setdefault(match[1], value)
        elif height >= depth:
            break
    columns = tuple(reversed(partition.items()))
    status_changed = os.stat(location.path).st_ctime_ns if location.is_local else 0
    return InputFile(location, info.size, info.mtime_ns or 0, None, columns, status_changed)
