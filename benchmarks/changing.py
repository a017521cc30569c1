"""How soon a job starts on a large corpus, and what a refresh costs after a small change.

python benchmarks/changing.py DATA WORK [--only start plan refresh] [--rows 1000000]

WORK keeps the corpora, and the output and time of the refresh's first run, which is most of the
time. It needs about 10 GB.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import mock_s3
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from contenders import tokenmill
from corpus import compressed_file, distinct_sentences, json_lines, sentence_files
from measuring import MINILM

PARTS = ("start", "plan", "refresh")
TINY = Path(__file__).parent.parent / "tests/fixtures/tiny/bert"
FIRST_PART_SECONDS = 5
PLAN_SECONDS = 60
PLANNED_FILES = 100_000
S3_LATENCY = 0.02
CHANGED_SHARE = 0.001
REFRESH_SHARE = 0.05
CHECKED_ROWS = 2000  # unchanged rows whose vectors are computed afresh, besides all changed ones


def at_most(label: str, value: float, target: float, unit: str) -> str:
    outcome = "met" if value <= target else "MISSED"
    return f"{label}: {value:.1f}{unit} (target {target:g}{unit}) {outcome}"


def timed(*arguments: object) -> tuple[dict, float]:
    """A command's summary, and its seconds from the start of its process to the end."""
    began = time.perf_counter()
    summary = tokenmill(*arguments)
    return summary, time.perf_counter() - began


