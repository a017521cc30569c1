"""A model loaded in this process. It gives the same bits as a batch job with its settings."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.core.backends import GPU
from tokenmill.errors import RequestError
from tokenmill.io.source.memory import read_memory
from tokenmill.io.source.pieces import tidied
from tokenmill.io.source.reading import Reading
from tokenmill.io.source.values import as_chat, column_values, row_values
from tokenmill.loader import Loader, overridden
from tokenmill.reports.describe import tokenize
from tokenmill.system import machine
from tokenmill.tasks.base import Rows, Task
from tokenmill.tasks.embed.task import EmbedTask
from tokenmill.tasks.embed.vectors import encode_vectors, finish_vectors
from tokenmill.tasks.perplexity.settings import JOINED_PROTOCOLS
from tokenmill.tasks.registry import all_options, check_options, options_of, tasks_with
from tokenmill.tasks.resolve import require_device
from tokenmill.tasks.results import numbers

_ROWS_AT_ONCE = 4096


class Model:
    """Options given here hold for every call, and a call's own options override them.

    Many threads may call one model at once.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._arguments = os.fspath(model), options
        self._options = _checked(None, options)
        require_device(self._options.get("device"))
        self._loader = Loader(model, self._options.get("tokenizer"))
        self._file = self._loader.file
        self._tasks: dict[object, Task] = {}
        self._lock = threading.Lock()  # so that each task is made once
        self._refuse_idle_options()
        if self._options.get("device") != GPU:
            machine.check_fit(self._file.size, 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reload, self._arguments

    def __repr__(self) -> str:
        return f"Model({self._file.label!r})"

    def _refuse_idle_options(self) -> None:
        """Refuse an option that no call on this model could act on."""
        transformer = self._file.transformer
        tasks = {"embed"}
        if transformer.output is not None:
            tasks |= {"perplexity", "rerank"}
        if transformer.classifier:
            tasks.add("rerank")
        for name in self._options:
            if tasks.isdisjoint(tasks_with(name)):
                task = tasks_with(name)[0]
                raise RequestError(f"{name} is for {task}, which {self._file.label} cannot do.")

    def _merged(self, task: str, given: dict[str, Any], input_type: str) -> dict[str, Any]:
        """The stored job's options, under the model's, under the call's."""
        own = {name: value for name, value in self._options.items() if name in options_of(task)}
        return self._loader.options(task, overridden(own, given), input_type)

    def _task(self, name: str, given: dict[str, Any], input_type: str) -> Task:
        key = (name, input_type, *sorted(given.items()))
        if key not in self._tasks:  # a task that is ready need not wait for one that is loading
            with self._lock:
                if key not in self._tasks:
                    self._tasks[key] = self._make_task(name, given, input_type)
        return self._tasks[key]

    def _make_task(self, name: str, given: dict[str, Any], input_type: str) -> Task:
        chosen = self._merged(name, given, input_type)
        if chosen.get("long") == "chunk":
            raise RequestError("long='chunk' gives several vectors a row; use tokenmill.embed().")
        if chosen.get("protocol") in JOINED_PROTOCOLS:
            raise RequestError(
                f"The {chosen['protocol']} protocol joins the rows; use tokenmill.perplexity(), or "
                "pass protocol='document'."
            )
        task = self._loader.make_task(name, chosen, input_type)
        self._loader.load_weights(task)
        return task

    def _read(self, name: str, data: Any, options: dict[str, Any]) -> tuple[Task, Rows]:
        given = _checked(name, options)
        chosen = self._merged(name, given, "text")
        reading = Reading(
            column=chosen.get("column"),
            template=chosen.get("template"),
            input_type=chosen.get("input_type"),
            second_column=chosen.get("prompt_column"),
            keep=(),
        )
        if isinstance(data, list | tuple) and all(isinstance(row, str) for row in data):
            if data and (reading.second_column or given.keys() & {"column", "template"}):
                raise RequestError(
                    "A list of texts has no columns; pass a table, or leave out column, template "
                    "and prompt_column."
                )
            values = list(map(as_chat, data) if reading.input_type == "chat" else data)
            return self._task(name, given, reading.input_type or "text"), Rows(values)
        table, reading = read_memory(data, reading)
        table = tidied(table, reading)
        prompts = column_values(table, reading.second_column) if reading.second_column else None
        task = self._task(name, given, reading.input_type or "text")
        return task, Rows(row_values(table, reading), prompts)

    def embed(self, texts: Any, **options: Any) -> Any:
        """An array [row, dimension], or one vector for one string.

        With `pooling="none"`, a list of arrays [token, dimension].
        """
        if isinstance(texts, str):
            return self.embed([texts], **options)[0]
        if options.get("query_prompt") is not None:
            raise RequestError("query_prompt is for embed_query; give embed a prompt instead.")
        task, rows = self._read("embed", texts, options)
        assert isinstance(task, EmbedTask)
        vectors = []
        lengths = []
        for start in range(0, max(1, len(rows.values)), _ROWS_AT_ONCE):
            pieces = task.prepare(Rows(rows.values[start : start + _ROWS_AT_ONCE]))
            found = finish_vectors(task.settings, pieces, task.run(pieces)[0])
            _refuse_failures({start + row: error for row, error in found.errors.items()})
            vectors.append(encode_vectors(found.vectors, task.settings.dtype)[0])
            lengths.append(found.n_tokens)
        if task.settings.pooling == "none":
            return np.split(np.concatenate(vectors), np.concatenate(lengths).cumsum())[:-1]
        return np.concatenate(vectors)

    def embed_query(self, texts: Any, **options: Any) -> Any:
        """As `embed`, with the prompt for queries in place of the one for documents."""
        given = _checked("embed", options)
        if len(given.keys() & {"query_prompt", "prompt", "prompt_name"}) > 1:
            raise RequestError("Give only one of query_prompt, prompt and prompt_name.")
        if given.keys().isdisjoint(("prompt", "prompt_name")):
            given["prompt"] = self._loader.query_prompt(self._merged("embed", given, "text"))
            given.pop("query_prompt", None)
        return self.embed(texts, **given)

    def _column(self, task: Task, rows: Rows, name: str) -> np.ndarray:
        table = task.compute(rows)
        errors = table["_error"].to_pylist()
        _refuse_failures({row: error for row, error in enumerate(errors) if error})
        return numbers(table[name])

    def perplexity(self, texts: Any, **options: Any) -> Any:
        """Each row's perplexity, with NaN where there is nothing to score; one for one string."""
        if isinstance(texts, str):
            return float(self.perplexity([texts], **options)[0])
        task, rows = self._read("perplexity", texts, options)
        return self._column(task, rows, "perplexity")

    def rerank(self, query: str | Sequence[str], documents: Any, **options: Any) -> np.ndarray:
        """The raw score of each document, for one query or for a query each."""
        if isinstance(documents, str):
            documents = [documents]
        task, rows = self._read("rerank", documents, options)
        count = len(rows.values)
        queries = [query] * count if isinstance(query, str) else list(query)
        if len(queries) != count:
            raise RequestError(f"There are {len(queries)} queries for {count} documents.")
        return self._column(task, Rows(rows.values, queries), "score").astype(np.float32)

    def tokenize(self, text: Any, special: bool = True) -> list[int]:
        """The ids of a text or a chat, before any prompt or truncation."""
        job = self._loader.job
        options = (job.options if job else {}) | self._options
        if isinstance(text, str) and options.get("input_type") == "chat":
            text = as_chat(text)
        return list(tokenize(self._file, text, check_options(None, options), special)["ids"])

    def __call__(self, batch: Any) -> Any:
        """For Ray Data's `map_batches`: the batch, with a column `embedding`."""
        vectors = self.embed(batch)
        if isinstance(batch, pa.Table):
            if isinstance(vectors, list):  # Arrow takes no array with two dimensions
                vectors = [by_token.tolist() for by_token in vectors]
            return batch.append_column("embedding", pa.array(list(vectors)))
        if isinstance(batch, Mapping):
            return {**batch, "embedding": vectors}
        return batch.assign(embedding=list(vectors))


def _reload(model: str, options: dict[str, Any]) -> Model:
    return Model(model, **options)


def _checked(task: str | None, options: dict[str, Any]) -> dict[str, Any]:
    if not options:
        return {}
    given = check_options(task, options).given()
    declared = options_of(task) if task else all_options()
    for name in given:
        if not declared[name].loaded:
            raise RequestError(f"{name} is for batch jobs, not for a loaded model; leave it out.")
    return given


def _refuse_failures(errors: dict[int, str]) -> None:
    if errors:
        raise RequestError(f"Row {min(errors)} cannot be computed: {errors[min(errors)]}.")
