"""Store a model's tokenizer twice: whole, for tokenmill, and in the keys that llama.cpp reads."""

import base64
import json
import re
from typing import Any

import numpy as np
from gguf.constants import TokenType

from tokenmill.core.checkpoint.convert.tokenizer import FolderTokenizer
from tokenmill.core.text import splits
from tokenmill.core.text.special import Special, special_from_pipeline
from tokenmill.core.text.vocabulary import ORIGINAL_KEY, SPACE, UNIMPLEMENTED_KEY, Spec, steps_of


def vocabulary_metadata(
    tokenizer: FolderTokenizer,
    chat_templates: dict[str, str],
    config: dict[str, Any],
    lowercase: bool,
    keep: bool,
) -> dict[str, Any]:
    """Without `keep`, only the start and end tokens are recorded."""
    pipeline = tokenizer.pipeline
    metadata: dict[str, Any] = {
        "model": "none",
        "token_type_count": config.get("type_vocab_size") or 1,
    }
    others: dict[str, Any] = {UNIMPLEMENTED_KEY: tokenizer.unimplemented}
    if tokenizer.truncation_side != "right":
        others["tokenmill.truncation_side"] = tokenizer.truncation_side
    if pipeline is None:
        return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()} | others
    named_tokens = tokenizer.named_tokens()

    def named(*names: str) -> int | None:
        for name in names:
            if token := named_tokens.get(f"{name}_token"):
                return pipeline.token_to_id(token)
        return found if isinstance(found := config.get(f"{names[0]}_token_id"), int) else None

    special = special_from_pipeline(pipeline, named("bos", "cls"), named("eos", "sep"))
    metadata |= {
        "bos_token_id": special.bos,
        "eos_token_id": special.eos,
        "seperator_token_id": special.eos if special.add_bos and special.add_eos else None,  # sic
        "unknown_token_id": named("unk"),
        "padding_token_id": named("pad"),
        "add_bos_token": special.add_bos,
        "add_eos_token": special.add_eos,
        "add_sep_token": special.pair_separators == 2,
    }
    others |= {
        "tokenmill.pair_separators": special.pair_separators,
        "tokenmill.pair_segments": special.pair_segments and tokenizer.token_type_ids,
        "tokenmill.pair_favours_first": tokenizer.pair_favours_first or None,
        "tokenmill.special_tokens": json.dumps(named_tokens, ensure_ascii=False),
    }
    if not _joins_pairs_as_usual(tokenizer, special):
        others["tokenmill.unimplemented_pairs"] = "by its tokenizer's post_processor"
    if keep:
        if not tokenizer.unimplemented:
            spec = json.loads(pipeline.to_str()) | tokenizer.additions
            if lowercase:
                steps = filter(None, [{"type": "Lowercase"}, spec["normalizer"]])
                spec["normalizer"] = {"type": "Sequence", "normalizers": list(steps)}
            metadata |= _for_llama_cpp(spec, pipeline.get_vocab(), config["vocab_size"])
            others[ORIGINAL_KEY] = json.dumps(spec, ensure_ascii=False)
        others["tokenizer.chat_template"] = chat_templates.get("default")
        others["tokenizer.chat_template.tool_use"] = chat_templates.get("tool_use")
    # llama.cpp refuses a token that the class added past the end of the model's table.
    for key in ("unknown_token_id", "padding_token_id"):
        if (metadata[key] or 0) >= config["vocab_size"]:
            metadata[key] = None
    return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()} | others


def _joins_pairs_as_usual(tokenizer: FolderTokenizer, special: Special) -> bool:
    """Whether `Special.frame_pair` gives the model what its tokenizer would."""
    pipeline = tokenizer.pipeline
    first = np.array(pipeline.encode("a", add_special_tokens=False).ids, np.int32)
    second = np.array(pipeline.encode("e", add_special_tokens=False).ids, np.int32)
    ours, _ = special.frame_pair(first, second, limit=1 << 16)
    theirs = pipeline.encode("a", "e")
    if ours.ids.tolist() != theirs.ids:
        return False
    if not tokenizer.token_type_ids or ours.second_segment is None:
        return True
    return theirs.type_ids == [int(at >= ours.second_segment) for at in range(len(ours.ids))]


def _for_llama_cpp(spec: Spec, ids: dict[str, int], size: int) -> dict[str, Any]:
    model = spec["model"]
    by_id = {index: token for token, index in ids.items()}
    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(size)]
    types = [TokenType.NORMAL if index in by_id else TokenType.UNUSED for index in range(size)]
    for added in spec["added_tokens"]:
        if added["id"] < size:
            types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    steps = [*steps_of(spec["normalizer"]), *steps_of(spec["pre_tokenizer"])]
    by_type = {step["type"]: step for step in steps}
    prefix = (
        "Prepend" in by_type
        or by_type.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
    )

    metadata: dict[str, Any]
    if model["type"] == "WordPiece":
        tokens = [
            token
            if kind != TokenType.NORMAL
            else token[2:]
            if token.startswith("##") and len(token) > 2
            else SPACE + token
            for token, kind in zip(tokens, types, strict=True)
        ]
        normalizer = by_type.get("BertNormalizer", {})
        metadata = {
            "model": "bert",
            "normalizer.lowercase": bool(normalizer.get("lowercase")) or "Lowercase" in by_type,
            "normalizer.strip_accents": normalizer.get("strip_accents"),
        }
    elif model["type"] == "Unigram":
        charsmap = by_type.get("Precompiled", {}).get("precompiled_charsmap")
        if model["unk_id"] is not None:
            types[model["unk_id"]] = TokenType.UNKNOWN
        metadata = {
            "model": "t5",
            "scores": ([float(score) for _, score in model["vocab"]] + [0.0] * size)[:size],
            "add_space_prefix": prefix,
            "remove_extra_whitespaces": "WhitespaceSplit" in by_type or "Replace" in by_type,
            "precompiled_charsmap": base64.b64decode(charsmap) if charsmap else None,
        }
    elif model["type"] == "BPE" and "ByteLevel" in by_type:
        merges = [" ".join(merge) for merge in model["merges"]]
        metadata = {
            "model": "gpt2",
            "merges": merges,
            "pre": _split_name(steps, model["ignore_merges"]),
        }
    elif model["type"] == "BPE" and model["byte_fallback"]:
        ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(model["merges"])))}
        types = [
            TokenType.BYTE if re.fullmatch("<0x..>", token) else kind
            for token, kind in zip(tokens, types, strict=True)
        ]
        scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
        metadata = {"model": "llama", "scores": scores, "add_space_prefix": prefix}
    else:
        return {}
    return metadata | {"tokens": tokens, "token_type": [int(kind) for kind in types]}


def _split_name(steps: list[Spec], whole_words: bool) -> str | None:
    patterns = []
    for step in steps:
        if step["type"] == "Split":
            patterns.append(step["pattern"].get("Regex"))
        elif step["type"] == "Digits":
            patterns.append(splits.DIGIT if step["individual_digits"] else splits.DIGIT + "+")
        elif step["type"] == "ByteLevel" and step["use_regex"]:
            patterns.append(splits.GPT2)
    same = [name for name, split in splits.SPLITS.items() if split.patterns == tuple(patterns)]
    return min(same, key=lambda name: splits.SPLITS[name].whole_words != whole_words, default=None)