@contextmanager
def embedding(source: object, model: object, output: Path, *options: str) -> Iterator[psutil.Popen]:
    """A new job, which is stopped at the end of the block."""
    shutil.rmtree(output, ignore_errors=True)
    arguments = ["embed", source, "-m", model, "-o", output, *options]
    command = [sys.executable, "-m", "tokenmill", *map(str, arguments)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
        try:
            yield job
        finally:
            job.terminate()


def wait_for(job: psutil.Popen, folder: Path, pattern: str) -> tuple[float, float]:
    """The seconds until such a file exists, and the driver's peak private memory in MB."""
    began = time.perf_counter()
    peak = 0.0
    while not any(folder.glob(pattern)):
        assert job.poll() is None, f"{' '.join(job.args)} ended with no {pattern}"
        memory = job.memory_info()
        peak = max(peak, (memory.rss - memory.shared) / 1e6)
        time.sleep(0.02)
    return time.perf_counter() - began, peak


def megabytes_besides_parts(output: Path) -> float:
    size = 0
    for path in output.rglob("*"):
        if not path.name.startswith("part-"):
            with suppress(FileNotFoundError):
                size += path.stat().st_size
    return size / 1e6


def start(data: Path, work: Path) -> None:
    source = compressed_file(data, work)
    output = work / "started"
    tokenmill("embed", source, "-m", MINILM, "-o", output, "--limit", 10, "--overwrite")  # warms up
    for options in ([], ["--workers", "0"]):
        with embedding(source, MINILM, output, *options) as job:
            seconds, _ = wait_for(job, output, "part-*.parquet")
            time.sleep(10)
            staged = megabytes_besides_parts(output)
        label = f"First part, {' '.join(options) or 'default workers'}"
        print(at_most(label, seconds, FIRST_PART_SECONDS, " s"))
        print(f"  Ten seconds later, {staged:,.1f} MB are staged")


def plan(data: Path, work: Path) -> None:
    output = work / "planned"

    def measure(label: str, source: object) -> None:
        with embedding(source, MINILM, output) as job:
            seconds, peak = wait_for(job, output, "_manifest.json")
        size = (output / "_manifest.json").stat().st_size / 1e6
        print(at_most(f"Plan of {PLANNED_FILES:,} files, {label}", seconds, PLAN_SECONDS, " s"))
        print(f"  The driver has {peak:.0f} MB, and the manifest {size:.1f} MB")

    for rows in (PLANNED_FILES, 10 * PLANNED_FILES):
        folder = sentence_files(data, work, rows, PLANNED_FILES)
        measure(f"{rows:,} rows, local", folder)
        with mock_s3.serving(folder, S3_LATENCY) as server:
            measure(f"{rows:,} rows, S3", server.uri)
        print(f"  Requests until it was stopped: {dict(server.requests)}")


def change_rows(files: list[Path], count: int, texts: Iterator[str]) -> list[dict]:
    """Edit, insert and delete `count` rows in all, in turn. Returns the new rows."""
    chance = random.Random(0)
    new_rows = []
    for file in files:
        lines = file.read_text().splitlines(keepends=True)
        places = sorted(chance.sample(range(len(lines)), count // len(files)), reverse=True)
        for turn, place in enumerate(places):
            action = ("edit", "insert", "delete")[turn % 3]
            if action == "delete":
                del lines[place]
                continue
            row = {"id": -1 - len(new_rows), "text": f"Lately {next(texts)}"}
            if action == "edit":
                row["id"] = json.loads(lines.pop(place))["id"]
            lines.insert(place, json_lines([row]))
            new_rows.append(row)
        file.write_text("".join(lines))
    return new_rows


def check_refreshed(corpus: Path, output: Path, new_rows: list[dict], work: Path) -> None:
    """All rows and their order against a fresh job of a tiny model; some vectors against MiniLM."""
    fresh = work / "fresh"
    shutil.rmtree(fresh, ignore_errors=True)
    tokenmill("embed", corpus, "-m", TINY, "-o", fresh, "--workers", 0, "--max-tokens", 4)
    columns = ["id", "text", "_file", "_row", "_error"]
    rows = pq.read_table(output, columns=columns)
    assert rows.equals(pq.read_table(fresh, columns=columns)), "the rows differ from a fresh job's"

    ids = random.Random(0).sample(rows["id"].to_pylist(), CHECKED_ROWS)
    ids += [row["id"] for row in new_rows]
    sample = pq.read_table(output, filters=[("id", "in", ids)])
    pq.write_table(pa.table({"text": sample["text"]}), work / "sample.parquet")
    shutil.rmtree(fresh)
    tokenmill("embed", work / "sample.parquet", "-m", MINILM, "-o", fresh)
    vectors = pq.read_table(fresh)["embedding"]
    assert sample["embedding"].equals(vectors), "the vectors differ from a fresh job's"


def restore(kept: Path, place: Path) -> None:
    shutil.rmtree(place, ignore_errors=True)
    shutil.copytree(kept, place)  # with the files' times


def refresh(data: Path, work: Path, rows: int) -> None:
    original = sentence_files(data, work, rows)
    corpus = work / "corpus"
    output = work / "refreshed"
    first_output = work / f"first-run-{rows}"
    first_time = work / f"first-run-{rows}.seconds"
    if not first_time.exists():
        restore(original, corpus)
        tokenmill("embed", corpus, "-m", MINILM, "-o", output, "--limit", 10, "--overwrite")
        shutil.rmtree(first_output, ignore_errors=True)
        _, seconds = timed("embed", corpus, "-m", MINILM, "-o", first_output)
        first_time.write_text(str(seconds))
    first_seconds = float(first_time.read_text())
    print(f"First run of {rows:,} rows: {first_seconds:.1f} s")

    for label, file_count in (("in every file", None), ("in one file", 1)):
        restore(original, corpus)
        restore(first_output, output)
        files = sorted(corpus.rglob("*.jsonl"))[:file_count]
        new_rows = change_rows(files, round(CHANGED_SHARE * rows), distinct_sentences(data, seed=1))
        subprocess.run(["sync"], check=True)  # or the refresh waits for the copies to be written
        summary, seconds = timed("embed", corpus, "-m", MINILM, "-o", output, "--refresh")
        share = 100 * seconds / first_seconds
        print(at_most(f"Refresh, changes {label}", share, 100 * REFRESH_SHARE, "%"))
        counts = {key: summary[key] for key in ("rows_computed", "rows_added", "rows_removed")}
        print(f"  {seconds:.1f} s, {counts}")
        assert summary["rows_computed"] == len(new_rows)
        check_refreshed(corpus, output, new_rows, work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the refreshed corpus")
    options = parser.parse_args()
    work = options.work.absolute()
    if "start" in options.only:
        start(options.data, work)
    if "plan" in options.only:
        plan(options.data, work)
    if "refresh" in options.only:
        refresh(options.data, work, options.rows)


if __name__ == "__main__":
    main()
