"""What a job remembers of the single file that it wrote, to tell it from any other."""

import os
from typing import IO, Any

import msgspec

from tokenmill.io.checksum import crc32_of, read_checked, write_checked
from tokenmill.io.location import Location
from tokenmill.io.stored_json import from_json, to_json

_HEAD_BYTES = 256


class FileRecord(msgspec.Struct, frozen=True):
    size: int
    crc32: int
    head: str  # its first bytes, in hexadecimal
    fill: float | None
    summary: dict[str, Any]  # which cannot be made again once the parts are gone
    remainders: str  # the name of what the file lacks of its parts. Format 1 kept none

    @staticmethod
    def of(
        file: IO[bytes], fill: float | None, summary: dict[str, Any], remainders: str = ""
    ) -> "FileRecord":
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        head = file.read(_HEAD_BYTES).hex()
        return FileRecord(size, crc32_of(file, 0, size), head, fill, summary, remainders)

    @staticmethod
    def read(location: Location) -> "FileRecord | None":
        data = read_checked(location)
        return None if data is None else from_json(data, FileRecord)

    def write(self, location: Location) -> None:
        write_checked(location, to_json(self))

    def matches(self, file: Location) -> bool:
        if file.info().size != self.size:
            return False
        with file.open() as opened:
            return crc32_of(opened, 0, self.size) == self.crc32

    def resembles(self, file: Location) -> bool:
        """Whether it starts as this file would, even if cut short, zeroed or slightly changed."""
        with file.open() as opened:
            head = opened.read(_HEAD_BYTES)
        pairs = zip(head, bytes.fromhex(self.head), strict=False)
        changed = sum(found not in (written, 0) for found, written in pairs)
        return changed <= len(head) // 8
