"""What an earlier job's output says about its model, for `tokenmill.load(OUT)`."""

from dataclasses import dataclass
from typing import Any

from tokenmill.core.arithmetic import ARITHMETIC_VERSION, Arithmetic
from tokenmill.core.checkpoint.model_file import ModelFile, open_model
from tokenmill.errors import MismatchError, RequestError
from tokenmill.io.output.manifest import Manifest
from tokenmill.job.fingerprint import tokenizer_identity, with_defaults
from tokenmill.options import Options
from tokenmill.tasks.registry import options_of, task_class_of
from tokenmill.tasks.resolve import Resolver

# How a job read its corpus says nothing about later rows, and its precision is in its arithmetic.
_NOT_RESTORED = ("column", "template", "input_type", "tokenizer", "precision", "device")


@dataclass(frozen=True)
class StoredJob:
    task: str  # whose work its model did
    options: dict[str, Any]
    arithmetic: Arithmetic
    device: str  # that it began on

    def arithmetic_on(self, device: str) -> Arithmetic:
        return carried_over(self.arithmetic, self.device, device)


def carried_over(arithmetic: Arithmetic, chosen_on: str, device: str) -> Arithmetic:
    """Devices have their own 8-bit formats, and one's check says nothing of another's."""
    if arithmetic.uses_bytes and device != chosen_on:
        return Arithmetic("high")
    return arithmetic


def first_device(manifest: Manifest) -> str:
    """The one that the job began on, and that its arithmetic was chosen for."""
    return with_defaults(manifest.fingerprint)["device"]


def check_not_from_later_release(manifest: Manifest) -> None:
    if manifest.arithmetic_version > ARITHMETIC_VERSION:
        raise MismatchError(
            "That job is from a later tokenmill; upgrade, or use its model by name and another "
            "output."
        )


def open_stored_job(manifest: Manifest, tokenizer: Any) -> tuple[ModelFile, StoredJob]:
    check_not_from_later_release(manifest)
    stored = manifest.models[0]
    settings = with_defaults(manifest.fingerprint)
    file = open_model(stored.source)
    if not file.is_same_as(stored.as_dict()):
        raise RequestError(f"The model {stored.label} has changed since that job ran.")
    if settings["tokenizer"]:
        text = Resolver(file, Options(tokenizer=tokenizer)).text()
        if tokenizer_identity(text) != settings["tokenizer"]:
            raise RequestError("That job used its own tokenizer; pass the same one as tokenizer=.")

    task_class = task_class_of(settings)
    task = task_class.based_on or settings["task"]
    restored = task_class.settings_class.restored_options(settings)
    restored["query_prompt"] = manifest.query_prompt
    if not restored["parse_special"]:  # a default that some protocols refuse to be given
        del restored["parse_special"]
    options = {}
    for name, declared in options_of(task).items():
        if declared.loaded and name in restored and name not in _NOT_RESTORED:
            options[name] = restored[name]
    arithmetic = Arithmetic.from_dict(stored.arithmetic)
    return file, StoredJob(task, options, arithmetic, first_device(manifest))
