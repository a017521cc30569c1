"""/v1/files and /v1/batches, through OpenAI's own client where it can send the request."""

import socket
import stat
import time

import numpy as np
import openai
import pytest
from batching import as_file, client_of, download, ended, hasten_children, submit, upload
from openai.types import Batch, FileObject
from serving import serving, wait_until
from support import BERT, texts, vectors

import tokenmill
from tokenmill.server.batches import objects
from tokenmill.server.batches import upload as upload_module
from tokenmill.server.batches.store import Store
from tokenmill.server.batches.supervisor import Supervisor

ONE_REQUEST = as_file([{"input": "a"}])
FORM = {"content-type": "multipart/form-data; boundary=B"}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def idle(folder, monkeypatch):
    """A server whose batches never get their turn."""
    monkeypatch.setattr(Supervisor, "_run_next", lambda self: None)
    with serving(BERT, batch_folder=str(folder), batch_quota_gb=1) as http:
        http.openai = client_of(http.url)
        yield http


def form(*parts):
    """Each part is the end of its Content-Disposition, and its content."""
    body = b""
    for disposition, content in parts:
        body += b"--B\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n" % (disposition, content)
    return body + b"--B--\r\n"


def stored_files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.name != "lock")


def test_a_whole_batch_through_the_openai_client_has_a_jobs_bits(tmp_path, folder, monkeypatch):
    hasten_children(tmp_path, monkeypatch)
    corpus = texts(40)
    bodies = [{"model": "bert", "input": corpus[start : start + 4]} for start in range(0, 40, 4)]
    bodies.insert(3, {"model": "bert", "input": [1, 2, 3]})
    expiry = {"anchor": "created_at", "seconds": 3600}
    with serving(BERT, batch_folder=str(folder), api_key="key") as http:
        client = client_of(http.url, "key")
        created = submit(client, as_file(bodies), metadata={"a": "b"}, output_expires_after=expiry)
        client.files.delete(created.input_file_id)
        batch = ended(client, created)
        answered = download(client, batch.output_file_id)
        (refused,) = download(client, batch.error_file_id)
        output = client.files.retrieve(batch.output_file_id)
        with pytest.raises(openai.BadRequestError, match="is completed"):
            client.batches.cancel(batch.id)
        with pytest.raises(openai.UnprocessableEntityError, match="holds a batch's results"):
            client.batches.create(
                input_file_id=output.id, endpoint="/v1/embeddings", completion_window="24h"
            )
        with pytest.raises(openai.AuthenticationError):
            client_of(http.url, "wrong").files.content(output.id)
        wait_until(lambda: not any((folder / "work").iterdir()))

    # The client itself builds its objects without checking them.
    Batch.model_validate(batch.to_dict(), strict=True)
    FileObject.model_validate(output.to_dict(), strict=True)
    assert created.status == "validating"
    assert batch.status == "completed"
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert batch.metadata == {"a": "b"}
    assert batch.request_counts.to_dict() == {"total": 11, "completed": 10, "failed": 1}
    assert output.purpose == "batch_output"
    assert output.expires_at == output.created_at + 3600

    job = tokenmill.embed(corpus, BERT)
    found = [row["embedding"] for line in answered for row in line["response"]["body"]["data"]]
    assert np.array_equal(np.float32(found), vectors(job.table))
    assert batch.usage.total_tokens == job.tokens
    assert refused["custom_id"] == "3"
    assert refused["response"]["status_code"] == 422
    assert "check_embedding_ctx_length=False" in refused["response"]["body"]["error"]["message"]


def test_a_file_is_kept_privately_until_it_is_deleted(idle, folder):
    client = idle.openai
    assert not folder.exists()
    content = np.random.default_rng(0).bytes(1 << 20) + b"\r\n--"
    file = client.files.create(file=("../../雪.jsonl", content), purpose="batch")
    assert (file.bytes, file.filename, file.purpose) == (len(content), "../../雪.jsonl", "batch")
    assert client.files.wait_for_processing(file.id) == file
    assert client.files.content(file.id).content == content
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert [path.stem for path in stored_files(folder.parent)] == [file.id, file.id]

    assert client.files.delete(file.id).deleted
    assert stored_files(folder) == []
    for call in (client.files.retrieve, client.files.content, client.files.delete):
        with pytest.raises(openai.NotFoundError):
            call(file.id)


def test_lists_are_paged_even_while_their_items_are_deleted(idle):
    client = idle.openai
    batches = [submit(client, ONE_REQUEST) for _ in range(5)]
    files = [batch.input_file_id for batch in batches]
    assert list(client.batches.list(limit=2)) == batches[::-1]
    assert [file.id for file in client.files.list(limit=2, order="asc")] == files
    assert not client.files.list(limit=5).has_more
    assert list(client.files.list(purpose="batch_output")) == []
    assert [client.files.delete(file.id).id for file in client.files.list(limit=2)] == files[::-1]
    with pytest.raises(openai.UnprocessableEntityError, match="limit"):
        client.batches.list(limit=0)


def test_a_waiting_batch_is_cancelled_at_once(idle, folder):
    client = idle.openai
    batch = submit(client, ONE_REQUEST)
    cancelled = client.batches.cancel(batch.id)
    assert cancelled.status == "cancelled"
    assert cancelled.cancelling_at <= cancelled.cancelled_at
    assert client.batches.cancel(batch.id) == cancelled
    assert list((folder / "work").iterdir()) == []


