"""What an earlier job's output says about its model, for `tokenmill.load(OUT)`."""

from dataclasses import dataclass
from typing import Any

from tokenmill.core.arithmetic import ARITHMETIC_VERSION, Arithmetic
from tokenmill.core.checkpoint.model_file import ModelFile, open_model
from tokenmill.errors import RequestError
from tokenmill.io.output.manifest import Manifest
from tokenmill.job.job import tokenizer_identity
from tokenmill.options import DECLARATIONS, Options
from tokenmill.scheduler.resume import stored_arithmetic
from tokenmill.tasks.rerank.resolve import stored_rank_options
from tokenmill.tasks.resolve import Resolver

# How a job read its corpus says nothing about later rows, and its precision is in its arithmetic.
_NOT_RESTORED = ("column", "template", "input_type", "tokenizer", "precision", "device")


@dataclass(frozen=True)
class StoredJob:
    task: str  # what its model did: embed, perplexity or rerank
    options: dict[str, Any]
    arithmetic: Arithmetic


def open_stored_job(manifest: Manifest, tokenizer: Any) -> tuple[ModelFile, StoredJob]:
    stored = manifest.models[0]
    settings = manifest.fingerprint
    if settings["arithmetic_version"] > ARITHMETIC_VERSION:
        raise RequestError(
            "That job is from a later tokenmill; upgrade, or load its model by name instead."
        )
    file = open_model(stored["source"])
    if not file.is_same_as(stored):
        raise RequestError(f"The model {stored['label']} has changed since that job ran.")
    if settings["tokenizer"]:
        text = Resolver(file, Options(tokenizer=tokenizer)).text()
        if tokenizer_identity(text) != settings["tokenizer"]:
            raise RequestError("That job used its own tokenizer; pass the same one as tokenizer=.")

    task = settings["task"]
    if task == "compare":
        task = "perplexity" if "protocol" in settings else "embed"
    options = {
        name: settings[name]
        for name, declared in DECLARATIONS.items()
        if name in settings and name not in _NOT_RESTORED
        if declared.loaded and task in declared.tasks
    }
    if task == "embed":
        options["query_prompt"] = manifest.query_prompt
    if task == "rerank":
        options |= stored_rank_options(settings)
    if options.get("long") == "chunk":  # a query is one vector
        options |= {"long": "truncate", "overlap": None}
    # Defaults that some protocols refuse to be given.
    if options.get("chat_turns") == "all":
        del options["chat_turns"]
    if not options["parse_special"]:
        del options["parse_special"]
    return file, StoredJob(task, options, stored_arithmetic(manifest)[0])
