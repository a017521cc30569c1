"""What `tokenmill inspect` and `tokenmill tokenize` find out."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as TensorType

from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.models.weights import not_finite
from tokenmill.core.text.special import Special
from tokenmill.core.text.tokenizer import Tokenizer
from tokenmill.core.text.vocabulary import kind_of, split_name
from tokenmill.errors import RequestError, RowError
from tokenmill.options import Options, flag
from tokenmill.system import machine
from tokenmill.tasks.registry import TASKS, declaration_of, tasks_with
from tokenmill.tasks.resolve import Resolver, stored_pooling

_FLOAT_TYPES = (TensorType.F32, TensorType.F16, TensorType.BF16)
_ROWS_AT_ONCE = 1024


def tokenize(
    model: ModelFile, value: Any, options: Options, special: bool = True
) -> dict[str, Any]:
    resolver = Resolver(model, options)
    text = resolver.text()
    resolver.refuse_unused_text_options()
    if not special:
        if options.add_bos or options.add_eos:
            raise RequestError("Give --no-special, or --add-bos and --add-eos, not both.")
        text = replace(text, special=replace(text.special, add_bos=False, add_eos=False))
    tokenizer = Tokenizer(model, text)
    row = tokenizer.tokenize([value])[0]
    if isinstance(row, RowError):
        raise RequestError(f"Cannot tokenize that: {row}.")
    ids = row.framed.ids().tolist()
    pieces = [] if callable(text.replacement) else list(map(tokenizer.splitter.piece, ids))
    return {"ids": ids, "pieces": pieces}


def inspect(model: ModelFile, options: Options) -> dict[str, Any]:
    resolver = Resolver(model, options)
    text = resolver.text()
    facts = _file_facts(model, text.special)
    problems: list[str] = []
    tasks = {}
    with _noted_in(problems):
        splitter = Tokenizer(model, text).splitter
        for name, token in (("bos", text.special.bos), ("eos", text.special.eos)):
            facts[name] = None if token is None else splitter.piece(token)
    with _noted_in(problems):
        transformer = model.transformer
        facts["layers"] = transformer.depth
        facts["width"] = transformer.width
        facts["context_length"] = transformer.context_length
    if "layers" in facts:
        facts["pooling"] = options.given().get("pooling") or stored_pooling(model)
        for task in TASKS:
            if not declaration_of(task).several_models:
                tasks[task] = _inspect_task(model, options, task)
        purpose = purpose_of(model, options)
        if "refused" in tasks[purpose]:
            problems.append(tasks[purpose]["refused"])
        _refuse_unused_options(model, options, tasks, purpose)
        with _noted_in(problems):
            machine.check_fit(model.size, 1)
        with _noted_in(problems):
            _check_weights(model)
        if purpose == "perplexity" and facts["chat_template"]:
            with _noted_in(problems):
                Tokenizer(model, text).chat.check()
    return facts | {"tasks": tasks, "origins": resolver.origins, "problems": _unique(problems)}


@contextmanager
def _noted_in(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        problems.append(str(error))


def _unique(problems: list[str]) -> list[str]:
    return list(dict.fromkeys(problems))


def _file_facts(model: ModelFile, special: Special) -> dict[str, Any]:
    file = model.file
    return {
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
        "bos_id": special.bos,
        "eos_id": special.eos,
        "add_bos": special.add_bos,
        "add_eos": special.add_eos,
        "prompts": model.prompts,
    }


def _inspect_task(model: ModelFile, options: Options, task: str) -> dict[str, Any]:
    declaration = declaration_of(task)
    own_options = declaration.options.taken_from(options)
    try:
        task_class = declaration.task_class().variant([model], own_options)
        resolved = task_class.resolve([model], own_options)
    except RequestError as error:
        return {"refused": str(error)}
    return {"settings": asdict(resolved.settings), "origins": resolved.origins}


def purpose_of(model: ModelFile, options: Options) -> str:
    """The task that the model was made for, or that the options ask for."""
    pooling = options.given().get("pooling") or stored_pooling(model)
    if "rerank_style" in options.given() or "tokenmill.score_tokens" in model.file.metadata:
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
        if shown.isdisjoint(tasks_with(name)):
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
