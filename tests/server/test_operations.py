"""Access, limits, logs, metrics, the OpenAPI page and draining."""

import gc
import json
import logging
import re
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import jsonschema
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from serving import serve_command, serving, wait_until
from starlette.requests import Request
from support import BERT, LLAMA, TINY, cli

from tokenmill.server.errors import HttpError
from tokenmill.server.guard import check_access
from tokenmill.tasks.embed.task import EmbedTask

EXACT = {"precision": "exact"}
FIG = {"inputs": "fig"}
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def server():
    limits = {"max_body_mb": 1, "max_queue": 3, "pass_tokens": 16}
    with serving(BERT, TINY / "bert-reranker", LLAMA, options=EXACT, **limits) as client:
        yield client


@contextmanager
def begun_request(url, body, withheld=0):
    """A connection that has sent all of a request but its last bytes."""
    address = httpx.URL(url)
    head = "POST /embed HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    whole = f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()
    with socket.create_connection((address.host, address.port)) as connection:
        connection.sendall(whole[: len(whole) - withheld])
        yield connection


@pytest.fixture
def stalled(monkeypatch):
    """Passes wait until this event is set. Its `rows` are those that they were given."""
    event = threading.Event()
    event.rows = []
    compute = EmbedTask.compute

    def stalled_compute(task, rows):
        event.rows += rows.values
        assert event.wait(60)
        return compute(task, rows)

    monkeypatch.setattr(EmbedTask, "compute", stalled_compute)
    yield event
    event.set()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://example.com"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "example.com:8000"}, 403),
        ({"Host": "localhost.example.com"}, 403),
        ({"Host": "127.0.0.1.example.com"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "text/plain; application/json"}, 415),
        ({"Content-Type": "application/json; charset=utf-8", "Host": "LOCALHOST:1"}, 200),
        ({"Host": "[::1]:8000"}, 200),
    ],
    ids=str,
)
def test_what_a_web_page_can_send_is_refused(server, headers, status):
    reply = server.post("/embed", content=json.dumps(FIG), headers=JSON | headers)
    assert reply.status_code == status


def test_a_browsers_preflight_is_not_granted(server):
    asked = {"Origin": "https://example.com", "Access-Control-Request-Method": "POST"}
    reply = server.options("/embed", headers=asked)
    assert reply.status_code == 403
    assert not any(name.startswith("access-control") for name in reply.headers)


def test_without_a_key_another_machine_is_refused_whatever_host_it_names():
    scope = {"type": "http", "client": ("192.0.2.1", 1), "headers": [(b"host", b"localhost")]}
    with pytest.raises(HttpError, match="only its own machine"):
        check_access(Request(scope), None, is_public=True)


def test_a_key_guards_all_but_health_and_the_documents():
    with serving(BERT, api_key="sesame", options=EXACT) as client:
        for sent in (b"", b"Bearer", b"Bearer sesam", b"Basic sesame", b"Bearer \xe9"):
            assert (
                client.post("/embed", json=FIG, headers={"Authorization": sent}).status_code == 401
            )
        right = {"Authorization": "Bearer sesame", "Host": "example.com"}
        assert client.post("/embed", json=FIG, headers=right).status_code == 200
        paths = client.get("/openapi.json").json()["paths"]
        for path, methods in paths.items():
            for method in methods:
                assert client.request(method, path).status_code == (
                    200 if path == "/health" else 401
                )


def test_the_command_needs_a_key_beyond_loopback(tmp_path, monkeypatch):
    monkeypatch.delenv("TOKENMILL_API_KEY", raising=False)
    done = cli("serve", "-m", BERT, "--host", "0.0.0.0", timeout=60)
    assert done.returncode == 2
    assert "needs an API key; set TOKENMILL_API_KEY" in done.stderr


@pytest.mark.parametrize(
    ("path", "keys"),
    [
        ("/v1/embeddings", {"error"}),
        ("/embed", {"error", "error_type"}),
        ("/v2/rerank", {"message", "detail"}),
    ],
)
def test_a_large_body_is_refused_in_the_clients_format(server, path, keys):
    announced = server.post(path, content=b" " * (2**20 + 1), headers=JSON)
    chunked = server.post(path, content=iter([b" " * 2**16] * 17), headers=JSON)
    for reply in (announced, chunked):
        assert (reply.status_code, reply.json().keys()) == (413, keys)


