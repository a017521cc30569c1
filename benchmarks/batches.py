"""Queries' latency while a server computes a batch, and its memory for a batch of 200 MB.

python benchmarks/batches.py DATA latency
python benchmarks/batches.py DATA memory
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from measuring import MINILM, MemoryWatch, paragraphs, sentences

COMMAND = [sys.executable, "-m", "tokenmill"]
QUERY_PAUSE_SECONDS = 0.05


@contextmanager
def served(folder: Path, *options: str) -> Iterator[httpx.Client]:
    arguments = ["serve", "-m", MINILM, "--port", "0", "--quiet", "--batch-folder", str(folder)]
    command = [*COMMAND, *arguments, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            addresses = (re.search(r"Listening on (\S+)", line) for line in server.stderr)
            address = next(filter(None, addresses))[1]
            with httpx.Client(base_url=address, timeout=600, trust_env=False) as client:
                yield client
        finally:
            server.terminate()


def write_requests(path: Path, texts: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8") as file:
        for number, text in enumerate(texts):
            line = {"custom_id": str(number), "url": "/v1/embeddings", "body": {"input": text}}
            print(json.dumps(line), file=file)


def run_batch(client: httpx.Client, path: Path) -> dict[str, Any]:
    """Upload, compute and download."""
    with path.open("rb") as file:
        upload = client.post("/v1/files", files={"file": file}, data={"purpose": "batch"}).json()
    request = {"input_file_id": upload["id"], "endpoint": "/v1/embeddings"}
    batch = client.post("/v1/batches", json=request).json()
    while batch["status"] not in ("completed", "failed"):
        time.sleep(0.2)
        batch = client.get(f"/v1/batches/{batch['id']}").json()
    assert batch["request_counts"]["completed"] == batch["request_counts"]["total"] > 0, batch
    with client.stream("GET", f"/v1/files/{batch['output_file_id']}/content") as reply:
        batch["output_bytes"] = sum(map(len, reply.iter_raw()))
    return batch


def time_query(client: httpx.Client, text: str) -> float:
    time.sleep(QUERY_PAUSE_SECONDS)
    started = time.perf_counter()
    client.post("/v1/embeddings", json={"input": text}).raise_for_status()
    return 1000 * (time.perf_counter() - started)


def show_latency(label: str, milliseconds: list[float]) -> None:
    median, high, longest = np.percentile(milliseconds, [50, 99, 100])
    print(
        f"{label}: {len(milliseconds)} queries, median {median:.1f} ms, "
        f"99th percentile {high:.1f} ms, longest {longest:.1f} ms"
    )


def batch_beside_queries(client: httpx.Client, path: Path, queries: list[str]) -> dict[str, Any]:
    milliseconds = []
    texts = cycle(queries)
    started = time.perf_counter()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(run_batch, client, path)
        while not running.done():
            milliseconds.append(time_query(client, next(texts)))
    show_latency(
        f"Beside the batch, which took {time.perf_counter() - started:.1f} s", milliseconds
    )
    return running.result()


def latency(data: Path, folder: Path) -> None:
    requests = folder / "requests.jsonl"
    write_requests(requests, paragraphs(data))
    corpus = folder / "corpus.txt"
    corpus.write_text("\n".join(paragraphs(data)), "utf-8")
    queries = sentences(data)[:200]
    with served(folder / "state") as client:
        show_latency("Idle", [time_query(client, text) for text in queries])
        batch_beside_queries(client, requests, queries)
        started = time.perf_counter()
        batch = run_batch(client, requests)
        seconds = time.perf_counter() - started
    print(f"The batch alone: {batch['usage']['total_tokens']:,} tokens in {seconds:.1f} s")
    started = time.perf_counter()
    job = ["embed", str(corpus), "-m", MINILM, "-o", str(folder / "vectors"), "--workers", "0"]
    subprocess.run([*COMMAND, *job], check=True, capture_output=True)
    print(f"tokenmill embed: {time.perf_counter() - started:.1f} s")


def memory(data: Path, folder: Path) -> None:
    """Texts are cut to 8 tokens, so that the model's share of the time is small."""
    requests = folder / "requests.jsonl"
    for count in (5_000, 50_000):
        long_texts = (f"{text} " * 40 for text in cycle(paragraphs(data)))
        numbered = (f"{number} {text[:3900]}" for number, text in enumerate(long_texts))
        write_requests(requests, islice(numbered, count))
        with served(folder / "state", "--max-tokens", "8") as client, MemoryWatch() as watch:
            batch = batch_beside_queries(client, requests, sentences(data))
        print(
            f"{requests.stat().st_size / 1e6:.0f} MB in, {batch['output_bytes'] / 1e6:.0f} MB out: "
            f"the server and its child peaked at {watch.total:.0f} MB"
        )


def main() -> None:
    measures = {"latency": latency, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("measure", choices=measures)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measures[options.measure](options.data, Path(folder))


if __name__ == "__main__":
    main()
