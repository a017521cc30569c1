"""A corpus file, and what its name says of it."""

from dataclasses import dataclass, field

import pyarrow as pa

from tokenmill.io.location import Location

FORMATS = {
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), "arrow"),
    **dict.fromkeys(("jsonl", "jsonlines", "jl", "ndjson", "json"), "jsonl"),
    **dict.fromkeys(("txt", "text", "raw", "md"), "text"),
    **dict.fromkeys(("csv", "psv"), "csv"),
    **dict.fromkeys(("tsv", "tab"), "tsv"),
}
COMPRESSIONS = {
    **dict.fromkeys(("gz", "gzip"), "gzip"),
    **dict.fromkeys(("zst", "zstd"), "zstd"),
    "bz2": "bz2",
    "lz4": "lz4",
    "xz": "xz",
}
IN_MEMORY = "(memory)"


@dataclass(frozen=True)
class InputFile:
    location: Location | None
    size: int
    modified: int  # in nanoseconds
    table: pa.Table | None = field(default=None, repr=False, compare=False)  # instead of a location
    partition: tuple[tuple[str, str | None], ...] = ()  # columns from folders such as lang=en
    # A local file's st_ctime_ns, and 0 elsewhere. It tells an edit whose time was put back.
    status_changed: int = 0

    @property
    def name(self) -> str:
        return self.location.name if self.location else IN_MEMORY


def kind_of(name: str) -> tuple[str | None, str | None]:
    """A file's format and compression, by the end of its name."""
    base_name = name.rpartition("/")[2]
    endings = base_name.lower().split(".")[1:]
    compression = None
    if endings and endings[-1] in COMPRESSIONS:
        compression = COMPRESSIONS[endings.pop()]
    if endings and endings[-1].isdigit():  # as logs are rotated, and downloads repeated
        endings.pop()
    format = FORMATS.get(endings[-1]) if endings else None
    return format, compression