def test_damaged_bodies_never_fail_the_server(server):
    random = np.random.default_rng(0)
    values = [None, True, -1, 0, 10**30, 0.5, "", "a", "\0", [], [[]], [""], [1], [[1]], [{}], {}]
    values += [[[{}]], [[{"role": "user", "content": 1}]], ["a", "b"], [{"text": 1}]]
    document = server.get("/openapi.json").json()
    usual = {
        "/v1/embeddings": {"input": "a"},
        "/embed": FIG,
        "/v1/rerank": {"query": "a", "documents": ["b"]},
        "/rerank": {"query": "a", "texts": ["b"]},
        "/v1/perplexity": {"input": "a b"},
        "/v1/completions": {"prompt": "a", "echo": True, "logprobs": 1, "max_tokens": 1},
        "/tokenize": FIG,
        "/detokenize": {"tokens": [5]},
    }
    for path, body in usual.items():
        operation = document["paths"][path]["post"]
        reply_schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
        jsonschema.validate(server.post(path, json=body).json(), document | reply_schema)
        name = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"]
        fields = list(document["components"]["schemas"][name.rpartition("/")[2]]["properties"])
        for _ in range(40):
            damaged = body | {str(random.choice(fields)): values[random.integers(len(values))]}
            assert server.post(path, json=damaged).status_code < 500, (path, damaged)
        for raw in (b"", b"{", b"[]", b'{"model": "\xff"}', b'{"model": "\\ud800"}', b"[" * 10**5):
            assert server.post(path, content=raw, headers=JSON).status_code in (400, 422)


def test_a_full_queue_gives_429_and_then_recovers(server, stalled):
    with ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(server.post, "/embed", json=FIG) for _ in range(3)]
        wait_until(lambda: server.service.queue.requests == 3)
        refused = server.post("/v1/embeddings", json={"input": "fig"})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert refused.json()["error"]["type"] == "rate_limit_error"
        assert server.get("/health").status_code == 200
        stalled.set()
        assert [reply.result().status_code for reply in waiting] == [200] * 3


def test_a_query_need_not_wait_for_a_huge_word_to_be_tokenized(stalled):
    stalled.set()  # while the server warms up
    with serving(BERT, options=EXACT | {"max_tokens": 16}, pass_tokens=512) as client:
        stalled.clear()
        stalled.rows.clear()
        with begun_request(client.url, json.dumps({"inputs": "x" * 1_000_000})):
            wait_until(lambda: stalled.rows)
            with begun_request(client.url, json.dumps(FIG)):
                wait_until(lambda: "fig" in stalled.rows, seconds=20)
                stalled.set()


def test_a_client_that_leaves_costs_nothing_more(server, stalled):
    service = server.service
    with begun_request(server.url, json.dumps({"inputs": ["a long enough row " * 4] * 100})):
        wait_until(lambda: len(stalled.rows) == 2)
    wait_until(lambda: service.queue.requests == 0 and service.held.total == 0)
    stalled.set()
    assert server.post("/embed", json=FIG).status_code == 200
    assert stalled.rows[2:] == ["fig"]


def test_held_bodies_are_bounded_in_all_but_a_query_gets_through(server):
    held = server.service.held
    large = json.dumps({"inputs": "a" * 1_000_000})
    with ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(begun_request(server.url, large, withheld=1))
        wait_until(lambda: held.total > 8_000_000)
        assert server.post("/embed", content=large, headers=JSON).status_code == 429
        assert server.post("/embed", json=FIG).status_code == 200
    wait_until(lambda: held.total == 0)
    assert server.post("/embed", content=large, headers=JSON).status_code == 200


@pytest.mark.parametrize("ending", ["answered", "refused", "failed", "left"])
def test_an_ended_requests_body_is_freed_without_a_collection(server, stalled, monkeypatch, ending):
    fields = {"dimensions": 99} if ending == "refused" else {}
    body = json.dumps({"inputs": "fig " * 100_000} | fields)
    if ending == "failed":
        monkeypatch.setattr(EmbedTask, "compute", lambda *_: 1 / 0)
    if ending != "left":
        stalled.set()
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(12):
            with begun_request(server.url, body) as connection:
                if ending == "left":
                    wait_until(lambda: server.service.queue.requests == 1)
                else:
                    assert connection.recv(12).startswith(b"HTTP")
            wait_until(lambda: server.service.held.total == 0)
        stalled.rows.clear()
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert kept < 4 * len(body)


