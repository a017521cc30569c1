"""Input and output on a real S3-compatible server: SeaweedFS, on loopback."""

import http.client
import http.server
import json
import re
import shutil
import socket
import subprocess
import threading
import time
from urllib.parse import parse_qs, urlsplit

import pyarrow.parquet as pq
import pytest
from pyarrow import fs
from support import BERT, cli, cli_json, texts, vectors, write_lines

import tokenmill
from tokenmill import JobError
from tokenmill.io.location import Location
from tokenmill.io.output.store import Store
from tokenmill.io.source.memory import Paths
from tokenmill.scheduler.status import read_status

KEY, SECRET = "test-access-key", "test-secret-never-to-be-stored"
ROWS = texts(90)


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [s.getsockname()[1] for s in sockets]
    for s in sockets:
        s.close()
    return ports


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (weed) is not on PATH")
    folder = tmp_path_factory.mktemp("s3")
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(8), strict=True))
    arguments = [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-master.peers=none",
        "-s3",
        "-s3.port.iceberg=0",
    ]
    arguments += [
        f"-dir={folder}",
        f"-s3.config={folder}/s3.json",
        "-master.volumeSizeLimitMB=16",
        "-volume.max=50",
    ]
    process = subprocess.Popen(
        ["weed", "server", *arguments, *(f"-{k}={v}" for k, v in ports.items())],
        stderr=subprocess.DEVNULL,
    )
    endpoint = f"127.0.0.1:{ports['s3.port']}"
    s3 = fs.S3FileSystem(
        access_key=KEY,
        secret_key=SECRET,
        endpoint_override=endpoint,
        scheme="http",
        region="us-east-1",
        allow_bucket_creation=True,
    )
    try:
        for attempt in range(60):
            try:
                s3.create_dir("bucket")
                for number in range(3):
                    with s3.open_output_stream(f"bucket/in/{number}.txt.gz") as file:
                        file.write("\n".join(ROWS[30 * number : 30 * number + 30]).encode())
                break
            except OSError:
                assert attempt < 59
                time.sleep(1)
        yield (
            s3,
            lambda path: (
                f"s3://{KEY}:{SECRET}@bucket/{path}?scheme=http&endpoint_override={endpoint}&region=us-east-1"
            ),
        )
    finally:
        process.kill()
        process.wait()


