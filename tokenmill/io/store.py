"""A job's output folder. A committed part marks its shard as done, and holds its receipt."""

import fcntl
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from tokenmill.errors import JobError, RequestError
from tokenmill.io.corpus import digest
from tokenmill.io.location import TEMPORARY_NAME, Location
from tokenmill.io.manifest import Manifest

Receipt = dict[str, Any]
SINGLE_FILES = (".parquet", ".jsonl", ".npy")
_PART = re.compile(r"part-(\d{10})\.parquet")
_MANIFEST, _OWNER, _LOCK, _STAGING, _SUMMARY, _SUCCESS = (
    "_manifest.json",
    "_owner",
    "_lock",
    "_staging",
    "_summary.json",
    "_SUCCESS",
)
_RECEIPT_KEY = b"tokenmill"
_FOOTERS_AT_ONCE = 256


class Store:
    def __init__(self, output: Location) -> None:
        self.output = output
        self.single_file = output if output.name.lower().endswith(SINGLE_FILES) else None
        self.folder = output.plus(".tokenmill") if self.single_file else output
        self.staging = self.folder / _STAGING

    def part(self, index: int) -> Location:
        return self.folder / f"part-{index:010}.parquet"

    def part_numbers(self) -> list[int]:
        return sorted(
            int(match[1]) for name in self.folder.names() if (match := _PART.fullmatch(name))
        )

    # The driver's side

    def check_ownership(self) -> None:
        """Refuse an output that holds anything but an earlier job's files."""
        try:
            if self.folder.info().type == fs.FileType.File:
                raise RequestError(
                    f"The output {self.folder} is a file; name a folder, or a new .parquet, "
                    ".jsonl or .npy."
                )
            names = self.folder.names()
            if _MANIFEST in names and _OWNER in names:
                return
            if self.single_file and self.single_file.exists():
                raise RequestError(
                    f"{self.single_file} exists and is not an earlier job's; remove it, or choose "
                    "another name."
                )
        except OSError as error:
            raise RequestError(f"Cannot use the output {self.output}: {error}") from None
        started = (_LOCK, _STAGING, _OWNER, "lost+found")
        if foreign := [
            n for n in names if n not in started and not n.startswith((".", "_writing-"))
        ]:
            raise RequestError(
                f"The output {self.folder} holds other files, such as {min(foreign)}; choose a "
                "new or empty folder."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second driver out. An object store has no locks, and relies on `check_owner`."""
        if not self.folder.is_local:
            yield
            return
        existed = self.folder.exists()
        try:
            os.makedirs(self.folder.path, exist_ok=True)
            lock = open((self.folder / _LOCK).path, "ab")  # noqa: SIM115
        except OSError as error:
            raise RequestError(f"Cannot write to {self.folder}: {error.strerror}.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RequestError(
                    f"Another job is writing to {self.output}; wait for it to end."
                ) from None
            except OSError:
                pass  # some cluster file systems have no locks either
            try:
                yield
            except RequestError:
                if not existed and not self.part_numbers():
                    self.folder.delete()
                raise

    def is_running(self) -> bool | None:
        if not self.folder.is_local:
            return None
        try:
            with open((self.folder / _LOCK).path, "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def read_manifest(self) -> Manifest | None:
        location = self.folder / _MANIFEST
        return Manifest.from_json(location.read(), location.name) if location.exists() else None

    def begin(self, manifest: Manifest) -> str:
        """Record the plan, and return the token that workers must find before they commit."""
        (self.folder / _SUCCESS).delete()
        (self.folder / _SUMMARY).delete()
        owner = digest(
            [manifest.identity(), manifest.shard_ends, [s.sha256 for s in manifest.sources]]
        )
        (self.folder / _OWNER).write(owner.encode())
        self.write_manifest(manifest)
        return owner

    def write_manifest(self, manifest: Manifest) -> None:
        (self.folder / _MANIFEST).write(manifest.to_json())

    def remove_results(self) -> None:
        (self.folder / _SUCCESS).delete()
        if self.single_file:
            self.single_file.delete()
        self.remove_parts()

    def remove_parts(self, first: int = 0) -> None:
        for index in self.part_numbers():
            if index >= first:
                self.part(index).delete()

    def receipts(self) -> Iterator[tuple[int, Receipt | None]]:
        """Of every part there is, in order. A damaged part has none."""
        numbers = self.part_numbers()
        with ThreadPoolExecutor(1 if self.folder.is_local else 32) as pool:
            for start in range(0, len(numbers), _FOOTERS_AT_ONCE):
                batch = numbers[start : start + _FOOTERS_AT_ONCE]
                yield from zip(batch, pool.map(self._receipt, batch), strict=True)

    def _receipt(self, index: int) -> Receipt | None:
        with self.part(index).open() as file:
            try:
                return dict(json.loads(pq.read_metadata(file).metadata[_RECEIPT_KEY]))
            except (pa.ArrowInvalid, KeyError, TypeError, ValueError):
                return None

    def tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """All results in order, a row group at a time."""
        for index in self.part_numbers():
            with self.part(index).open() as file:
                part = pq.ParquetFile(file)
                for group in range(part.num_row_groups):
                    yield part.read_row_group(
                        group, columns, use_threads=False
                    ).replace_schema_metadata()

    def read_summary(self) -> dict[str, Any] | None:
        location = self.folder / _SUMMARY
        return dict(json.loads(location.read())) if location.exists() else None

    def write_summary(self, summary: dict[str, Any]) -> None:
        (self.folder / _SUMMARY).write(json.dumps(summary, indent=2).encode())

    def succeeded(self) -> bool:
        return (self.folder / _SUCCESS).exists()

    def finish(self) -> None:
        self.staging.delete()
        for name in self.folder.names():
            if TEMPORARY_NAME.fullmatch(name):
                (self.folder / name).delete()
        (self.folder / _SUCCESS).write(b"")
        if self.single_file:
            self.remove_parts()

    # The worker's side

    def check_owner(self, owner: str) -> None:
        if (self.folder / _OWNER).read().decode() != owner:
            raise JobError(f"Another job has taken over {self.output}, so this one has stopped.")

    def commit_part(
        self,
        index: int,
        owner: str,
        schema: pa.Schema,
        tables: Iterable[pa.Table],
        receipt: Callable[[], Receipt],
    ) -> None:
        with self.part(index).committing() as file:
            with parquet_writer(file, schema) as writer:
                for table in tables:
                    writer.write_table(table)
                writer.add_key_value_metadata({_RECEIPT_KEY: json.dumps(receipt())})
            self.check_owner(owner)


def parquet_writer(file: Any, schema: pa.Schema) -> pq.ParquetWriter:
    """Vectors neither repeat nor compress, and trying costs more than all the rest of writing."""
    flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
    return pq.ParquetWriter(
        file,
        schema,
        compression=dict.fromkeys(flat, "snappy") or "none",
        use_dictionary=["_file", "_error"],
        write_statistics=flat,
    )
