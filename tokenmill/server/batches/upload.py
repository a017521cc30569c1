"""Read a multipart form as it arrives, and write its one file straight to disk.

Starlette's own reader would first copy the file to the system's temporary folder, which the quota
does not cover and which may be memory.
"""

from typing import IO

import msgspec
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from tokenmill.server.batches.objects import Expiry
from tokenmill.server.errors import HttpError

MOST_FILE_BYTES = 256 << 20
_MOST_FORM_BYTES = 16 << 10  # besides the file's content
MOST_UPLOAD_BYTES = MOST_FILE_BYTES + _MOST_FORM_BYTES
_LONGEST_FILENAME = 255
_MOST_PARTS = 16


def too_large() -> HttpError:
    return HttpError(413, f"The file is over {MOST_FILE_BYTES >> 20} MiB; split it.", "file")


def _malformed() -> HttpError:
    return HttpError(400, "The body is not a whole multipart form; send the file again.")


def boundary_of(content_type: str) -> bytes:
    media_type, parameters = parse_options_header(content_type)
    if media_type.lower() != b"multipart/form-data" or not parameters.get(b"boundary"):
        raise HttpError(415, "Send multipart/form-data, with the fields file and purpose.")
    return parameters[b"boundary"]


class UploadForm:
    """Give each piece of the body to `write`, and then call `finish`."""

    def __init__(self, boundary: bytes, file: IO[bytes]) -> None:
        self.filename = ""
        self.expiry: Expiry | None = None
        self._file = file
        self._fields: dict[str, bytearray] = {}  # every part, but the file's stays empty
        self._body_bytes = 0
        self._is_whole = False
        # Of the part that is being read.
        self._name = ""
        self._header_name = b""
        self._header_value = b""
        self._disposition = b""
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._on_header_name,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_part_start,
                    "on_part_data": self._on_part_data,
                    "on_end": self._on_end,
                },
            )
        except FormParserError:
            raise _malformed() from None

    def write(self, piece: bytes) -> None:
        try:
            self._parser.write(piece)
        except FormParserError:
            raise _malformed() from None
        self._body_bytes += len(piece)
        file_bytes = self._file.tell()
        if file_bytes > MOST_FILE_BYTES:
            raise too_large()
        if self._body_bytes - file_bytes > _MOST_FORM_BYTES:
            raise HttpError(413, "The form is too large; put the content in the field file.")

    def finish(self) -> None:
        if not self._is_whole:
            raise _malformed()
        if self._file.tell() == 0:
            raise HttpError(422, "The field file is missing or empty; send JSON lines.", "file")
        if self._text("purpose") != "batch":
            raise HttpError(422, "Only batches' files are kept; set purpose to batch.", "purpose")
        anchor = self._text("expires_after[anchor]")
        seconds = self._text("expires_after[seconds]")
        if not anchor and not seconds:
            return
        try:
            given = {"anchor": anchor, "seconds": seconds}
            self.expiry = msgspec.convert(given, Expiry, strict=False)
        except msgspec.ValidationError:
            message = "expires_after needs the anchor created_at, and a count of seconds."
            raise HttpError(422, message, "expires_after") from None

    def _text(self, name: str) -> str:
        return self._fields.get(name, b"").decode(errors="replace")

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = b""
        self._header_value = b""

    def _on_part_start(self) -> None:
        _, parameters = parse_options_header(self._disposition)
        self._disposition = b""
        self._name = parameters.get(b"name", b"").decode(errors="replace")
        if self._name in self._fields or len(self._fields) == _MOST_PARTS:
            raise HttpError(422, "The form has too many fields; send one file, and its purpose.")
        self._fields[self._name] = bytearray()
        if self._name == "file":
            filename = parameters.get(b"filename", b"").decode(errors="replace")
            self.filename = filename[:_LONGEST_FILENAME]

    def _on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._name == "file":
            self._file.write(data[start:end])
        else:
            self._fields[self._name] += data[start:end]

    def _on_end(self) -> None:
        self._is_whole = True
