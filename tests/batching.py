"""Write, send and read batches, for their tests."""

import json
import os

import openai
from serving import wait_until

ENDED = ("completed", "failed", "cancelled")
# At idle priority a child would wait for the tests that run beside its own. A job's own plan would
# need a million tokens for a second shard. And a file named slow gives a test time to look.
_IN_A_CHILD = """
import os
import sys
import time

if "tokenmill.server.batches.child" in sys.orig_argv:
    from tokenmill.io.output.store import Store
    from tokenmill.scheduler import plan

    def commit_slowly(*arguments, commit=Store.commit_part):
        part = commit(*arguments)
        if os.path.exists(os.path.join(os.path.dirname(__file__), "slow")):
            time.sleep(0.1)
        return part

    os.sched_setscheduler = lambda *arguments: None
    plan._SHARD_BYTES = 4000
    Store.commit_part = commit_slowly
"""


def hasten_children(folder, monkeypatch):
    """Those of a server in this process, or in one that it starts."""
    (folder / "sitecustomize.py").write_text(_IN_A_CHILD)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def client_of(url, api_key="none"):
    http_client = openai.DefaultHttpxClient(trust_env=False, verify=False)
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key=api_key, max_retries=0, http_client=http_client
    )


def request_line(custom_id, body, url="/v1/embeddings"):
    line = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(line, ensure_ascii=False)


def as_file(bodies, url="/v1/embeddings"):
    """Each request's custom_id is its index."""
    lines = [request_line(str(index), body, url) for index, body in enumerate(bodies)]
    return "".join(line + "\n" for line in lines).encode()


def upload(client, content, **options):
    return client.files.create(file=("requests.jsonl", content), purpose="batch", **options)


def submit(client, content, url="/v1/embeddings", **options):
    file = upload(client, content)
    return client.batches.create(
        input_file_id=file.id, endpoint=url, completion_window="24h", **options
    )


def ended(client, batch):
    wait_until(lambda: client.batches.retrieve(batch.id).status in ENDED)
    return client.batches.retrieve(batch.id)


def json_lines(content):
    return [json.loads(line) for line in content.splitlines()]


def download(client, file_id):
    return json_lines(client.files.content(file_id).content)
