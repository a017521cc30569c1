"""Checksums that a job's own files carry, so that damage anywhere in one is seen."""

import os
import zlib
from typing import IO

from tokenmill.io.location import Location

PARQUET_KEY = "tokenmill.crc32"
BLANK = "0" * 8
# In a Parquet footer, Thrift puts a field's type and its length between a key and its value.
_BEFORE_VALUE = PARQUET_KEY.encode() + b"\x18\x08"
_BLOCK_BYTES = 4 << 20


def crc32_of(file: IO[bytes], start: int, stop: int, total: int = 0) -> int:
    """Of that range of bytes, going on from `total`."""
    file.seek(start)
    for position in range(start, stop, _BLOCK_BYTES):
        total = zlib.crc32(file.read(min(_BLOCK_BYTES, stop - position)), total)
    return total


def crc32_of_file(file: IO[bytes]) -> int:
    return crc32_of(file, 0, file.seek(0, os.SEEK_END))


def write_checked(location: Location, data: bytes) -> None:
    location.write(data + _trailer(data))


def read_checked(location: Location) -> bytes | None:
    """What `write_checked` wrote, or None if it is missing or damaged."""
    try:
        stored = location.read()
    except FileNotFoundError:
        return None
    data = stored[:-4]
    return data if stored[-4:] == _trailer(data) else None


def _trailer(data: bytes) -> bytes:
    return zlib.crc32(data, 1).to_bytes(4, "little")  # from 1, so that four zeros do not pass


def seal_parquet(file: IO[bytes]) -> None:
    """Replace the BLANK under PARQUET_KEY with the checksum of every other byte.

    Parquet's own checksums leave out the pages' headers and the footer.
    """
    place = _place_of_checksum(file)
    assert place is not None
    checksum = _checksum_around(file, place)
    file.seek(place)
    file.write(checksum)


def is_sealed(file: IO[bytes]) -> bool:
    place = _place_of_checksum(file)
    if place is None:
        return False
    file.seek(place)
    stored = file.read(len(BLANK))
    return stored == _checksum_around(file, place)


def footer_start(file: IO[bytes]) -> int:
    """Of a Parquet file. It can be negative for one that is damaged."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - 8))  # the footer's length, and PAR1
    return size - 8 - int.from_bytes(file.read(4), "little")


def _place_of_checksum(file: IO[bytes]) -> int | None:
    start = footer_start(file)
    if start < 0:
        return None
    file.seek(start)
    found = file.read().rfind(_BEFORE_VALUE)
    return None if found < 0 else start + found + len(_BEFORE_VALUE)


def _checksum_around(file: IO[bytes], place: int) -> bytes:
    size = file.seek(0, os.SEEK_END)
    before = crc32_of(file, 0, place)
    return b"%08x" % crc32_of(file, place + len(BLANK), size, before)
