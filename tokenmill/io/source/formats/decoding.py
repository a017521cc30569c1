"""Open a file as text, and refuse one that is something else.

Bytes that the encoding lacks become lone surrogates, so that they spoil only their own row.
"""

import io
import lzma
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, TextIO, TypeVar

import pyarrow as pa

from tokenmill.io.source.inputs import is_document, kind_of
from tokenmill.io.source.reading import MAX_ROW_BYTES, PIECE_ROWS, AmbiguousError, Reading

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

T = TypeVar("T")
ZstdError = zstd.ZstdError
_BLOCK = 1 << 16
_LONGEST_ZSTD_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
# How files that are not text begin, and what to do with each.
_SIGNATURES = {
    rb"%PDF-\d": "it is a PDF; extract its text first",
    rb"PK\x03\x04": (
        "it is a zip archive, an Excel workbook or the like; unpack it, or export it as CSV or text"
    ),
    rb"\xd0\xcf\x11\xe0": "it is an Excel or Word file; export it as CSV or text",
    rb"\{\\rtf": "it is rich text; save it as plain text",
    rb"(?s:.{257})ustar": "it is a tar archive; unpack it",
    rb"PAR1\x15": "it is Parquet; pass --format parquet",
    rb"ARROW1\0\0|\xff\xff\xff\xff": "it is Arrow; pass --format arrow",
    rb"\x1f\x8b|BZh\d1AY|\x28\xb5\x2f\xfd|\xfd7zXZ|\x04\x22\x4d\x18": (
        "it is compressed; end its name in .gz, .bz2, .zst, .xz or .lz4, whichever it is"
    ),
}
# A crash, or a download that set its room aside, leaves whole blocks of zeros.
_ZEROS = bytes(4096)
_HOLDS_ZEROS = "it holds a run of zero bytes, so it is damaged or binary"
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def open_text(raw: pa.NativeFile, name: str, format: str, reading: Reading) -> TextIO:
    named_format, compression = kind_of(name)
    stream = io.BufferedReader(_decompressed(raw, compression), _BLOCK)
    head = stream.peek(_BLOCK)
    _refuse_other_files(head, reading)
    if named_format is None and reading.format is None:
        if b"\0" in head and not reading.encoding:
            raise ValueError("it is not text, and its name gives no format; name one with --format")
        if not is_document(name):
            _refuse_unnamed_tables(head, reading)

    verbatim = reading.verbatim and format == "text"
    encoding = reading.encoding or "utf-8"
    if encoding == "utf-8" and not verbatim:
        encoding = "utf-8-sig"
    newline = None  # every line ending becomes \n
    if verbatim:
        newline = "\n"
    elif format in ("csv", "tsv"):
        newline = ""
    return io.TextIOWrapper(stream, encoding, "surrogateescape", newline)


def _refuse_other_files(head: bytes, reading: Reading) -> None:
    for signature, problem in _SIGNATURES.items():
        if re.match(signature, head):
            raise ValueError(problem)
    if _ZEROS in head or (head and not head.strip(b"\0")):
        raise ValueError(_HOLDS_ZEROS)
    if (reading.encoding or "").startswith(("utf-16", "utf-32")):
        return
    if head.startswith((b"\xff\xfe", b"\xfe\xff")) or head.count(0) > max(8, len(head) // 4):
        raise ValueError("it is UTF-16 or binary; if it is text, pass --encoding utf-16")


def _refuse_unnamed_tables(head: bytes, reading: Reading) -> None:
    """Where nothing names the format, a file is lines of text only if it can be nothing else."""
    lines = head.split(b"\n")[:-1]  # the last may be cut
    problem = None
    if _JSON_START.match(head):
        problem = "it looks like JSON"
    elif reading.text_unit == "line" and _look_like_a_table(lines):
        problem = "it looks like a table"
    if problem:
        raise AmbiguousError(f"{problem}, and its name gives no format; name one with --format")


def _look_like_a_table(lines: list[bytes]) -> bool:
    """Whether some separator stands in every line, as it does not in prose."""
    separators = (rb"\t", rb"\|", rb",\S", rb";\S")
    filled = [line for line in lines if line.strip()]
    return len(filled) > 1 and any(
        all(re.search(separator, line) for line in filled) for separator in separators
    )


def _decompressed(raw: pa.NativeFile, compression: str | None) -> Any:
    if compression is None:
        return _WithoutZeros(raw)
    if compression == "xz":
        return _XzStreams(raw)
    if compression == "zstd":  # Arrow's reader has no setting for long windows
        return zstd.ZstdFile(raw, options=_LONGEST_ZSTD_WINDOW)
    return pa.CompressedInputStream(raw, compression)


class _WithoutZeros(io.RawIOBase):
    """It raises one read late, so that a file's first block can show what else it is."""

    def __init__(self, raw: pa.NativeFile) -> None:
        self._raw = raw
        self._has_zeros = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._has_zeros:
            raise ValueError(_HOLDS_ZEROS)
        block = self._raw.read(len(buffer))
        self._has_zeros = _ZEROS in block
        buffer[: len(block)] = block
        return len(block)


class _XzStreams(io.RawIOBase):
    """Zeros may pad the streams of an xz file, and `lzma.open` ends, silently, at the first."""

    def __init__(self, raw: pa.NativeFile) -> None:
        self._raw = raw
        self._decoder = lzma.LZMADecompressor(lzma.FORMAT_XZ)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data:
            block = b""
            if self._decoder.eof:
                block = self._start_of_next_stream()
                if not block:
                    return 0
                self._decoder = lzma.LZMADecompressor(lzma.FORMAT_XZ)
            elif self._decoder.needs_input:
                block = self._raw.read(_BLOCK)
                if not block:
                    raise EOFError("it ends in the middle of an xz stream")
            data = self._decoder.decompress(block, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _start_of_next_stream(self) -> bytes:
        block = self._decoder.unused_data or self._raw.read(_BLOCK)
        while block and not block.lstrip(b"\0"):
            block = self._raw.read(_BLOCK)
        return block.lstrip(b"\0")


def bounded(text: str) -> str:
    if len(text) >= MAX_ROW_BYTES:
        raise ValueError("a row is over the limit of 1 GiB")
    return text


def lines_of(file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_ROW_BYTES):
        yield bounded(line)


def newline_lines(file: TextIO) -> Iterator[str]:
    """As `lines_of` where only \\n ends a line, but a block at a time, which is much faster."""
    return chain.from_iterable(_blocks_of_lines(file))


def _blocks_of_lines(file: TextIO) -> Iterator[list[str]]:
    while block := file.read(_BLOCK):
        lines = io.StringIO(block, newline="\n").readlines()
        if not block.endswith("\n"):
            lines[-1] = bounded(lines[-1] + file.readline(MAX_ROW_BYTES))
        yield lines


def batched(rows: Iterable[T], size_of: Callable[[T], int], piece_bytes: int) -> Iterator[list[T]]:
    """Rows enough for a piece at a time."""
    batch: list[T] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += size_of(row)
        if size >= piece_bytes or len(batch) == PIECE_ROWS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
