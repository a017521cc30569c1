"""Time tokenmill, llama.cpp and the Python peers on one workload, each in its better layout."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measuring import MemoryWatch

CORES = sorted(os.sched_getaffinity(0))[:2]
LAYOUTS = ((1, 2), (2, 1))  # processes, threads in each
STEADY_SECONDS = 6  # the least that a contender is timed for
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}


@dataclass
class Workload:
    name: str
    task: str  # embed, or perplexity under the llama.cpp protocol
    model: str
    texts: list[str]
    folder: Path
    tokens: int = 0
    seconds: float = 0.0  # that tokenmill takes at `high`; it sizes the longer runs

    def corpus(self, copies: int = 1) -> Path:
        path = self.folder / f"{self.name.replace(' ', '-')}-{copies}.parquet"
        texts = self.texts * copies if self.task == "embed" else ["\n".join(self.texts * copies)]
        pq.write_table(pa.table({"text": texts}), path)
        return path


@dataclass
class Result:
    tokens_per_second: float
    layout: str
    megabytes: float
    answer: np.ndarray | float | None  # vectors, or a perplexity
    precision: str = ""


def tokenmill(*arguments: object, environment: dict[str, str] | None = None) -> dict:
    command = [sys.executable, "-m", "tokenmill", *map(str, arguments), "--json"]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, check=True, env=os.environ | (environment or {})
    )
    return json.loads(done.stdout)


def run_tokenmill(
    work: Workload,
    precision: str,
    workers: int,
    threads: int,
    seconds: float = 0,
    avx2: bool = False,
) -> Result:
    """Each copy of the corpus is a shard of its own, so that no repeated text is skipped."""
    copies = 2 * round(seconds / work.seconds / 2 + 0.5) if seconds else 1
    output = work.folder / "output"
    shutil.rmtree(output, ignore_errors=True)
    options = (
        ["--max-tokens", 256, "--shard-rows", len(work.texts)]
        if work.task == "embed"
        else ["--protocol", "llama.cpp", "--shard-rows", 4]
    )
    with MemoryWatch() as memory:
        summary = tokenmill(
            work.task, work.corpus(copies), "-m", work.model, "-o", output, *options,
            *(["--pooling", "mean"] if work.task == "embed" else []),
            "--precision", precision, "--workers", workers, "--threads", threads,
            environment=AVX2 if avx2 else None,
        )  # fmt: skip
    table = pq.read_table(output)
    if work.task == "embed":
        answer = np.array(table["embedding"][: len(work.texts)].to_pylist())
    else:
        windows = table[: work.tokens // 512 or None].to_pydict()
        answer = float(np.exp(sum(windows["nll"]) / sum(windows["n_scored"])))
    work.tokens = work.tokens or summary["tokens"]
    layout = f"{workers} Ray worker(s)" if workers else f"1 x {threads}"
    return Result(summary["tokens_per_second"], layout, memory.total, answer, summary["precision"])


def best(results: list[Result]) -> Result:
    return max(results, key=lambda result: result.tokens_per_second)


def _start(command: list[object], core: list[int], **options: object) -> subprocess.Popen:
    threads = dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS"), str(len(core)))
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS")} | threads
    pinned = ["taskset", "-c", ",".join(map(str, core)), *map(str, command)]
    return subprocess.Popen(pinned, env=environment, text=True, **options)


def _cores(processes: int) -> list[list[int]]:
    return [CORES] if processes == 1 else [[core] for core in CORES]


def run_peer(python: Path, peer: str, works: list[Workload]) -> list[Result]:
    """All of `works` share a model, so that it is loaded once."""
    first, found = works[0], [[] for _ in works]
    corpora = [work.corpus() for work in works]
    for processes, threads in LAYOUTS:
        command = [
            python,
            Path(__file__).with_name("peer.py"),
            peer,
            first.model,
            first.folder,
            first.task,
            threads,
            *corpora,
        ]
        with MemoryWatch() as memory, (first.folder / "peers.log").open("a") as log:
            running = [
                _start(command, core, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
                for core in _cores(processes)
            ]
            if not all(process.stdout.readline() for process in running):
                raise RuntimeError(f"{peer} failed; see {log.name}")
            for work, corpus, results in zip(works, corpora, found, strict=True):
                began, passes = time.perf_counter(), 0
                while (seconds := time.perf_counter() - began) < STEADY_SECONDS:
                    for part, process in enumerate(running):
                        request = [str(corpus), part, processes, str(work.folder / f"{part}.npy")]
                        print(json.dumps(request), file=process.stdin, flush=True)
                    for process in running:
                        process.stdout.readline()
                    passes += 1
                parts = [np.load(work.folder / f"{part}.npy") for part in range(processes)]
                values = np.concatenate(parts)
                for part, own in enumerate(parts):
                    values[part::processes] = own
                answer = values if work.task == "embed" else float(np.exp(values.mean(dtype=float)))
                rate = passes * work.tokens / seconds
                results.append(Result(rate, f"{processes} x {threads}", memory.total, answer))
            for process in running:
                process.communicate()
    return [best(results) for results in found]


def quantized(tools: Path, model: str, folder: Path, kind: str) -> Path:
    whole, path = folder / "whole.gguf", folder / f"{kind}.gguf"
    if not whole.exists():
        tokenmill("convert", model, "-o", whole, "--type", "f32")
    if not path.exists():
        subprocess.run(
            [tools / "llama-quantize", whole, path, kind], check=True, capture_output=True
        )
    return path


def llama_perplexity_rate(
    tools: Path, model: Path, text: Path, chunks: int, processes: int, *options: object
) -> float:
    """Tokens a second, from the times at which it prints its chunks: loading is left out."""
    command = [
        tools / "llama-perplexity",
        "-m",
        model,
        "-f",
        text,
        "-c",
        512,
        "-b",
        512,
        "--chunks",
        chunks,
        "-t",
        2 // processes,
        *options,
    ]
    running = [
        _start(command, core, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        for core in _cores(processes)
    ]
    times = [
        time.perf_counter()
        for character in iter(lambda: running[0].stdout.read(1), "")
        if character == ","
    ]
    for process in running:
        process.communicate()
    return processes * 512 * (chunks - 1) / (times[chunks - 1] - times[0])


def run_llama_cpp(tools: Path, work: Workload) -> Result:
    """The fastest tensor type and attention kernel, found on a short run."""
    text = work.folder / "llama.txt"
    settings = [(kind, flash) for kind in ("BF16", "Q8_0", "Q4_0") for flash in ("on", "off")]

    def rate(kind: str, flash: str, processes: int, share: float) -> float:
        model = quantized(tools, work.model, work.folder, kind)
        if work.task == "perplexity":
            text.write_text("\n".join(work.texts))
            return llama_perplexity_rate(
                tools, model, text, 2 + int(share * 4), processes, "-fa", flash
            )
        # It cannot truncate, so it gets rows that fit, and its loading time is taken off.
        rows = [row for row in work.texts if len(row) < 900][:: round(1 / share)]
        command = [
            tools / "llama-embedding",
            "-m",
            model,
            "-f",
            text,
            "--pooling",
            "mean",
            "-b",
            512,
            "-c",
            512,
            "--no-escape",
        ]
        seconds, tokens = [], 0
        for some in (rows[:1], rows):
            text.write_text("\n".join(some))
            began = time.perf_counter()
            options = ["--embd-output-format", "raw", "-t", 2 // processes, "-fa", flash]
            logs = [(work.folder / f"llama{core[0]}.log").open("w+") for core in _cores(processes)]
            for process in [
                _start([*command, *options, "-lv", 4], core, stdout=subprocess.DEVNULL, stderr=log)
                for core, log in zip(_cores(processes), logs, strict=True)
            ]:
                process.wait()
            seconds.append(time.perf_counter() - began)
            tokens = sum(
                map(
                    int,
                    re.findall(r"batch_decode: n_tokens = (\d+)", Path(logs[0].name).read_text()),
                )
            )
        return processes * tokens / (seconds[1] - seconds[0])

    kind, flash = max(settings, key=lambda setting: rate(*setting, 1, 0.08))
    results = []
    for processes, threads in LAYOUTS:
        with MemoryWatch() as memory:
            found = rate(kind, flash, processes, 0.5 if work.task == "embed" else 1)
        results.append(Result(found, f"{processes} x {threads}, {kind}", memory.total, None))
    return best(results)
