"""Refuse, before any work, an output or a report that would mislead or destroy something."""

import re
from collections.abc import Sequence

from pyarrow import fs

from tokenmill.errors import RequestError
from tokenmill.io.location import Location
from tokenmill.io.output.store import Store
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.listing import real_name

# A list of formats, since a folder's name may hold dots too, as in `bge-v1.5` or `wiki.en`.
_OTHER_FORMAT = re.compile(
    r"\.(csv|tsv|tab|psv|json|ndjson|jsonlines|jl|txt|xml|html?|ya?ml|xlsx?|ods"
    r"|arrows?|feather|ipc|pq|parq|orc|avro|npz|h5|hdf5?|mat|pkl|pickle|pth?|safetensors|gguf"
    r"|bin|fvecs|faiss|db|sqlite3?|duckdb|lance|zarr|tfrecords?"
    r"|gz|gzip|bz2|xz|zstd?|lz4|br|snappy|zip|tar|tgz|7z)$",
    re.IGNORECASE,
)
_START_OF_REPORT = re.compile(rb"<!doctype html>.*<title>tokenmill \w+: ", re.DOTALL)


def check_output_name(store: Store) -> None:
    """A name that promises another format must not become a folder of Parquet."""
    ending = _OTHER_FORMAT.search(store.output.name)
    if ending and store.output.info().type != fs.FileType.Directory:
        raise RequestError(
            f"An output cannot be a {ending[0]} file; end -o in .parquet, .jsonl or .npy, or "
            "name a folder."
        )


def check_report(path: str, inputs: Sequence[InputFile]) -> None:
    """A report replaces only an earlier report."""
    report = Location.parse(path)
    if not report.exists():
        return
    size = report.info().size  # which spares most inputs a look at their links
    alike = [file.location for file in inputs if file.location and file.size == size]
    if real_name(report) in map(real_name, alike):
        raise RequestError(f"--report names the input {report}; choose another name.")
    if report.info().is_file:
        with report.open() as file:
            if _START_OF_REPORT.match(file.read(1024)):
                return
    raise RequestError(
        f"{report} exists and is not an earlier report; remove it, or give --report another name."
    )
