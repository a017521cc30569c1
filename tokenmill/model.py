"""A model loaded in this process. It gives the same bits as a batch job with its settings."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.core import machine
from tokenmill.core.arithmetic import ARITHMETIC_VERSION, Arithmetic
from tokenmill.core.model_file import ModelFile, open_model
from tokenmill.errors import RequestError
from tokenmill.io.columns import row_values
from tokenmill.io.location import Location
from tokenmill.io.manifest import Manifest
from tokenmill.io.memory import read_memory
from tokenmill.io.readers import tidied
from tokenmill.io.reading import Reading
from tokenmill.io.store import Store
from tokenmill.job import make_job, requested_precision, tokenizer_identity
from tokenmill.options import DECLARATIONS, Options, check_options
from tokenmill.scheduler.precision import choose
from tokenmill.scheduler.resume import stored_arithmetic
from tokenmill.workers.tasks import make_task
from tokenmill.workers.tasks.base import Rows, Task, numbers
from tokenmill.workers.tasks.embed import EmbedTask

# What an earlier job's output restores. How it read its corpus says nothing about queries.
_RESTORED = (
    "add_bos",
    "add_eos",
    "parse_special",
    "pooling",
    "normalize",
    "max_tokens",
    "long",
    "overlap",
    "prompt",
    "dimensions",
    "dtype",
    "context",
    "stride",
)
_ROWS_AT_ONCE = 4096


class Model:
    """Options given here hold for every call, and a call's own options override them."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._arguments = os.fspath(model), options
        self._options = check_options(None, options).given()
        self._frozen: Arithmetic | None = None
        self._tasks: dict[object, Task] = {}
        self._engines: dict[object, Any] = {}
        manifest = (
            None
            if os.path.isfile(model) and str(model).endswith(".gguf")
            else Store(Location.parse(model)).read_manifest()
        )
        self._file = self._restore(manifest) if manifest else open_model(model)
        _ = self._file.transformer
        machine.check_fit(self._file.size, 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reload, self._arguments

    def __repr__(self) -> str:
        return f"Model({self._file.label!r})"

    def _restore(self, manifest: Manifest) -> ModelFile:
        stored, settings = manifest.models[0], manifest.fingerprint
        if settings["arithmetic_version"] > ARITHMETIC_VERSION:
            raise RequestError(
                "That job is from a later tokenmill; upgrade, or load its model by name instead."
            )
        file = open_model(stored["source"])
        if file.sha256 != stored["sha256"]:
            raise RequestError(f"The model {stored['label']} has changed since that job ran.")
        restored = {name: settings[name] for name in _RESTORED if name in settings}
        if restored.get("long") == "chunk":  # a query is one vector
            restored |= {"long": "truncate", "overlap": None}
        if settings["task"] == "rerank":
            del restored["pooling"]
        self._options = _overridden(restored, self._options)
        self._frozen = stored_arithmetic(manifest)[0]
        if settings["tokenizer"]:
            text = make_job(
                settings["task"],
                [file],
                Options(**self._options),
                Reading("text", input_type="text"),
            )[0].text
            if tokenizer_identity(text) != settings["tokenizer"]:
                raise RequestError(
                    "That job used its own tokenizer; pass the same one as tokenizer=."
                )
        return file

    def _task(self, name: str, options: dict[str, Any]) -> Task:
        key = (name, *sorted(options.items()))
        if key not in self._tasks:
            inherited = {
                option: v
                for option, v in self._options.items()
                if name in DECLARATIONS[option].tasks
            }
            checked = check_options(name, _overridden(inherited, options))
            if checked.long == "chunk" or checked.protocol in ("llama.cpp", "hf"):
                raise RequestError(
                    f"That option does not give one result a row; use tokenmill.{name}()."
                )
            job, _ = make_job(
                name,
                [self._file],
                checked,
                Reading("text", input_type=checked.input_type or "text"),
            )
            threads = checked.threads or min(
                machine.cpus(), int(os.environ.get("OMP_NUM_THREADS") or 1 << 16)
            )
            frozen = None if checked.precision else self._frozen
            chosen = frozen or choose(self._file, job, requested_precision(name, checked), threads)
            task = make_task(job.with_arithmetic([chosen]), [self._file], threads)
            shared = (replace(chosen, accuracy=None), threads)
            task.engine = self._engines[shared] = self._engines.get(shared) or task.engine
            self._tasks[key] = task
        return self._tasks[key]

    def _values(self, data: Any) -> list[Any]:
        if isinstance(data, list | tuple) and not (data and isinstance(data[0], Mapping)):
            return list(data)
        reading = Reading(self._options.get("column"), self._options.get("template"))
        table, reading = read_memory(data, reading)
        return row_values(tidied(table, reading), reading) if len(table) else []

    def embed(self, texts: Any, **options: Any) -> Any:
        """An array [row, dimension], or one vector for one string.

        With `pooling="none"`, a list of arrays [token, dimension].
        """
        if isinstance(texts, str):
            return self.embed([texts], **options)[0]
        from tokenmill.core.embedding import encode_vectors

        task, values = self._task("embed", options), self._values(texts)
        assert isinstance(task, EmbedTask)
        vectors, lengths = [], []
        for start in range(0, max(1, len(values)), _ROWS_AT_ONCE):
            found = task.embedder.embed(values[start : start + _ROWS_AT_ONCE])
            _refuse_failures({start + row: error for row, error in found.errors.items()})
            vectors.append(encode_vectors(found.vectors, task.settings.dtype)[0])
            lengths.append(found.n_tokens)
        if task.settings.pooling == "none":
            return np.split(np.concatenate(vectors), np.concatenate(lengths).cumsum())[:-1]
        return np.concatenate(vectors)

    def _column(self, task: Task, rows: Rows, name: str) -> np.ndarray:
        table = task.compute(rows)
        _refuse_failures(
            {row: error for row, error in enumerate(table["_error"].to_pylist()) if error}
        )
        return numbers(table[name])

    def perplexity(self, texts: Any, **options: Any) -> Any:
        """Each row's perplexity, with NaN where there is nothing to score; one for one string."""
        if isinstance(texts, str):
            return float(self.perplexity([texts], **options)[0])
        return self._column(
            self._task("perplexity", options), Rows(self._values(texts)), "perplexity"
        )

    def rerank(self, query: str | Sequence[str], documents: Any, **options: Any) -> np.ndarray:
        """The raw score of each document, for one query or for a query each."""
        values = [documents] if isinstance(documents, str) else self._values(documents)
        queries = [query] * len(values) if isinstance(query, str) else list(query)
        if len(queries) != len(values):
            raise RequestError(f"There are {len(queries)} queries for {len(values)} documents.")
        return self._column(self._task("rerank", options), Rows(values, queries), "score").astype(
            np.float32
        )

    def tokenize(self, text: Any, special: bool = True) -> list[int]:
        """The ids of a text or a chat, before any prompt or truncation."""
        from tokenmill.describe import tokenize

        return list(tokenize(self._file, text, Options(**self._options), special)["ids"])

    def __call__(self, batch: Any) -> Any:
        """For Ray Data's `map_batches`: the batch, with a column `embedding`."""
        vectors = self.embed(batch)
        if isinstance(batch, pa.Table):
            return batch.append_column(
                "embedding", pa.array([v.tolist() if v.ndim > 1 else v for v in vectors])
            )
        return (
            {**batch, "embedding": vectors}
            if isinstance(batch, Mapping)
            else batch.assign(embedding=list(vectors))
        )


def _reload(model: str, options: dict[str, Any]) -> Model:
    return Model(model, **options)


def _overridden(options: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    if {"prompt", "prompt_name"} & overrides.keys():
        options = options | {"prompt": None, "prompt_name": None}
    return options | overrides


def _refuse_failures(errors: dict[int, str]) -> None:
    if errors:
        raise RequestError(f"Row {min(errors)} cannot be computed: {errors[min(errors)]}.")
