"""The server's rates and latency beside other servers', and its memory under overload.

python benchmarks/serving.py DATA WORK [--llama-server PROGRAM] [--infinity PROGRAM]
python benchmarks/serving.py DATA WORK --overload
"""

import argparse
import os
import resource
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import numpy as np
import psutil
from huggingface_hub import hf_hub_download, snapshot_download
from measuring import MINILM, paragraphs, sentences, verdict
from serving_load import Load, closed_loop, encode_request, open_loop

import tokenmill
from tokenmill.core.inference.pooling import cosines
from tokenmill.system import machine

PARAGRAPHS_IN_REQUEST = 8
IDLE_QUERIES = 60
IDLE_PAUSE = 0.01
CHECKED_TEXTS = 48  # of each corpus, for accuracy
# Infinity reports usage unless it is told not to.
INFINITY_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "INFINITY_ANONYMOUS_USAGE_STATS": "0",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}


@dataclass
class Server:
    name: str
    command: list[str]  # without its host and port
    folder: Path
    environment: dict[str, str] = field(default_factory=dict)
    port: int = 0
    process: subprocess.Popen | None = None
    worst_cosine: float = 0.0
    rates: dict[str, list[float]] = field(default_factory=dict)  # texts a second, in each round
    idle_latencies: list[float] = field(default_factory=list)
    generator_share: float = 0.0  # the most, of all the cores

    def rate(self, work: str) -> float:
        return statistics.median(self.rates[work])

    @property
    def idle_ms(self) -> float:
        return 1000 * statistics.median(self.idle_latencies)


def our_server(work: Path) -> Server:
    command = [sys.executable, "-m", "tokenmill", "serve", "-m", MINILM, "--name", "m", "--quiet"]
    command += ["--batch-folder", str(work / "batches")]
    return Server("tokenmill", command, work)


def llama_server(program: str, data: Path, work: Path) -> Server:
    model = data / "all-MiniLM-L6-v2-Q8_0.gguf"
    options = "--embeddings --no-webui --log-disable --cache-ram 0 -np 16 -c 8192 -b 512 -ub 512"
    command = [program, "-m", str(model), "-t", str(machine.cpus()), "-fa", "on", *options.split()]
    return Server("llama-server Q8_0", command, work)


