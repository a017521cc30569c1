"""What a batch makes of its lines. The runner is called in this process, which is quicker."""

import gzip
import itertools
import random
import shutil

import pytest
from batching import as_file, client_of, download, request_line, submit
from serving import serving
from support import BERT, LLAMA, TINY, texts

import tokenmill
from tokenmill.errors import JobError
from tokenmill.server.batches import jobs, lines
from tokenmill.server.batches.runner import Runner
from tokenmill.server.batches.store import Store
from tokenmill.server.batches.supervisor import Supervisor

RERANKER = TINY / "bert-reranker"
ODD_TEXTS = ["", " ", "2024-01-02", "null", "a\u2028b\r\n", "\0", "雪の駅 [SEP]", "long " * 500]
GOOD = request_line("a", {"input": "a b"})


@pytest.fixture(autouse=True)
def _no_supervisor(monkeypatch):
    monkeypatch.setattr(Supervisor, "_run_next", lambda self: None)


@pytest.fixture
def server(tmp_path):
    with serving(BERT, batch_folder=str(tmp_path), max_body_mb=1) as http:
        yield http


def runner_of(http, batch):
    return Runner(Store(http.service.config.batch_folder, quota_gb=1), batch.id)


def outcome(http, batch):
    """The batch as it is now, and the lines of both its files by custom_id."""
    client = client_of(http.url)
    batch = client.batches.retrieve(batch.id)
    found = []
    for file_id in filter(None, (batch.output_file_id, batch.error_file_id)):
        found += download(client, file_id)
    by_id = {line["custom_id"]: line for line in found}
    assert len(by_id) == len(found)
    return batch, by_id


def run(http, content, url="/v1/embeddings"):
    batch = submit(client_of(http.url), content, url)
    runner_of(http, batch).compute(None)
    return outcome(http, batch)


def check_as_online(http, bodies, url):
    """Returns the statuses."""
    batch, by_id = run(http, as_file(bodies, url), url)
    statuses = []
    for index, body in enumerate(bodies):
        online = http.post(url, json=body)
        response = by_id[str(index)]["response"]
        assert response["status_code"] == online.status_code, body
        assert without_id(response["body"]) == without_id(online.json()), body
        statuses.append(online.status_code)
    assert batch.status == "completed"
    assert batch.request_counts.completed == statuses.count(200)
    assert batch.request_counts.failed == len(bodies) - statuses.count(200)
    return statuses


def without_id(reply):
    """Less a reranking's random id, and the summary that a batch leaves out of a perplexity."""
    return {name: value for name, value in reply.items() if name not in ("id", "summary")}


def test_each_embeddings_line_gets_the_reply_of_the_same_request_online(tmp_path):
    chance = random.Random(0)
    pool = texts(30) + ODD_TEXTS
    output = tmp_path / "vectors"
    options = {"prompt": "doc: ", "query_prompt": "query: ", "precision": "fast", "long": "error"}
    tokenmill.embed(["a"], BERT, output, **options)
    bodies = [{"model": "t5", "input": []}, {"input": 5.5}, {"input": "a", "colour": "red"}, []]
    bodies.append({"model": "vectors", "input": ODD_TEXTS[-1], "dimensions": 3})  # a job of its own
    for _ in range(60):
        inputs = [chance.choice(pool), chance.sample(pool, 3), [5, 6], [[7], [8, 9]], [[99999], []]]
        bodies.append(
            {
                "model": chance.choice(["vectors", "vectors:query", "t5", "t5", "unknown"]),
                "input": chance.choices(inputs, [4, 4, 1, 1, 1])[0],
                "dimensions": chance.choice([None, None, None, 8, 9999]),
                "encoding_format": chance.choice(["float", "base64"]),
            }
        )
    config = {"batch_folder": str(tmp_path / "state"), "accept_token_ids": True}
    with serving(output, TINY / "t5", **config) as http:
        statuses = check_as_online(http, bodies, "/v1/embeddings")
    assert set(statuses) == {200, 400, 404, 422}
    assert statuses.count(200) > 20


