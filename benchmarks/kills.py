"""Kill refreshes, arrays and migrations at random, and compare them with undisturbed jobs.

python benchmarks/kills.py DATA WORK RELEASED [--kills 100] [--seed 0]

RELEASED is a folder that holds the `tokenmill/` of commit 220bf2a, which writes format 1.
It takes about ten minutes.
"""

import argparse
import gzip
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from corpus import distinct_sentences, json_lines

MODEL = Path(__file__).absolute().parent.parent / "tests/fixtures/tiny/bert"
SUFFIXES = (".jsonl", ".jsonl.gz", ".parquet")
FILES = 6
MOST_ROWS_IN_A_FILE = 600
SHARES = 3
MOST_KILLS_OF_A_JOB = 6
PUBLISHING_SECONDS = 0.03  # about as long as an update leaves OUT without _SUCCESS
OPTIONS = ["--workers=0", "--threads=1", "--shard-rows=50", "--precision=high", "--json"]


class Corpus:
    """Files of several formats, with repeated texts and nulls."""

    def __init__(self, folder: Path, data: Path, chance: random.Random) -> None:
        self.folder = folder
        self.chance = chance
        self.texts = distinct_sentences(data)
        self.last_id = 0
        self.files: dict[Path, list[dict]] = {}

    def start_again(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self.files = {}
        for _ in range(FILES):
            self.add_file()

    def change(self) -> None:
        """Edit some files, and perhaps add, remove or rename one."""
        for path in self.chance.sample(list(self.files), 3):
            rows = self.files[path]
            for _ in range(self.chance.randint(1, 20)):
                start = self.chance.randrange(len(rows))
                end = start + self.chance.randint(0, 2)
                rows[start:end] = self.new_rows(self.chance.randint(1, 2))
            self.write(path, rows)
        if self.chance.random() < 0.5:
            self.add_file()
        if self.chance.random() < 0.5:
            path = self.chance.choice(list(self.files))
            path.unlink()
            rows = self.files.pop(path)
            if self.chance.random() < 0.5:
                self.write(self.new_path(), rows)

    def add_file(self) -> None:
        self.write(self.new_path(), self.new_rows(self.chance.randint(1, MOST_ROWS_IN_A_FILE)))

    def new_path(self) -> Path:
        return self.folder / f"{self.chance.getrandbits(32):08x}{self.chance.choice(SUFFIXES)}"

    def new_rows(self, count: int) -> list[dict]:
        rows = []
        for _ in range(count):
            self.last_id += 1
            (text,) = self.chance.choices([next(self.texts), "The same again.", None], [90, 9, 1])
            rows.append({"id": self.last_id, "text": text})
        return rows

    def write(self, path: Path, rows: list[dict]) -> None:
        self.files[path] = rows
        if path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=100)
        elif path.suffix == ".gz":
            path.write_bytes(gzip.compress(json_lines(rows).encode()))
        else:
            path.write_text(json_lines(rows))


def published(output: Path) -> list[pa.Table] | None:
    """What a reader who waits for _SUCCESS finds: the rows, and then each list of changes."""
    if not (output / "_SUCCESS").exists():
        return None
    changes = sorted(output.glob("_changes/*.parquet"))
    return [pq.read_table(output), *map(pq.read_table, changes)]


