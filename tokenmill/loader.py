"""Open a model, or an earlier job's output, and make tasks with the settings that a job has."""

import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.backends.base import Backend
from tokenmill.core.checkpoint.model_file import open_model
from tokenmill.core.text.tokenizer import TextSettings, Tokenizer
from tokenmill.errors import RequestError
from tokenmill.io.location import Location
from tokenmill.io.output.store import Store
from tokenmill.io.source.reading import Reading
from tokenmill.job.job import make_job
from tokenmill.job.stored import StoredJob, open_stored_job
from tokenmill.system import machine
from tokenmill.tasks.base import Task
from tokenmill.tasks.registry import check_options

# Giving one of a pair sets the other aside.
_ALTERNATIVES = (("prompt", "prompt_name"), ("column", "template"))
VOCABULARY_OPTIONS = ("add_bos", "add_eos", "parse_special")


class Loader:
    def __init__(self, model: str | os.PathLike[str], tokenizer: Any = None) -> None:
        """`tokenizer` must be the stored job's own, if it had one."""
        self.job: StoredJob | None = None
        self._tokenizers: dict[TextSettings, Tokenizer] = {}
        self._backends: dict[object, Backend] = {}
        self._loading = threading.Lock()
        manifest = None
        if not (os.path.isfile(model) and str(model).endswith(".gguf")):
            manifest = Store(Location.parse(model)).read_manifest()
        if manifest:
            self.file, self.job = open_stored_job(manifest, tokenizer)
        else:
            self.file = open_model(model)

    def options(self, task: str, chosen: dict[str, Any], input_type: str) -> dict[str, Any]:
        """The stored job's options, under the chosen ones."""
        if self.job is None or self.job.task != task:
            return chosen
        stored = self.job.options
        if input_type == "ids" or callable(chosen.get("tokenizer")):
            stored = without(stored, VOCABULARY_OPTIONS)
        return overridden(stored, chosen)

    def make_task(
        self,
        name: str,
        all_options: dict[str, Any],
        input_type: str,
        arithmetic: Arithmetic | None = None,
    ) -> Task:
        """Without weights. The arithmetic is by default the stored job's, else a new job's."""
        options = check_options(name, all_options)
        second_column = all_options.get("prompt_column") or all_options.get("query_column")
        reading = Reading("text", input_type=input_type, second_column=second_column)
        job, _ = make_job(name, [self.file], options, reading)
        most_threads = int(os.environ.get("OMP_NUM_THREADS") or machine.cpus())
        threads = options.threads or min(machine.cpus(), most_threads)
        if arithmetic:
            job = job.with_arithmetic([arithmetic])
        elif self.job and self.job.task == name and not options.precision:
            job = job.with_arithmetic([self.job.arithmetic_on(job.device)])
        else:
            job = job.with_chosen_arithmetic([self.file], options, threads)
        task = job.make_task([self.file], threads)
        # A tokenizer may hold a vocabulary of its own, and a process for its chat template.
        task.tokenizer = self._tokenizers.setdefault(job.text, task.tokenizer)
        return task

    def load_weights(self, task: Task) -> None:
        """Tasks with the same formats, device and threads use one back end."""
        key = (replace(task.arithmetic[0], accuracy=None), task.device, task.threads)
        with self._loading:
            if key not in self._backends:
                self._backends[key] = task.backend
        task.backend = self._backends[key]

    def query_prompt(self, options: dict[str, Any]) -> str:
        """The prompt for queries, where documents are embedded with these options."""
        if options.get("query_prompt") is not None:
            return options["query_prompt"]
        prompts = self.file.prompts
        if prompts.get("query"):
            return prompts["query"]
        for_documents = options.get("prompt")
        if for_documents and for_documents not in prompts.values():
            raise RequestError(
                f"Documents get the prompt {for_documents!r}, and the model stores none for "
                "queries; pass query_prompt=, which may be empty."
            )
        default_name = self.file.file.get("tokenmill.default_prompt_name", str)
        return prompts.get("query", prompts.get(default_name, ""))


def overridden(options: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    for pair in _ALTERNATIVES:
        if not overrides.keys().isdisjoint(pair):
            options = without(options, pair)
    return options | overrides


def without(options: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}
