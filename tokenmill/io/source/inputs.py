"""A corpus file, and what its name says of it."""

from dataclasses import dataclass, field

import pyarrow as pa

from tokenmill.io.location import Location

FORMATS = {
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), "arrow"),
    **dict.fromkeys(("jsonl", "jsonlines", "jl", "ndjson", "json"), "jsonl"),
    **dict.fromkeys(("txt", "text", "raw", "md", "markdown", "mdx"), "text"),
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
# Files whose lines mean little alone. An addition changes the rows of outputs that exist.
_ENDINGS = """
    md markdown mdx rmd qmd rst adoc asciidoc org tex typ textile wiki pod htm html xhtml xml
    py pyi pyx pxd c h cc cpp cxx hh hpp hxx cu cuh m mm cs fs vb java kt kts scala groovy gradle
    go rs zig nim swift dart js jsx mjs cjs ts tsx mts cts vue svelte astro css scss sass less
    rb erb php pl pm lua r ex exs erl hrl hs ml mli clj cljs lisp el scm rkt elm sol tcl
    f f90 f95 for pas adb ads cob asm s v sv vhd vhdl glsl hlsl wgsl
    sh bash zsh fish ps1 bat cmd sql graphql proto thrift tf hcl nix cmake mk bzl
    yaml yml toml ini cfg conf jinja j2 diff patch
"""
_DOCUMENT_ENDINGS = set(_ENDINGS.split())
_DOCUMENT_NAMES = {"readme", "license", "licence", "changelog", "makefile", "dockerfile"}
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
    _, ending, compression = _taken_apart(name)
    return FORMATS.get(ending), compression


def is_document(name: str) -> bool:
    """Markdown, source code and the like."""
    stem, ending, _ = _taken_apart(name)
    return ending in _DOCUMENT_ENDINGS if ending else stem in _DOCUMENT_NAMES


def _taken_apart(name: str) -> tuple[str, str, str | None]:
    """Its stem, the ending that says what it holds, and its compression."""
    stem, *endings = name.rpartition("/")[2].lower().split(".")
    compression = None
    if endings and endings[-1] in COMPRESSIONS:
        compression = COMPRESSIONS[endings.pop()]
    if endings and endings[-1].isdigit():  # as logs are rotated, and downloads repeated
        endings.pop()
    return stem, endings[-1] if endings else "", compression
