"""The models that a server holds, and the tasks that requests ask of them."""

import re
import time
from collections import Counter
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any

from tokenmill.core.backends import GPU
from tokenmill.errors import RequestError
from tokenmill.loader import VOCABULARY_OPTIONS, Loader, overridden, without
from tokenmill.options import flag
from tokenmill.reports.describe import purpose_of
from tokenmill.server.config import ServerConfig
from tokenmill.server.errors import HttpError
from tokenmill.system import machine
from tokenmill.tasks.base import Task
from tokenmill.tasks.registry import check_options, options_of, tasks_with
from tokenmill.tasks.resolve import require_device

QUERY_SUFFIX = ":query"  # makes a second name for a model, under which it embeds queries
_TASKS_KEPT = 64  # for each model. They share its weights and tokenizers, so each is small.
_FLAG = re.compile(r"--([a-z][a-z-]*)")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


class ServedModel:
    """One model, doing the one task that it was made for or that its job did."""

    def __init__(self, source: str, name: str | None, options: dict[str, Any]) -> None:
        self.source = source
        self.name = name or _default_name(source)
        self._loader = Loader(source, options.get("tokenizer"))
        self.file = self._loader.file
        if self._loader.job:
            self.task_name = self._loader.job.task
        else:
            self.task_name = purpose_of(self.file, check_options(None, options))
        declared = options_of(self.task_name)
        self._options = {name: value for name, value in options.items() if name in declared}
        if "query_column" in declared:
            self._options["query_column"] = "query"
        self._refuse_several_vectors()
        self.base = self._loader.make_task(self.task_name, self.job_options(), "text")
        self.arithmetic = self.base.arithmetic[0]
        self._is_loaded = False
        self._cached_task = lru_cache(_TASKS_KEPT)(self._make_task)

    def _refuse_several_vectors(self) -> None:
        options = self.job_options()
        if options.get("long") == "chunk":
            raise RequestError(
                "A reply holds one vector for each input; use --long truncate, average or error."
            )
        if options.get("pooling") == "none":
            raise RequestError(
                f"{self.name} has --pooling none, and a reply holds one vector for each input; "
                "choose another --pooling, or use tokenmill.load()."
            )

    def load(self) -> None:
        """Load the weights and the kernels, which parsing a request does not need."""
        self._loader.load_weights(self.base)
        self.base.warm_up()
        self._is_loaded = True
        self._cached_task.cache_clear()

    def job_options(self, input_type: str = "text", **given: Any) -> dict[str, Any]:
        """The stored job's options, under the server's, under a request's."""
        own = without(self._options, VOCABULARY_OPTIONS) if input_type == "ids" else self._options
        return self._loader.options(self.task_name, overridden(own, given), input_type)

    def task(self, input_type: str = "text", **given: Any) -> Task:
        """The task with a request's options. It keeps the served arithmetic, and so the weights."""
        if input_type == "text" and not given:
            return self.base
        return self._cached_task(input_type, **given)

    def _make_task(self, input_type: str, **given: Any) -> Task:
        options = self.job_options(input_type, **given)
        try:
            task = self._loader.make_task(self.task_name, options, input_type, self.arithmetic)
        except RequestError as error:
            raise HttpError(422, self.for_client(error)) from None
        if task.settings == self.base.settings and task.tokenizer is self.base.tokenizer:
            return self.base  # so that its rows share passes with the others
        if self._is_loaded:
            self._loader.load_weights(task)
        return task

    def for_client(self, error: RequestError) -> str:
        """Its message, with fields in place of flags, and without the server's paths."""
        message = re.sub(rf"(?<!\S){re.escape(self.file.label)}\b", lambda _: self.name, str(error))
        return _FLAG.sub(lambda found: found[1].replace("-", "_"), message)

    def prompt_options(self, name: str | None) -> dict[str, Any]:
        """The options that put that prompt before each input. A document gets the served one."""
        if not name or name == "document":
            return {}
        if name == "query":
            return {"prompt": self._query_prompt()}
        if name not in self.file.prompts:
            names = ", ".join(dict.fromkeys(["query", "document", *self.file.prompts]))
            raise HttpError(422, f"prompt_name must be one of {names}.", "prompt_name")
        return {"prompt_name": name}

    def _query_prompt(self) -> str:
        try:
            return self._loader.query_prompt(self.job_options())
        except RequestError:
            raise HttpError(
                422,
                f"{self.name} has a prompt for documents and none for queries; start the server "
                "with --query-prompt, which may be empty.",
            ) from None

    @property
    def names(self) -> list[str]:
        if self.task_name == "embed":
            return [self.name, self.name + QUERY_SUFFIX]
        return [self.name]


def _default_name(source: str) -> str:
    """A hub id or a short path stays whole. A longer one would tell clients of the folders."""
    source = source.rstrip("/")
    return source if _HUB_ID.fullmatch(source) else PurePosixPath(source).name or source


class ServedModels:
    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self.created = int(time.time())
        if not config.models:
            raise RequestError("There is nothing to serve; name a model with -m.")
        if config.names and len(config.names) != len(config.models):
            raise RequestError("Give one --name for each model, in their order, or none.")
        options = check_options(None, dict(config.options)).given()
        require_device(options.get("device"))
        self.all: list[ServedModel] = []
        for index, source in enumerate(config.models):
            name = config.names[index] if config.names else None
            self.all.append(ServedModel(source, name, options))
        self._refuse_idle_options(options)
        self._refuse_equal_names()
        if options.get("device") != GPU:
            machine.check_fit(sum(model.file.size for model in self.all), 1)
        # A client may also name a model as the command did.
        self._by_name = {model.source: model for model in self.all}
        for model in self.all:
            self._by_name |= dict.fromkeys(model.names, model)

    def _refuse_idle_options(self, options: dict[str, Any]) -> None:
        served = {model.task_name for model in self.all}
        for name in options:
            if served.isdisjoint(tasks_with(name)):
                task = tasks_with(name)[0]
                raise RequestError(
                    f"{flag(name)} is for {task}, which no model here is served for."
                )

    def _refuse_equal_names(self) -> None:
        counts = Counter(name for model in self.all for name in model.names)
        name, count = counts.most_common(1)[0]
        if count > 1:
            raise RequestError(f"Two models are called {name}; give each a --name.")

    def find(self, name: str | None, task: str | None = None) -> ServedModel:
        """The model of that name, or without one the only model that does the task."""
        able = [model for model in self.all if task in (None, model.task_name)]
        names = ", ".join(model.name for model in able)
        if not able:
            message = f"No model is served for {task}; add one to the server with -m."
            raise HttpError(404, message, "model", "model_not_found")
        if not name:
            if len(able) > 1:
                raise HttpError(422, f"Set model to one of {names}.", "model")
            return able[0]
        found = self._by_name.get(name)
        if found is None:
            message = f"No model is called {name[:100]!r}; use {names}."
            raise HttpError(404, message, "model", "model_not_found")
        if found not in able:
            message = f"{found.name} is served for {found.task_name}; for {task} use {names}."
            raise HttpError(422, message, "model")
        return found

    def check_count(self, count: int, param: str) -> None:
        """Refuse a request with too many inputs, or with none."""
        most = self.config.max_inputs
        if count == 0:
            raise HttpError(400, f"{param} is empty; send at least one.", param)
        if count > most:
            message = f"{param} has {count:,} items; send at most {most:,} in a request."
            raise HttpError(422, message, param)