class Trial:
    def __init__(self, data: Path, work: Path, released: Path, seed: int) -> None:
        self.chance = random.Random(seed)
        self.work = work
        self.released = released
        self.corpus = Corpus(work / "corpus", data, self.chance)
        self.output = work / "output"
        self.kills: Counter[str] = Counter()  # by the kind of job
        self.kills_in_publishing = 0

    def start(
        self, output: Path, options: list[str], is_released: bool = False
    ) -> subprocess.Popen:
        environment = dict(os.environ)
        if is_released:
            environment["PYTHONPATH"] = str(self.released)
            environment["TOKENMILL_CACHE"] = str(self.work / "released-cache")
        arguments = ["embed", self.corpus.folder, "-m", MODEL, "-o", output, *OPTIONS, *options]
        return subprocess.Popen(
            [sys.executable, "-m", "tokenmill", *arguments],
            cwd=self.work,
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, output: Path, options: list[str], is_released: bool = False) -> None:
        assert not was_killed(self.start(output, options, is_released))

    def fresh_rows(self) -> pa.Table:
        fresh = self.work / "fresh"
        shutil.rmtree(fresh, ignore_errors=True)
        self.run(fresh, [])
        return pq.read_table(fresh)

    def refresh(self) -> None:
        self.run(self.output, [])
        self.corpus.change()
        self.disturb("refresh", ["--refresh"], [["--refresh"]])
        assert pq.read_table(self.output).equals(self.fresh_rows()), "a fresh job differs"

    def array(self) -> None:
        options = []
        if self.chance.random() < 0.5:
            self.run(self.output, [])
            self.corpus.change()
            options = ["--refresh"]
        shares = [[*options, "--array", f"{share}/{SHARES}"] for share in range(SHARES)]
        self.disturb("array", options, shares)
        assert pq.read_table(self.output).equals(self.fresh_rows()), "a fresh job differs"

    def migration(self) -> None:
        if self.chance.random() < 0.5:
            self.run(self.output, [], is_released=True)
        else:
            job = self.start(self.output, [], is_released=True)
            while job.poll() is None and not any(self.output.glob("part-*5.parquet")):
                time.sleep(0.001)
            job.kill()
            was_killed(job)
        options = []
        if self.chance.random() < 0.5:
            self.corpus.change()
            options = ["--refresh"]
        self.disturb("migration", options, [options])

    def disturb(self, kind: str, whole_job: list[str], commands: list[list[str]]) -> None:
        """Kill `commands` several times, finish them, and compare with `whole_job` on a copy."""
        copy = self.work / "undisturbed"
        shutil.rmtree(copy, ignore_errors=True)
        if self.output.exists():
            shutil.copytree(self.output, copy)
        before = published(copy)
        job = self.start(copy, whole_job)
        wait_until_at_work(job, copy)
        began = time.perf_counter()
        assert not was_killed(job)
        seconds = time.perf_counter() - began
        after = published(copy)

        kills = self.chance.randint(1, MOST_KILLS_OF_A_JOB)
        for kills_left in range(kills, 0, -1):
            chosen = self.chance.choices(commands, k=self.chance.randint(1, len(commands)))
            jobs = [self.start(self.output, options) for options in chosen]
            if kills_left <= 2 and self.chance.random() < 0.6:
                wait_until_publishing(jobs[0], self.output)
                time.sleep(self.chance.uniform(0, PUBLISHING_SECONDS))
            else:
                wait_until_at_work(jobs[0], self.output)
                time.sleep(self.chance.uniform(0, seconds / kills))
            jobs[0].kill()
            killed = [was_killed(job) for job in jobs]
            found = published(self.output)
            assert found in (None, before, after), f"{self.output} is mixed, and has _SUCCESS"
            if killed[0] and found != after:  # otherwise it came too late to count
                self.kills[kind] += 1
                if before is not None and found is None:
                    self.kills_in_publishing += 1

        in_any_order = self.chance.sample(commands, len(commands))
        for job in [self.start(self.output, options) for options in in_any_order]:
            assert not was_killed(job)
        assert published(self.output) == after, f"{self.output} differs from {copy}"


def wait_until_at_work(job: subprocess.Popen, output: Path) -> None:
    """It opens a log when its imports are done and its request is checked."""
    logs = set(output.glob("_log/*"))
    while job.poll() is None and set(output.glob("_log/*")) <= logs:
        time.sleep(0.005)


def wait_until_publishing(job: subprocess.Popen, output: Path) -> None:
    """Chance alone would seldom hit the short time for which an update has no _SUCCESS."""
    wait_until_at_work(job, output)
    while job.poll() is None and (output / "_SUCCESS").exists():
        time.sleep(0.001)


def was_killed(job: subprocess.Popen) -> bool:
    """Wait for its end, which must be that or a success."""
    _, errors = job.communicate()
    assert job.returncode in (0, -signal.SIGKILL), f"{job.args} failed:\n{errors}"
    return job.returncode != 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "work", "released"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    options.work.mkdir(parents=True, exist_ok=True)
    trial = Trial(options.data, options.work, options.released, options.seed)
    kinds = {"refresh": trial.refresh, "array": trial.array, "migration": trial.migration}
    while trial.kills.total() < options.kills:
        shutil.rmtree(trial.output, ignore_errors=True)
        trial.corpus.start_again()
        least_killed = min(kinds, key=lambda kind: trial.kills[kind])
        kinds[least_killed]()
        print(f"{trial.kills.total()} kills: {dict(trial.kills)}", flush=True)
    print(f"{trial.kills_in_publishing} of them left an update half published, with no _SUCCESS")
    print("Every job ended with the bits of an undisturbed one: met")


if __name__ == "__main__":
    main()