def test_each_rerank_line_gets_the_reply_of_the_same_request_online(tmp_path):
    chance = random.Random(0)
    pool = texts(20) + ODD_TEXTS
    bodies = [{"query": "a", "documents": []}]
    for query in ODD_TEXTS:
        bodies.append({"query": query, "documents": chance.sample(pool, 5), "top_n": 4})
    with serving(RERANKER, batch_folder=str(tmp_path)) as http:
        assert check_as_online(http, bodies, "/v1/rerank").count(200) == len(ODD_TEXTS)


def test_each_perplexity_line_gets_the_reply_of_the_same_request_online(tmp_path):
    chat = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c d", "x": 1}]
    options = [{}, {"per_token": True, "context": 8, "stride": 4}, {"protocol": "lm-eval"}]
    mixed = [[[3, 4], chat], [chat, []], [[1, {}]], [[{"a": "b"}]]]
    bodies = [{"input": given} for given in mixed]
    bodies.append({"input": [3, 4], "prompt": "1 2"})
    for inputs, own_options in [
        ([*ODD_TEXTS, texts(3)], [{"prompt": "[1, 2]"}]),
        ([[5, 6, 7], [[8], []], [[9, 99999]]], [{"prompt": [1, 2]}, {"prompt": [[]]}]),
        ([[chat], [chat, chat[:1]]], [{"chat_turns": "assistant"}]),
    ]:
        for given, chosen in itertools.product(inputs, options + own_options):
            bodies.append({"input": given} | chosen)
    with serving(LLAMA, batch_folder=str(tmp_path)) as http:
        assert check_as_online(http, bodies, "/v1/perplexity").count(200) > 40


def test_lines_are_read_as_people_save_them(server):
    plain = [request_line(str(index), {"input": text}) for index, text in enumerate(texts(3))]
    _, expected = run(server, "\n".join(plain).encode())
    assert len(expected) == 3
    for text in (
        "\ufeff" + "\r\n".join(plain) + "\r\n",
        "\r".join(plain),
        "\n \n" + "\t\n\n\ufeff".join(plain) + "\n\n\n",
    ):
        _, found = run(server, text.encode())
        for custom_id, line in expected.items():
            assert found[custom_id]["response"]["body"] == line["response"]["body"]


def test_values_that_json_or_utf_8_lacks_fail_only_their_own_request(server):
    spoilt = {"cp1252": "café", "half an emoji": "\ud83d", "pandas": float("nan")}
    content = [request_line(name, {"input": value}) for name, value in spoilt.items()]
    _, found = run(server, "\n".join([*content, GOOD]).encode("cp1252", "backslashreplace"))
    assert found["a"]["response"]["status_code"] == 200
    for name in spoilt:
        assert "valid JSON in UTF-8" in found[name]["response"]["body"]["error"]["message"]


def test_lines_that_cannot_be_answered_fail_the_batch_with_their_numbers(server):
    numbered = [
        (GOOD, None),
        ("", None),
        (GOOD[:-5], "invalid_json_line"),
        (GOOD, "duplicate_custom_id"),
        (request_line(7, {}), "invalid_request"),
        (request_line("x" * 513, {}), "invalid_request"),
        ('{"custom_id": "c"}', "invalid_request"),
        ('{"custom_id": "\\ud83d", "body": {}}', "invalid_request"),
        ("[]", "invalid_request"),
        ('{"custom_id": "d", "body": ' + "[" * 100_000, "invalid_json_line"),
        (request_line("e", {}, "/v1/rerank"), "mismatched_endpoint"),
        (request_line("f", {}).replace("POST", "GET"), "invalid_method"),
    ]
    batch, found = run(server, "\n".join(text for text, _ in numbered).encode())
    expected = [(number, code) for number, (_, code) in enumerate(numbered, 1) if code]
    assert (batch.status, found) == ("failed", {})
    assert [(error.line, error.code) for error in batch.errors.data] == expected
    assert batch.errors.data[1].message == "Line 4 has the custom_id of line 1; give each its own."