def test_only_the_servers_own_ids_name_anything(idle, folder):
    client = idle.openai
    batch = submit(client, ONE_REQUEST)
    real = batch.input_file_id
    for name in (f"../files/{real}", str(folder / "files" / real), f"{real}\n", "\0", "a" * 300):
        with pytest.raises(openai.NotFoundError):
            client.batches.create(
                input_file_id=name, endpoint="/v1/embeddings", completion_window="24h"
            )
    for path in ("files/%2E%2E", "files/%00/content", f"files/{batch.id}", f"batches/{real}"):
        assert idle.get(f"/v1/{path}").status_code == 404
    with pytest.raises(openai.UnprocessableEntityError, match="/v1/embeddings"):
        submit(client, ONE_REQUEST, "/v1/chat/completions")


def test_a_bad_upload_is_refused_and_leaves_nothing(idle, folder, monkeypatch):
    monkeypatch.setattr(upload_module, "MOST_FILE_BYTES", 1 << 20)
    purpose = (b'name="purpose"', b"batch")
    file = (b'name="file"; filename="a"', ONE_REQUEST)
    cases = [
        (form(file), 422, "purpose"),
        (form(file, (b'name="purpose"', b"fine-tune")), 422, "purpose"),
        (form(purpose), 422, "missing or empty"),
        (form(purpose, file, file), 422, "one file"),
        (form(purpose, file, (b'name="expires_after[seconds]"', b"x")), 422, "expires_after"),
        (form(purpose, file)[:-10], 400, "not a whole"),
        (ONE_REQUEST, 400, "not a whole"),
        (form(purpose, (b'name="other"', bytes(1 << 16))), 413, "form is too large"),
        (iter([form(purpose, (file[0], bytes(2 << 20)))]), 413, "over 1 MiB"),
    ]
    for body, status, words in cases:
        reply = idle.post("/v1/files", content=body, headers=FORM)
        assert reply.status_code == status, reply.text
        assert words in reply.json()["error"]["message"]
    assert idle.post("/v1/files", json={}).status_code == 415
    from_a_page = FORM | {"origin": "http://localhost:3000"}
    good = form(purpose, file)
    assert idle.post("/v1/files", content=good, headers=from_a_page).status_code == 403
    assert stored_files(folder) == []
    assert idle.post("/v1/files", content=iter([good]), headers=FORM).json()["bytes"] == len(
        file[1]
    )


def begin_upload(http, size):
    connection = socket.create_connection(("127.0.0.1", http.base_url.port), timeout=60)
    head = f"POST /v1/files HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n"
    connection.sendall(f"{head}Content-Type: {FORM['content-type']}\r\n\r\n".encode())
    return connection


def test_limits_refuse_before_the_body_and_count_uploads_that_are_arriving(idle, folder):
    with begin_upload(idle, 300 << 20) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    arriving = [begin_upload(idle, 256 << 20) for _ in range(4)]
    store = Store(str(folder), quota_gb=1)
    wait_until(lambda: store.folder.room() == 0)
    store.sweep()  # as another server would
    with pytest.raises(openai.APIStatusError, match="--batch-quota-gb") as refusal:
        upload(idle.openai, ONE_REQUEST)
    assert refusal.value.status_code == 413
    for connection in arriving:
        connection.close()
    wait_until(lambda: stored_files(folder) == [])
    assert upload(idle.openai, ONE_REQUEST).bytes == len(ONE_REQUEST)


def test_a_sweep_removes_only_what_has_expired_or_has_no_record(idle, folder, monkeypatch):
    client = idle.openai
    submit(client, ONE_REQUEST)
    (folder / "files/notes.jsonl").write_text("the user's own")
    kept = stored_files(folder)
    brief = upload(client, ONE_REQUEST, expires_after={"anchor": "created_at", "seconds": 3600})
    hexadecimal = "0" * 32
    (folder / f"work/batch_{hexadecimal}").mkdir()
    for name in (
        f"uploads/file-{hexadecimal}",
        f"files/file-{hexadecimal}.jsonl",
        f"files/_writing-{hexadecimal[:16]}",
        f"work/batch_{hexadecimal}/input.jsonl",
    ):
        (folder / name).write_text("left by a kill")
    assert client.files.retrieve(brief.id) == brief
    monkeypatch.setattr(objects, "now", lambda: time.time() + 3601)
    with pytest.raises(openai.NotFoundError):
        client.files.retrieve(brief.id)
    Store(str(folder), quota_gb=1).sweep()
    assert stored_files(folder) == kept


def test_a_server_without_a_usable_folder_says_so(tmp_path):
    (tmp_path / "file").touch()
    for folder in (str(tmp_path / "file"), "s3://bucket/batches"):
        with pytest.raises(tokenmill.RequestError, match="must name a folder"):
            Store(folder, quota_gb=1)
    for folder, status in ((None, 404), (str(tmp_path / "file/below"), 507)):
        with serving(BERT, batch_folder=folder) as http:
            with pytest.raises(openai.APIStatusError, match="batch folder") as refusal:
                upload(client_of(http.url), ONE_REQUEST)
            assert refusal.value.status_code == status
            assert str(tmp_path) not in refusal.value.message
