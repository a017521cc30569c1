"""A validated job: all that a worker needs to know."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.backends import GPU
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.text.tokenizer import TextSettings, Tokenizer
from tokenmill.io.source.reading import Reading
from tokenmill.io.source.units import Sizing
from tokenmill.job.fingerprint import tokenizer_identity, without_defaults
from tokenmill.options import DEFAULT_DEVICE, Options
from tokenmill.system import machine
from tokenmill.tasks.base import Task
from tokenmill.tasks.registry import declaration_of
from tokenmill.tasks.resolve import gives_ids
from tokenmill.tasks.settings import Settings

# One core's nominal speed, in multiplications a second. Constants, so that plans are repeatable.
_SPEEDS = {"exact": 120e9, "high": 300e9, "mixed": 350e9, "fast": 430e9}
_SECONDS_A_TOKEN = 2e-6  # besides its products
# The same for one GPU and its cores. These are guesses, at about two thirds of an A100's peak.
_GPU_SPEEDS = {"exact": 6e12, "high": 100e12, "mixed": 130e12, "fast": 180e12}
_GPU_SECONDS_A_TOKEN = 0.2e-6


@dataclass(frozen=True)
class ModelRef:
    label: str
    source: str  # names the model from any working directory
    paths: tuple[str, ...]
    sha256: str
    size: int
    arithmetic: Arithmetic
    source_sha256: str  # of the folder, if the file was converted from one

    def open(self) -> ModelFile:
        return ModelFile([Path(path) for path in self.paths], self.label)


@dataclass(frozen=True)
class Job:
    task: str
    task_class: type[Task]
    models: tuple[ModelRef, ...]
    text: TextSettings
    settings: Settings
    reading: Reading
    device: str
    products_per_token: int  # of all the models together

    @property
    def on_gpu(self) -> bool:
        return self.device == GPU

    @property
    def seconds_per_token(self) -> float:
        """Nominal, for one core or one GPU."""
        precision = self.models[0].arithmetic.precision
        if self.on_gpu:
            return self.products_per_token / _GPU_SPEEDS[precision] + _GPU_SECONDS_A_TOKEN
        return self.products_per_token / _SPEEDS[precision] + _SECONDS_A_TOKEN

    @property
    def joined(self) -> bool:
        return self.settings.joined

    @property
    def chunked(self) -> bool:
        return self.settings.chunked

    @property
    def sizing(self) -> Sizing:
        return self.settings.sizing

    def check_fit(self, workers: int) -> None:
        """In this machine's memory. A GPU's own is checked by its back end."""
        if self.on_gpu:
            machine.check_gpu_workers_fit(workers)
        else:
            machine.check_fit(sum(model.size for model in self.models), workers)

    def make_task(self, models: Sequence[ModelFile], threads: int) -> Task:
        arithmetic = [model.arithmetic for model in self.models]
        return self.task_class(
            self.settings, self.text, self.reading, models, arithmetic, self.device, threads
        )

    def with_arithmetic(self, chosen: Sequence[Arithmetic]) -> "Job":
        models = []
        for model, arithmetic in zip(self.models, chosen, strict=True):
            models.append(replace(model, arithmetic=arithmetic))
        return replace(self, models=tuple(models))

    def has_choice_of_arithmetic(self, options: Options) -> bool:
        """Whether it is chosen by a check, which runs on the job's device."""
        precision = declaration_of(self.task).precision(options)
        # Models that are compared must all have the same formats, so none gets a choice of its own.
        return precision not in ("exact", "high") and len(self.models) == 1

    def with_chosen_arithmetic(
        self, models: Sequence[ModelFile], options: Options, threads: int
    ) -> "Job":
        precision = declaration_of(self.task).precision(options)
        if not self.has_choice_of_arithmetic(options):
            return self.with_arithmetic([Arithmetic(precision)] * len(models))
        chosen = self.task_class.choose_arithmetic(
            models[0], self.settings, precision, self.device, threads
        )
        return self.with_arithmetic([chosen])

    def fingerprint(self, options: Options) -> dict[str, Any]:
        """All that decides a row's result, less what is at its default. See `with_defaults`."""
        settings = {
            "task": self.task,
            "model": [model.sha256 for model in self.models],
            "device": self.device,
            "precision": declaration_of(self.task).precision(options),
            "tokenizer": tokenizer_identity(self.text),
            "add_bos": self.text.special.add_bos,
            "add_eos": self.text.special.add_eos,
            "parse_special": self.text.parse_special,
            "limit": options.limit,
        }
        return without_defaults(settings | self.reading.fingerprint() | self.settings.fingerprint())


def make_job(
    task: str, models: Sequence[ModelFile], options: Options, reading: Reading
) -> tuple[Job, dict[str, str]]:
    """The job, at `high` until its arithmetic is chosen, and where its settings came from."""
    task_class = declaration_of(task).task_class().variant(models, options)
    options = replace(options, input_type=reading.input_type)
    text, settings, origins = task_class.resolve(models, options)
    if not gives_ids(options):  # build what will be needed, so that its faults show now
        tokenizer = Tokenizer(models[0], text)
        _ = tokenizer.chat if reading.input_type == "chat" else tokenizer.splitter
    job = Job(
        task=task,
        task_class=task_class,
        models=tuple(map(_reference, models)),
        text=text,
        settings=settings,
        reading=reading,
        device=options.device or DEFAULT_DEVICE,
        products_per_token=task_class.products_per_token(models, settings),
    )
    return job, origins


def _reference(model: ModelFile) -> ModelRef:
    is_path = os.path.exists(model.label)
    return ModelRef(
        label=model.label,
        source=os.path.abspath(model.label) if is_path else model.label,
        paths=tuple(map(str, model.file.paths)),
        sha256=model.sha256,
        size=model.size,
        arithmetic=Arithmetic("high"),
        source_sha256=model.source_sha256,
    )