def infinity_server(program: str, work: Path, name: str, weights: str, batch: int) -> Server:
    """Its ONNX engine opens a local model only as the working folder."""
    folder = work / Path(weights).stem
    if not folder.exists():
        settings = snapshot_download(MINILM, allow_patterns=["*.json", "vocab.txt"])
        shutil.copytree(settings, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", weights), folder)
    options = "--model-id . --served-model-name m --url-prefix /v1 --device cpu --engine optimum"
    options += f" --no-model-warmup --no-bettertransformer --log-level warning --batch-size {batch}"
    options += " --pooling-method mean"  # this engine otherwise takes CLS, whatever the model says
    home = str(work / f"home-{folder.name}")
    environment = INFINITY_ENVIRONMENT | {"HF_HOME": home, "INFINITY_HOME": home}
    return Server(name, [program, "v2", *options.split()], folder, environment)


@contextmanager
def running(server: Server) -> Iterator[None]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        server.port = unused.getsockname()[1]
    command = [*server.command, "--host", "127.0.0.1", "--port", str(server.port)]
    with (server.folder / f"{server.name}.log").open("w") as log:
        server.process = subprocess.Popen(
            command, cwd=server.folder, env=os.environ | server.environment, stdout=log, stderr=log
        )
    try:
        yield
    finally:
        server.process.kill()
        server.process.wait()


def wait_until_ready(server: Server) -> None:
    while server.process.poll() is None:
        with suppress(httpx.TransportError):
            if httpx.get(f"http://127.0.0.1:{server.port}/health", verify=False).is_success:
                return
        time.sleep(0.3)
    sys.exit(f"{server.name} did not start; see its log in {server.folder}.")


@contextmanager
def awake(server: Server) -> Iterator[None]:
    """The other servers stay stopped, since some take CPU time while idle."""
    server.process.send_signal(signal.SIGCONT)
    yield
    server.process.send_signal(signal.SIGSTOP)


def embed(server: Server, texts: list[str]) -> np.ndarray:
    url = f"http://127.0.0.1:{server.port}/v1/embeddings"
    reply = httpx.post(url, json={"model": "m", "input": texts}, timeout=60, verify=False)
    return np.array([item["embedding"] for item in reply.raise_for_status().json()["data"]])


def as_requests(texts: list[str], size: int) -> list[bytes]:
    return [encode_request(texts[start : start + size]) for start in range(0, len(texts), size)]


def measure_rate(server: Server, work: str, texts: list[str], size: int, clients: int) -> None:
    load = closed_loop(server.port, as_requests(texts, size), clients)
    assert set(load.statuses) == {200}, (server.name, load.statuses)
    server.rates.setdefault(work, []).append(len(texts) / load.seconds)
    server.generator_share = max(server.generator_share, generator_share(load))


def generator_share(load: Load) -> float:
    return load.cpu_seconds / load.seconds / machine.cpus()


def job_rate(model: tokenmill.Model, texts: list[str]) -> float:
    """A job's arithmetic without its start, reading or writing, so the best that a job can do."""
    started = time.perf_counter()
    model.embed(texts)
    return len(texts) / (time.perf_counter() - started)


def compare(servers: list[Server], short: list[str], long: list[str], arguments) -> None:
    model = tokenmill.load(MINILM)
    checked = short[-CHECKED_TEXTS:] + long[-CHECKED_TEXTS:]
    right = model.embed(checked, precision="exact")
    model.embed(checked)
    job_rates = []
    with ExitStack() as stack:
        for server in servers:
            stack.enter_context(running(server))
        for server in servers:
            wait_until_ready(server)
            with awake(server):
                server.worst_cosine = cosines(right, embed(server, checked)).min()
        for turn in range(arguments.rounds):  # no server sees a text twice under load
            some_short = short[turn * arguments.sentences :][: arguments.sentences]
            some_long = long[turn * arguments.paragraphs :][: arguments.paragraphs]
            job_rates.append(job_rate(model, some_long))
            for server in servers:
                with awake(server):
                    measure_rate(server, "paragraphs", some_long, PARAGRAPHS_IN_REQUEST, 16)
                    measure_rate(server, "sentences", some_short, 1, 64)
                    queries = as_requests(some_short[:IDLE_QUERIES], 1)
                    idle = closed_loop(server.port, queries, 1, IDLE_PAUSE)
                    server.idle_latencies += idle.latencies[200]
    report(servers, statistics.median(job_rates))


def report(servers: list[Server], job: float) -> None:
    print("| Server | Paragraphs/s | Sentences/s | Idle ms | Worst cosine | Generator's share |")
    print("|---|--:|--:|--:|--:|--:|")
    for server in servers:
        print(
            f"| {server.name} | {server.rate('paragraphs'):.1f} | {server.rate('sentences'):.0f} "
            f"| {server.idle_ms:.1f} | {server.worst_cosine:.6f} | {server.generator_share:.1%} |"
        )
    ours, *peers = servers
    print(verdict(f"Of a job's {job:.1f} paragraphs/s", ours.rate("paragraphs") / job, 0.8))
    for peer in peers:
        for work in ("paragraphs", "sentences"):
            print(verdict(f"{work} against {peer.name}", ours.rate(work) / peer.rate(work), 2))
        print(verdict(f"Idle latency of {peer.name} over ours", peer.idle_ms / ours.idle_ms, 1))


def overload(server: Server, short: list[str], long: list[str], seconds: float) -> None:
    """Ten times the requests that it can answer. Its queue fills in the first seconds."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    requests = as_requests(long, PARAGRAPHS_IN_REQUEST)
    megabytes = []
    ended = threading.Event()

    def watch_memory() -> None:
        while not ended.wait(seconds / 6):
            megabytes.append(round(psutil.Process(server.process.pid).memory_info().rss / 1e6))

    with running(server), ThreadPoolExecutor() as threads:
        wait_until_ready(server)
        capacity = 64 / closed_loop(server.port, requests[:64], 16).seconds
        threads.submit(watch_memory)
        queries = as_requests(short[: int(seconds)], 1)
        beside = threads.submit(closed_loop, server.port, queries, 1, 0.8)
        try:
            load = open_loop(server.port, requests, 10 * capacity, seconds)
        finally:
            ended.set()
        query_latencies = beside.result().latencies[200]
    print(
        f"It holds {capacity:.1f} requests/s, and was sent {10 * capacity:.0f} for {seconds:g} s."
    )
    print(f"It answered {load.statuses[200] / load.seconds:.1f} a second.")
    for status, latencies in sorted(load.latencies.items()):
        median = 1000 * statistics.median(latencies)
        print(f"Status {status}: {len(latencies):,} requests, median {median:,.1f} ms.")
    median = 1000 * statistics.median(query_latencies)
    print(f"Short queries beside them: {len(query_latencies)} of {len(queries)} answered,", end=" ")
    print(f"median {median:.0f} ms.")
    print(f"Resident MB every {seconds / 6:g} s: {megabytes}")
    print(f"The generator's share of the cores: {generator_share(load):.1%}")
    answered = load.statuses[200] + load.statuses[429]
    print(verdict("Share answered or given 429", answered / load.statuses.total(), 1))
    print(verdict("Memory half way through, over its peak", megabytes[2] / max(megabytes), 0.98))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--llama-server", metavar="PROGRAM")
    parser.add_argument("--infinity", metavar="PROGRAM", help="infinity_emb, with its ONNX engine")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--sentences", type=int, default=1000, help="in a round")
    parser.add_argument("--paragraphs", type=int, default=256, help="in a round")
    parser.add_argument("--overload", action="store_true")
    arguments = parser.parse_args()
    data = arguments.data.absolute()
    work = arguments.work.absolute()
    work.mkdir(parents=True, exist_ok=True)

    # Servers cut long texts in different ways, so only those that none cuts are sent.
    model = tokenmill.load(MINILM)
    long = [text for text in paragraphs(data) if len(model.tokenize(text)) <= 256]
    short = sentences(data)
    random = np.random.default_rng(0)
    random.shuffle(long)
    random.shuffle(short)
    if arguments.overload:
        overload(our_server(work), short, long, 60)
        return
    servers = [our_server(work)]
    if arguments.llama_server:
        servers.append(llama_server(arguments.llama_server, data, work))
    if arguments.infinity:
        program = arguments.infinity
        servers.append(infinity_server(program, work, "Infinity f32", "onnx/model.onnx", 4))
        weights = "onnx/model_quantized.onnx"
        servers.append(infinity_server(program, work, "Infinity int8", weights, 4))
    compare(servers, short, long, arguments)


if __name__ == "__main__":
    main()
