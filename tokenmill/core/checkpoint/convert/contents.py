"""Put a folder's transformer, tokenizer and pipeline together, as the contents of one GGUF."""

from typing import Any

from tokenmill.core.checkpoint.convert.chat_templates import read_chat_templates
from tokenmill.core.checkpoint.convert.pipeline import Pipeline
from tokenmill.core.checkpoint.convert.tensors import plan_tensors
from tokenmill.core.checkpoint.convert.tokenizer import FolderTokenizer
from tokenmill.core.checkpoint.convert.vocabulary import vocabulary_metadata
from tokenmill.core.checkpoint.convert.writer import Contents
from tokenmill.core.checkpoint.folder import read_tensors
from tokenmill.core.models.conversion.base import (
    POOLING_TYPES,
    Conversion,
    PromptedReranker,
    Settings,
)
from tokenmill.core.models.conversion.tensors import PlannedTensor, planned

_NO_LIMIT = 10**6  # tokens; a tokenizer without a limit records a huge one


def plan_contents(
    pipeline: Pipeline,
    conversion: Conversion,
    tokenizer: FolderTokenizer,
    reranker: PromptedReranker | None,
    keep_vocabulary: bool,
) -> Contents:
    """`reranker` is given for a model that is known to be that one."""
    folder = pipeline.transformer_folder
    if not 0 < conversion.settings["block_count"] <= 1024:
        raise ValueError("the number of layers is outside 1 to 1,024")
    all_tensors = [*plan_tensors(conversion, read_tensors(folder)), *pipeline.tensors]
    tensors = {tensor.name: tensor for tensor in all_tensors}
    max_tokens = _max_tokens(pipeline, tokenizer)
    settings = _settings(conversion, pipeline, tensors, max_tokens)

    templates = read_chat_templates(folder, tokenizer.options)
    config = conversion.config | {"vocab_size": settings["vocab_size"]}
    metadata = vocabulary_metadata(
        tokenizer, templates, config, pipeline.lowercase, keep_vocabulary
    )
    if pipeline.uses_messages or (pipeline.uses_messages is None and templates):
        metadata["tokenmill.unimplemented_pairs"] = "by its chat template"

    if reranker:  # as llama.cpp stores one
        metadata["tokenizer.chat_template.rerank"] = reranker.template
        metadata["tokenizer.chat_templates"] = ["rerank"]
        max_tokens = min(max_tokens or _NO_LIMIT, reranker.max_tokens)
        if not conversion.classifies:
            tensors["cls.output.weight"] = _answer_head(reranker, tensors, tokenizer)
            settings["pooling_type"] = POOLING_TYPES["rank"]
            settings["classifier.output_labels"] = list(reranker.answers)
    if max_tokens:
        max_tokens = min(max_tokens, settings["context_length"])

    has_output = config.get("tie_word_embeddings") or "output.weight" in tensors
    own: dict[str, Any] = pipeline.metadata | {
        "max_tokens": max_tokens,
        "headless": not has_output,
        "converted": True,
        "score_tokens": pipeline.score_tokens,
    }
    metadata |= {f"{conversion.architecture}.{key}": value for key, value in settings.items()}
    metadata |= {f"tokenmill.{key}": value for key, value in own.items()}
    return Contents(conversion.architecture, metadata, list(tensors.values()))


def _max_tokens(pipeline: Pipeline, tokenizer: FolderTokenizer) -> int | None:
    options = tokenizer.options
    limit = pipeline.max_tokens or options.get("model_max_length", options.get("max_len"))
    return int(limit) if limit else None


def _settings(
    conversion: Conversion,
    pipeline: Pipeline,
    tensors: dict[str, PlannedTensor],
    max_tokens: int | None,
) -> Settings:
    """The architecture's settings, with those that config.json does not give."""
    settings = dict(conversion.settings)
    settings["vocab_size"] = tensors["token_embd.weight"].shape[0]
    settings["pooling_type"] = None  # for a kind that llama.cpp lacks
    if conversion.classifies:
        settings["pooling_type"] = POOLING_TYPES["rank"]
    elif pipeline.pooling in ("mean", "cls", "last"):
        settings["pooling_type"] = POOLING_TYPES[pipeline.pooling]
    for name in ("dense_2", "dense_3"):
        if f"{name}.weight" in tensors:
            outputs, inputs = tensors[f"{name}.weight"].shape
            settings[f"{name}_feat_out"] = outputs
            settings[f"{name}_feat_in"] = inputs
    if not conversion.has_position_limit and max_tokens and max_tokens < _NO_LIMIT:
        settings["context_length"] = max(settings["context_length"], max_tokens)
    return settings


def _answer_head(
    reranker: PromptedReranker, tensors: dict[str, PlannedTensor], tokenizer: FolderTokenizer
) -> PlannedTensor:
    """The output matrix's rows for the two answers, as a classifier head."""
    output = tensors.get("output.weight", tensors["token_embd.weight"])
    ids = [tokenizer.pipeline.token_to_id(answer) for answer in reranker.answers]
    return planned("cls.output.weight", output.read()[ids], output.dtype)
