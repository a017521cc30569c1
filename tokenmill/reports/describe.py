"""What `tokenmill inspect` and `tokenmill tokenize` show."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as TensorType

from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.models.weights import not_finite
from tokenmill.core.text.tokenizer import Tokenizer
from tokenmill.core.text.vocabulary import kind_of, split_name
from tokenmill.errors import RequestError, RowError
from tokenmill.options import DECLARATIONS, Options, flag
from tokenmill.system import machine
from tokenmill.tasks.resolve import Resolver

_TASKS = ("embed", "perplexity", "rerank")
_FLOAT_TYPES = (TensorType.F32, TensorType.F16, TensorType.BF16)
_ROWS_AT_ONCE = 1024


def tokenize(
    model: ModelFile, value: Any, options: Options, special: bool = True
) -> dict[str, Any]:
    resolver = Resolver(model, options)
    settings = resolver.text()
    resolver.refuse_unused_text_options()
    if not special:
        if options.add_bos or options.add_eos:
            raise RequestError("Give --no-special, or --add-bos and --add-eos, not both.")
        settings = replace(
            settings, special=replace(settings.special, add_bos=False, add_eos=False)
        )
    tokenizer = Tokenizer(model, settings)
    if isinstance(row := tokenizer.tokenize([value])[0], RowError):
        raise RequestError(f"Cannot tokenize that: {row}.")
    ids = row.framed.ids().tolist()
    return {
        "ids": ids,
        "pieces": []
        if callable(settings.replacement)
        else list(map(tokenizer.splitter.piece, ids)),
    }


def inspect(model: ModelFile, options: Options) -> dict[str, Any]:
    file, resolver, problems = model.file, Resolver(model, options), []
    text = resolver.text()
    facts: dict[str, Any] = {
        "model": model.label,
        "path": str(file.paths[0]),
        "sha256": model.sha256,
        "bytes": model.size,
        "architecture": file.get("general.architecture", str),
        "parameters": sum(math.prod(tensor.shape) for tensor in file.tensors.values()),
        "tensor_types": dict(Counter(tensor.type.name for tensor in file.tensors.values())),
        "vocabulary": kind_of(file),
        "vocabulary_size": model.vocabulary_size,
        "pre_tokenizer": split_name(file),
        "chat_template": "tokenizer.chat_template" in file.metadata,
        "bos_id": text.special.bos,
        "eos_id": text.special.eos,
        "add_bos": text.special.add_bos,
        "add_eos": text.special.add_eos,
        "prompts": resolver.prompts(),
    }
    try:
        splitter = Tokenizer(model, text).splitter
        facts |= {
            name: None if token is None else splitter.piece(token)
            for name, token in (("bos", text.special.bos), ("eos", text.special.eos))
        }
    except RequestError as error:
        problems.append(str(error))
    tasks: dict[str, Any] = {}
    try:
        transformer = model.transformer
    except RequestError as error:
        return facts | {
            "tasks": tasks,
            "origins": resolver.origins,
            "problems": [*problems, str(error)],
        }

    facts |= {
        "layers": transformer.depth,
        "width": transformer.width,
        "context_length": transformer.context_length,
    }
    facts["pooling"] = options.pooling or resolver.stored_pooling()
    for task in _TASKS:
        tasks[task] = _inspect_task(model, options, task)
    purpose = _purpose(model, options, facts["pooling"])
    if "refused" in tasks[purpose]:
        problems.append(tasks[purpose]["refused"])
    _refuse_unused_options(model, options, tasks, purpose)
    checks: list[Callable[[], object]] = [
        lambda: machine.check_fit(model.size, 1),
        lambda: _check_weights(model),
    ]
    if purpose == "perplexity" and facts["chat_template"]:
        checks.append(lambda: Tokenizer(model, text).chat.check())
    for check in checks:
        try:
            check()
        except RequestError as error:
            problems.append(str(error))
    return facts | {
        "tasks": tasks,
        "origins": resolver.origins,
        "problems": list(dict.fromkeys(problems)),
    }


def _inspect_task(model: ModelFile, options: Options, task: str) -> dict[str, Any]:
    given = options.given()
    own = {name: value for name, value in given.items() if task in DECLARATIONS[name].tasks}
    resolver = Resolver(model, Options(**own))
    try:
        return {"settings": asdict(resolver.task(task)[1]), "origins": resolver.origins}
    except RequestError as error:
        return {"refused": str(error)}


def _purpose(model: ModelFile, options: Options, pooling: str | None) -> str:
    """The task that the model was made for, or that the options ask for."""
    if options.rerank_style or "tokenmill.score_tokens" in model.file.metadata:
        return "rerank"
    has_pipeline = "tokenmill.pooling" in model.file.metadata
    if pooling == "rank" or (model.transformer.classifier and not has_pipeline):
        return "rerank"
    return "perplexity" if model.transformer.output and not pooling else "embed"


def _refuse_unused_options(
    model: ModelFile, options: Options, tasks: dict[str, Any], purpose: str
) -> None:
    shown = {purpose} | {task for task, found in tasks.items() if "settings" in found}
    for name in options.given():
        if shown.isdisjoint(DECLARATIONS[name].tasks):
            raise RequestError(
                f"{flag(name)} applies to no task that {model.label} can do; leave it out."
            )


def _check_weights(model: ModelFile) -> None:
    """A job finds these faults only as it packs the weights."""
    for name, tensor in model.file.tensors.items():
        # Of a quantised tensor, one slice shows whether its type can be read. All would be slow.
        rows = len(tensor.data) if tensor.type in _FLOAT_TYPES else 1
        for start in range(0, rows, _ROWS_AT_ONCE):
            if not np.isfinite(tensor.floats(slice(start, start + _ROWS_AT_ONCE))).all():
                raise not_finite(name)
