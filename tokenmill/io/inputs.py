"""Expand INPUT arguments into corpus files, in a stable order."""

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
from pyarrow import fs

from tokenmill.errors import RequestError
from tokenmill.io.location import Location

FORMATS = {
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), "arrow"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    **dict.fromkeys(("txt", "text", "raw", "md"), "text"),
    "csv": "csv",
    "tsv": "csv",
}
COMPRESSIONS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "zstd": "zstd", "lz4": "lz4", "xz": "xz"}
IN_MEMORY = "(memory)"
# Not data: hidden files, other jobs' state, and what `datasets` and publishers keep beside it.
_NOT_DATA = re.compile(
    r"(^|/)([._]|[^/]*\.tokenmill/|(dataset_infos?|dataset_dict|state)\.json$"
    r"|cache-[0-9a-f]+[^/]*\.arrow$|(README|LICEN[CS]E)(\.\w+)?$)"
)
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class InputFile:
    location: Location | None
    size: int
    modified: int  # in nanoseconds
    table: pa.Table | None = field(default=None, repr=False, compare=False)  # instead of a location

    @property
    def name(self) -> str:
        return self.location.name if self.location else IN_MEMORY


def kind_of(name: str) -> tuple[str | None, str | None]:
    """A file's format and compression, by the end of its name."""
    _, *endings = name.rpartition("/")[2].lower().split(".")
    compression = COMPRESSIONS.get(endings[-1]) if endings else None
    endings = endings[:-1] if compression else endings
    return FORMATS.get(endings[-1]) if endings else None, compression


def find_inputs(
    arguments: Sequence[str | os.PathLike[str]],
    outputs: Sequence[Location],
    note: Callable[[str], None],
) -> list[InputFile]:
    """Arguments keep their order, and the files that each one finds are sorted by name."""
    written = [_real_name(output) for output in outputs]
    found: dict[str, InputFile] = {}
    for argument in arguments:
        location, usable, ours = Location.parse(argument), False, False
        try:
            files = list(_expand(location, note))
        except OSError as error:
            raise RequestError(f"Cannot read the input {location}: {error}") from None
        for file, info in files:
            name = _real_name(file)
            if any(name == output or name.startswith(output + "/") for output in written):
                ours = True
            else:
                usable = True
                found.setdefault(file.name, InputFile(file, info.size, info.mtime_ns or 0))
        if not usable:
            problem = (
                "is inside the output"
                if ours
                else "holds no corpus files"
                if location.exists()
                else "does not exist"
            )
            raise RequestError(f"The input {location} {problem}.")
    if not found:
        raise RequestError("No input was given.")
    return list(found.values())


def _real_name(location: Location) -> str:
    return os.path.realpath(location.path) if location.is_local else location.name


def _expand(
    location: Location, note: Callable[[str], None]
) -> Iterator[tuple[Location, fs.FileInfo]]:
    info = location.info()
    if info.type == fs.FileType.File:
        yield location, info
    elif info.type == fs.FileType.Directory:
        files = {
            n: i
            for n, i in sorted(location.children(recursive=True).items())
            if i.is_file and not _NOT_DATA.search(n)
        }
        if unknown := [name for name in files if not kind_of(name)[0]]:
            note(
                f"Skipping {len(unknown):,} file(s) of unknown format in {location}, such as "
                f"{unknown[0]}."
            )
        yield from ((location / name, info) for name, info in files.items() if kind_of(name)[0])
    elif info.type == fs.FileType.Unknown:
        raise RequestError(f"The input {location} is a pipe or a device; save it to a file first.")
    elif _WILDCARD.search(location.path):
        root = location
        while _WILDCARD.search(root.path):
            root = root.parent
        pattern = location.path[len(root.path) :].lstrip("/")
        names = (
            glob.glob(pattern, root_dir=root.path, recursive=True)
            if root.is_local
            else _matching(root, pattern)
        )
        for name in sorted(names):
            if not _NOT_DATA.search(name):
                yield from _expand(root / name.rstrip("/"), note)


def _matching(root: Location, pattern: str) -> list[str]:
    names = [
        name
        for name, info in root.children(recursive="/" in pattern or "**" in pattern).items()
        if info.is_file
    ]
    if "**" in pattern:
        return fnmatch.filter(names, pattern.replace("**/", "*"))
    return [
        name for name in fnmatch.filter(names, pattern) if name.count("/") == pattern.count("/")
    ]
