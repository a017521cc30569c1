"""Store a model's tokenizer twice: whole, for tokenmill, and in the keys that llama.cpp reads."""

import json
from typing import Any

import numpy as np

from tokenmill.core.checkpoint.convert.ggml_vocabulary import ggml_vocabulary
from tokenmill.core.checkpoint.convert.tokenizer import FolderTokenizer
from tokenmill.core.models.conversion.config import Config
from tokenmill.core.ragged import Ragged
from tokenmill.core.text.special import Special, special_from_pipeline
from tokenmill.core.text.vocabulary import ORIGINAL_KEY, UNIMPLEMENTED_KEY, Spec

Metadata = dict[str, Any]


def vocabulary_metadata(
    tokenizer: FolderTokenizer,
    chat_templates: dict[str, str],
    config: Config,
    lowercase: bool,
    keep_vocabulary: bool,
) -> Metadata:
    """Without `keep_vocabulary`, only the start and end tokens are recorded."""
    ggml: Metadata = {"model": "none", "token_type_count": config.get("type_vocab_size") or 1}
    others: Metadata = {UNIMPLEMENTED_KEY: tokenizer.unimplemented}
    if tokenizer.truncation_side != "right":
        others["tokenmill.truncation_side"] = tokenizer.truncation_side

    if tokenizer.pipeline is not None:
        bos = _token_id(tokenizer, config, "bos", "cls")
        eos = _token_id(tokenizer, config, "eos", "sep")
        special = special_from_pipeline(tokenizer.pipeline, bos, eos)
        ggml |= _special_tokens(tokenizer, config, special)
        others |= _pair_metadata(tokenizer, special)

    if tokenizer.pipeline is not None and keep_vocabulary:
        if not tokenizer.unimplemented:
            spec = _spec(tokenizer, lowercase)
            ggml |= ggml_vocabulary(spec, tokenizer.pipeline.get_vocab(), config["vocab_size"])
            others[ORIGINAL_KEY] = json.dumps(spec, ensure_ascii=False)
        others["tokenizer.chat_template"] = chat_templates.get("default")
        others["tokenizer.chat_template.tool_use"] = chat_templates.get("tool_use")
    return {f"tokenizer.ggml.{key}": value for key, value in ggml.items()} | others


def _token_id(tokenizer: FolderTokenizer, config: Config, *roles: str) -> int | None:
    """Of the first role for which the tokenizer names a token, or else as config.json says."""
    named_tokens = tokenizer.named_tokens()
    for role in roles:
        if token := named_tokens.get(f"{role}_token"):
            return tokenizer.pipeline.token_to_id(token)
    configured = config.get(f"{roles[0]}_token_id")
    return configured if isinstance(configured, int) else None


def _special_tokens(tokenizer: FolderTokenizer, config: Config, special: Special) -> Metadata:
    def within_table(role: str) -> int | None:
        """llama.cpp refuses a token that the class added past the end of the model's table."""
        token = _token_id(tokenizer, config, role)
        if token is not None and token >= config["vocab_size"]:
            return None
        return token

    return {
        "bos_token_id": special.bos,
        "eos_token_id": special.eos,
        "seperator_token_id": special.eos if special.add_bos and special.add_eos else None,  # sic
        "unknown_token_id": within_table("unk"),
        "padding_token_id": within_table("pad"),
        "add_bos_token": special.add_bos,
        "add_eos_token": special.add_eos,
        "add_sep_token": special.pair_separators == 2,
    }


def _pair_metadata(tokenizer: FolderTokenizer, special: Special) -> Metadata:
    """How pairs are joined, and the tokens that a chat template may name."""
    metadata: Metadata = {
        "tokenmill.pair_separators": special.pair_separators,
        "tokenmill.pair_segments": special.pair_segments and tokenizer.token_type_ids,
        "tokenmill.pair_favours_first": tokenizer.pair_favours_first or None,
        "tokenmill.special_tokens": json.dumps(tokenizer.named_tokens(), ensure_ascii=False),
    }
    if not _joins_pairs_as_usual(tokenizer, special):
        metadata["tokenmill.unimplemented_pairs"] = "by its tokenizer's post_processor"
    return metadata


def _joins_pairs_as_usual(tokenizer: FolderTokenizer, special: Special) -> bool:
    """Whether `Special.frame_pairs` gives the model what its tokenizer would."""
    pipeline = tokenizer.pipeline
    first = Ragged.of([np.array(pipeline.encode("a", add_special_tokens=False).ids, np.int32)])
    second = Ragged.of([np.array(pipeline.encode("e", add_special_tokens=False).ids, np.int32)])
    ours = special.frame_pairs(first, second, limit=1 << 16)
    ids = ours.tokens.values
    second_segment = int(ours.second_starts[0])
    theirs = pipeline.encode("a", "e")
    if ids.tolist() != theirs.ids:
        return False
    if not tokenizer.token_type_ids or not special.pair_segments:
        return True
    second_length = len(ids) - second_segment
    return theirs.type_ids == [0] * second_segment + [1] * second_length


def _spec(tokenizer: FolderTokenizer, lowercase: bool) -> Spec:
    spec = json.loads(tokenizer.pipeline.to_str()) | tokenizer.additions
    if lowercase:
        steps = [{"type": "Lowercase"}]
        if spec["normalizer"]:
            steps.append(spec["normalizer"])
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return spec
