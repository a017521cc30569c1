"""What `tokenmill inspect` and `tokenmill tokenize` show."""

import math
from collections import Counter
from dataclasses import asdict, replace
from typing import Any

from tokenmill.core.model_file import ModelFile
from tokenmill.core.text.tokenizer import Tokenizer
from tokenmill.core.text.vocabulary import kind_of, split_name
from tokenmill.errors import RequestError, RowError
from tokenmill.options import Options
from tokenmill.resolve import Resolver


def tokenize(
    model: ModelFile, value: Any, options: Options, special: bool = True
) -> dict[str, Any]:
    settings = Resolver(model, options).text()
    if not special:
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
    ranks = transformer.classifier or facts["pooling"] == "rank"
    purpose = (
        "rerank"
        if ranks
        else "perplexity"
        if transformer.output and not facts["pooling"]
        else "embed"
    )
    for task in ("embed", "perplexity", "rerank"):
        own = Resolver(model, options)
        try:
            tasks[task] = {"settings": asdict(own.task(task)[1]), "origins": own.origins}
        except RequestError as error:
            tasks[task] = {"refused": str(error)}
            problems += [str(error)] if task == purpose else []
    return facts | {
        "tasks": tasks,
        "origins": resolver.origins,
        "problems": list(dict.fromkeys(problems)),
    }
