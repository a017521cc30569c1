"""A local folder as a read-only S3 bucket on loopback, which answers every request late."""

import os
import re
import threading
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

BUCKET = "bucket"
KEYS_IN_A_PAGE = 1000  # the most that S3 gives
ETAG = '"00000000000000000000000000000000"'
AFTER_ALL_NAMES = "\U0010ffff"


class MockS3(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder: Path, latency: float) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.latency = latency
        self.requests: Counter[str] = Counter()
        self.sizes = {}
        for path in folder.rglob("*"):
            if path.is_file():
                self.sizes[f"corpus/{path.relative_to(folder)}"] = path.stat().st_size
        self.keys = sorted(self.sizes)

    @property
    def uri(self) -> str:
        endpoint = f"127.0.0.1:{self.server_port}"
        options = f"scheme=http&endpoint_override={endpoint}&region=us-east-1"
        return f"s3://key:secret@{BUCKET}/corpus?{options}"

    def handle_error(self, *_: object) -> None:
        """Clients are killed in the middle of their requests."""

    def listing(self, query: dict[str, str]) -> str:
        """One page of ListObjectsV2."""
        prefix = query.get("prefix", "")
        delimiter = query.get("delimiter")
        page_size = min(KEYS_IN_A_PAGE, int(query.get("max-keys", KEYS_IN_A_PAGE)))
        after = query.get("continuation-token", prefix)
        entries = []
        while (key := self._key_after(after, prefix)) and len(entries) < page_size:
            if delimiter and delimiter in key[len(prefix) :]:
                folder = key[: key.index(delimiter, len(prefix)) + 1]
                entries.append(tag("CommonPrefixes", tag("Prefix", escape(folder))))
                after = folder + AFTER_ALL_NAMES
            else:
                entries.append(self._entry(key))
                after = key
        members = [tag("Name", BUCKET), tag("KeyCount", len(entries)), *entries]
        members.append(tag("IsTruncated", "true" if key else "false"))
        if key:
            members.append(tag("NextContinuationToken", escape(after)))
        return tag("ListBucketResult", *members)

    def _key_after(self, after: str, prefix: str) -> str | None:
        index = bisect_right(self.keys, after)
        if index < len(self.keys) and self.keys[index].startswith(prefix):
            return self.keys[index]
        return None

    def _entry(self, key: str) -> str:
        time_changed = tag("LastModified", "2026-01-01T00:00:00.000Z")
        size = tag("Size", self.sizes[key])
        return tag("Contents", tag("Key", escape(key)), time_changed, tag("ETag", ETAG), size)


def tag(name: str, *members: object) -> str:
    return f"<{name}>{''.join(map(str, members))}</{name}>"


class Handler(BaseHTTPRequestHandler):
    server: MockS3
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        time.sleep(self.server.latency)
        url = urlsplit(self.path)
        key = unquote(url.path).removeprefix(f"/{BUCKET}").removeprefix("/")
        self.server.requests[self.command if key else "LIST"] += 1
        if not key:
            self.reply(200, self.server.listing(dict(parse_qsl(url.query))).encode())
        elif key in self.server.sizes:
            self.send_object(key)
        else:
            self.reply(404, tag("Error", tag("Code", "NoSuchKey")).encode())

    do_HEAD = do_GET

    def send_object(self, key: str) -> None:
        data = (self.server.folder / key.removeprefix("corpus/")).read_bytes()
        headers = {"ETag": ETAG, "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not wanted:
            self.reply(200, data, headers)
            return
        start = int(wanted[1])
        end = min(int(wanted[2]) + 1, len(data))
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        self.reply(206, data[start:end], headers)

    def reply(self, status: int, body: bytes, headers: dict[str, str] | None = None) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def serving(folder: Path, latency: float) -> Iterator[MockS3]:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # or a client asks the network who it is
    with MockS3(folder, latency) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