def test_files_of_another_kind_or_past_a_limit_fail_with_the_cause(server, monkeypatch):
    monkeypatch.setattr(lines, "MOST_REQUESTS", 3)
    monkeypatch.setattr(jobs, "MOST_INPUTS", 4)
    monkeypatch.setattr(jobs, "MOST_JOBS", 2)
    cases = [
        (b"\n\n", "empty_file", None),
        (GOOD.encode("utf-16"), "invalid_json_line", 1),
        (gzip.compress(GOOD.encode(), mtime=0), "invalid_json_line", 1),
        (as_file([{"input": "a"}, {"input": "a" * (1 << 20)}]), "line_too_long", 2),
        (as_file([{"input": "a"}] * 5), "too_many_requests", 4),
        (as_file([{"input": ["a"] * 3}] * 3), "too_many_inputs", 2),
        (as_file({"input": "a", "dimensions": n} for n in (1, 2, 3)), "too_many_settings", 3),
    ]
    for content, code, line in cases:
        batch, _ = run(server, content)
        assert (batch.errors.data[0].code, batch.errors.data[0].line) == (code, line)


def test_a_batch_does_not_begin_in_a_full_folder(server, tmp_path):
    batch = submit(client_of(server.url), GOOD.encode())
    Runner(Store(str(tmp_path), quota_gb=0), batch.id).compute(None)
    assert outcome(server, batch)[0].errors.data[0].code == "storage_full"


def test_a_model_that_changed_under_the_server_computes_nothing(tmp_path):
    model = shutil.copy(TINY / "bert.gguf", tmp_path / "model.gguf")
    with serving(model, batch_folder=str(tmp_path / "state"), options={"pooling": "mean"}) as http:
        model.unlink()
        shutil.copy(TINY / "xlm-roberta.gguf", model)
        batch, _ = run(http, GOOD.encode())
    assert batch.errors.data[0].code == "model_changed"


@pytest.fixture
def with_a_damaged_part(server, tmp_path, monkeypatch):
    """A batch of six requests of two rows, whose part of rows 3 to 5 was damaged at the end."""
    bodies = [{"input": texts(2, seed)} for seed in range(6)]
    batch = submit(client_of(server.url), as_file(bodies))
    options = jobs._options
    monkeypatch.setattr(jobs, "_options", lambda workload: options(workload) | {"shard_rows": 3})
    run_job = jobs.run_job

    def run_and_damage(*arguments, **keywords):
        run_job(*arguments, **keywords)
        (part,) = tmp_path.glob("work/*/job-*/part-*1.parquet")
        part.write_bytes(part.read_bytes()[::-1])

    with monkeypatch.context() as patch:
        patch.setattr(jobs, "run_job", run_and_damage)
        with pytest.raises(JobError, match="damaged"):
            runner_of(server, batch).compute(None)
    return batch, [server.post("/v1/embeddings", json=body).json() for body in bodies]


def test_a_damaged_part_is_computed_again(server, with_a_damaged_part):
    batch, online = with_a_damaged_part
    runner_of(server, batch).compute(None)
    _, found = outcome(server, batch)
    assert [line["response"]["body"] for line in found.values()] == online


def test_a_batch_that_is_given_up_keeps_the_replies_around_a_gap(server, with_a_damaged_part):
    batch, online = with_a_damaged_part
    runner_of(server, batch).give_up()
    batch, found = outcome(server, batch)
    assert batch.status == "failed"
    assert batch.request_counts.to_dict() == {"total": 6, "completed": 4, "failed": 2}
    for index in (0, 3, 4, 5):
        assert found[str(index)]["response"]["body"] == online[index]
    for index in (1, 2):
        assert found[str(index)]["response"] is None
        assert found[str(index)]["error"]["code"] == "batch_stopped"


def test_a_stop_between_adding_the_files_and_the_end_leaves_one_of_each(server, monkeypatch):
    client = client_of(server.url)
    batch = submit(client, as_file([{"input": "a"}, {"input": []}]))
    save = Store.save

    def stop_at_the_end(store, batch):
        if batch.status == "completed":
            raise InterruptedError
        save(store, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "save", stop_at_the_end)
        with pytest.raises(InterruptedError):
            runner_of(server, batch).compute(None)
    runner_of(server, batch).compute(None)
    batch, found = outcome(server, batch)
    listed = {file.id for file in client.files.list(purpose="batch_output")}
    assert listed == {batch.output_file_id, batch.error_file_id}
    assert list(found) == ["0", "1"]