class Relay(http.server.BaseHTTPRequestHandler):
    """Passes requests to the S3 server, but answers with any error that `refusal` gives."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        size = None
        while size != 0:
            line = self.rfile.readline()
            size = int(line, 16)
            chunks.append(line + self.rfile.read(size + 2))
        return b"".join(chunks)

    def relay(self):
        body = self.read_body()
        if refusal := self.server.refusal(self.command, self.path):
            status, code = refusal
            reply = f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode()
            headers = [("Content-Length", str(len(reply)))]
        else:
            connection = http.client.HTTPConnection(self.server.target)
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            reply = response.read()
            status = response.status
            headers = [pair for pair in response.getheaders() if pair[0] != "Transfer-Encoding"]
            if response.getheader("Content-Length") is None:
                headers.append(("Content-Length", str(len(reply))))
            connection.close()
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass


@pytest.fixture
def relay(server):
    _, uri = server
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        relay.target = parse_qs(urlsplit(uri("")).query)["endpoint_override"][0]
        relay.uri = lambda path: uri(path).replace(relay.target, f"127.0.0.1:{relay.server_port}")
        threading.Thread(target=relay.serve_forever, args=[0.01]).start()
        yield relay
        relay.shutdown()


def test_every_request_of_a_job_may_fail_once(server, relay, monkeypatch):
    """The S3 library does not itself retry this error."""
    monkeypatch.setenv("TOKENMILL_PATIENCE_SECONDS", "6")
    failed = set()

    def refusal(method, path):
        key = (method, re.sub(r"\?.*|[0-9a-f]{10,}", "", path))
        if key in failed:
            return None
        failed.add(key)
        return 400, "BadDigest"

    relay.refusal = refusal
    summary = tokenmill.embed(relay.uri("in/0.txt.gz"), BERT, relay.uri("flaky.parquet"))
    assert summary.table["text"].to_pylist() == ROWS[:30]
    assert {("GET", "/bucket/in/0.txt.gz"), ("PUT", "/bucket/flaky.parquet")} <= failed


@pytest.mark.parametrize("size", [5, 11 << 20])
@pytest.mark.parametrize("earlier", [b"old", None])
def test_a_failed_upload_changes_nothing(server, relay, earlier, size):
    name = f"upload-{bool(earlier)}-{size}"
    direct = Location.parse(server[1](name))
    if earlier:
        direct.write(earlier)

    def refusal(method, path):
        # A large object goes in parts, of which the first gets through.
        passes = method != "PUT" or (size > 5 and "partNumber=1&" in path)
        return None if passes else (403, "AccessDenied")

    relay.refusal = refusal
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        Location.parse(relay.uri(name)).write(bytes(size))
    assert (direct.read() if direct.exists() else None) == earlier


def test_keys_with_spaces_and_wildcards(server):
    s3, uri = server
    keys = ["odd keys/a b.txt", "odd keys/c[1].txt", "odd keys/what?.txt", "odd keys/é #1+5%.txt"]
    for number, key in enumerate(keys):
        with s3.open_output_stream(f"bucket/{key}") as file:
            file.write(f"row {number}".encode())
    table = tokenmill.embed(Paths(map(uri, keys)), BERT, uri("odd out [1]")).table
    assert table["_file"].to_pylist() == [key.removeprefix("odd keys/") for key in keys]
    again = tokenmill.embed(uri("odd keys/*.tx?"), BERT, uri("odd out [1]"), overwrite=True)
    assert pq.read_table("bucket/odd out [1]", filesystem=s3).num_rows == again.rows == 4
    assert not [name for name in Location.parse(uri("odd out [1]")).names() if "pending" in name]


def test_a_job_reads_writes_and_resumes_there_and_stores_no_credentials(server):
    s3, uri = server
    arguments = ["embed", uri("in/*.txt.gz"), "-m", BERT, "-o", uri("out"), "--shard-rows", 20]
    done = cli(*arguments, "--workers", 2)
    assert done.returncode == 0, done.stderr
    s3.delete_file("bucket/out/part-0000000002.parquet")
    assert cli_json(*arguments)["shards_reused"] == 4
    table = pq.read_table("bucket/out", filesystem=s3)
    assert (vectors(table) == tokenmill.load(uri("out")).embed(ROWS)).all()
    assert table["_file"][0].as_py() == "0.txt.gz"
    assert cli_json("status", uri("out"))["state"] == "done"

    stored = [
        s3.open_input_file(i.path).read()
        for i in s3.get_file_info(fs.FileSelector("bucket/out", recursive=True))
        if i.is_file
    ]
    failures = [
        cli("embed", bad, "-m", BERT, "-o", uri("x"))
        for bad in (uri("absent.txt"), uri("in") + "&unknown=1")
    ]
    assert [failure.returncode for failure in failures] == [2, 2]
    for text in [done.stdout + done.stderr, *(f.stderr for f in failures), *map(str, stored)]:
        assert SECRET not in text
        assert KEY not in text


def test_a_single_file_there(server):
    s3, uri = server
    tokenmill.embed(uri("in"), BERT, uri("one.parquet"), shard_rows=40)
    assert pq.read_table("bucket/one.parquet", filesystem=s3)["text"].to_pylist() == ROWS


def test_a_second_driver_there_cannot_corrupt_the_output(server, monkeypatch):
    s3, uri = server
    commit = Store.commit_part

    def overtaken(store, location, *rest):
        if location.base_name == "part-0000000002.parquet":
            cli_json(
                "embed",
                uri("in"),
                "-m",
                BERT,
                "-o",
                uri("contested"),
                "--pooling",
                "cls",
                "--overwrite",
            )
        return commit(store, location, *rest)

    monkeypatch.setattr(Store, "commit_part", overtaken)
    with pytest.raises(JobError, match="taken over"):
        tokenmill.embed(uri("in"), BERT, uri("contested"), shard_rows=20)
    assert (
        vectors(pq.read_table("bucket/contested", filesystem=s3))
        == tokenmill.load(BERT, pooling="cls").embed(ROWS)
    ).all()


def test_shares_and_a_refresh_there(server, tmp_path, monkeypatch, a_unit_for_each_file, computed):
    s3, uri = server
    monkeypatch.setenv("TOKENMILL_PATIENCE_SECONDS", "3")

    def upload(name, rows):
        path = write_lines(tmp_path / name, rows)
        with s3.open_output_stream(f"bucket/daily/{name}") as file:
            file.write(path.read_bytes())

    def check(**options):
        for index in (1, 0):
            tokenmill.embed(uri("daily"), BERT, uri("kept"), array=(index, 2), **options)
        assert read_status(uri("kept"))["state"] == "done"
        texts_computed = sorted(computed)
        table = pq.read_table("bucket/kept", filesystem=s3).replace_schema_metadata()
        assert table == tokenmill.embed(tmp_path, BERT).table
        computed.clear()
        return texts_computed

    upload("b.txt", ROWS[:30])
    upload("c.txt", ROWS[30:60])
    assert check(shard_rows=8) == sorted(ROWS[:60])
    upload("a.txt", ["new", ROWS[59]])
    upload("b.txt", ROWS[5:30])
    assert check(refresh=True) == ["new"]