def test_a_body_that_stops_arriving_is_given_up(server, monkeypatch):
    monkeypatch.setattr("tokenmill.server.bodies._SILENCE_SECONDS", 0.05)
    with begun_request(server.url, json.dumps(FIG), withheld=1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_logs_and_metrics_hold_no_text_of_a_request(server, caplog, monkeypatch):
    def metric(name, **labels):
        families = text_string_to_metric_families(server.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(s.value for s in samples if s.name == name and s.labels == labels)

    def fail(task, rows):
        raise KeyError(rows.values[0])

    caplog.set_level(logging.INFO, "tokenmill")
    tokens_before = metric("tokenmill_tokens_total", model="bert")
    failures_before = metric("tokenmill_requests_total", route="/embed", status="500")
    usage = server.post("/v1/embeddings?secret", json={"input": "secret"}).json()["usage"]
    server.post("/embed", json={"inputs": "a", "model": "secret"})
    server.post("/embed", json={"secret": "a"})
    server.get("/secret")
    server.get("/v1/models/secret")
    monkeypatch.setattr(EmbedTask, "compute", fail)
    failed = server.post("/embed", json={"inputs": "secret"})
    assert (failed.status_code, failed.json()["error_type"]) == (500, "Backend")
    assert metric("tokenmill_tokens_total", model="bert") == tokens_before + usage["total_tokens"]
    assert metric("tokenmill_requests_total", route="/embed", status="500") == failures_before + 1
    assert re.search(r"POST /v1/embeddings 200 [\d.]+ ms model=bert tokens=\d+", caplog.text)
    assert "KeyError" in caplog.text
    assert "secret" not in caplog.text + server.get("/metrics").text


def test_a_gpus_fault_fails_the_health_check(monkeypatch):
    with serving(BERT, options=EXACT) as client:
        monkeypatch.setattr(EmbedTask, "compute", lambda *_: 1 / 0)
        monkeypatch.setattr("tokenmill.server.exchange.is_gpu_fault", lambda error: True)
        assert client.post("/embed", json=FIG).status_code == 500
        assert client.get("/health").status_code == 503


def test_a_near_miss_is_told_the_route(server):
    for reply in (server.post("/embeddings"), server.get("/v1/embeddings")):
        assert reply.status_code == 404
        assert "try POST /v1/embeddings" in reply.json()["error"]["message"]


def test_the_page_lists_every_route_and_loads_nothing(server):
    page = server.get("/docs")
    for path in server.get("/openapi.json").json()["paths"]:
        assert f" {path}</code>" in page.text
    assert "Keep the first N dimensions." in page.text
    assert not re.search(r"<script|<link|src=|//", page.text)
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]


def test_the_command_bounds_headers_and_lets_an_open_request_finish_after_sigterm(tmp_path):
    log = tmp_path / "log"
    arguments = ["-m", BERT, "--precision", "exact", "--batch-folder", tmp_path]
    with serve_command(*arguments, log=log) as process:

        def is_listening():
            with socket.socket() as probe:
                return probe.connect_ex(address) == 0

        address = ("127.0.0.1", httpx.URL(process.url).port)
        with socket.create_connection(address) as endless:
            endless.sendall(b"GET /health HTTP/1.1\r\nCookie: " + b"a" * 2**16)
            assert endless.recv(12) == b"HTTP/1.1 400"
        large = httpx.post(f"{process.url}/embed", json={"inputs": "a " * 10**6}, verify=False)
        assert large.status_code == 200

        with begun_request(process.url, json.dumps(FIG), withheld=1) as connection:
            metrics = f"{process.url}/metrics"
            wait_until(lambda: "held_bytes 0.0" not in httpx.get(metrics, verify=False).text)
            process.terminate()
            wait_until(lambda: not is_listening())
            connection.sendall(b"}")
            assert connection.recv(12) == b"HTTP/1.1 200"
        assert process.wait(60) == 0
    assert log.read_text().endswith("Stopped.\n")
