"""Store a model's tokenizer twice: whole, for tokenmill, and in the keys that llama.cpp reads."""

import base64
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
from gguf.constants import TokenType
from tokenizers import implementations

from tokenmill.core.convert.folder import read_json
from tokenmill.core.text import splits
from tokenmill.core.text.special import special_from_pipeline
from tokenmill.core.text.vocabulary import ORIGINAL_KEY, SPACE, Spec
from tokenmill.errors import RequestError


def vocabulary_metadata(
    folder: Path, config: dict[str, Any], lowercase: bool, keep: bool
) -> dict[str, Any]:
    """Without `keep`, only the start and end tokens are recorded."""
    options = read_json(folder / "special_tokens_map.json", {}) | read_json(
        folder / "tokenizer_config.json", {}
    )
    metadata: dict[str, Any] = {
        "model": "none",
        "token_type_count": config.get("type_vocab_size") or 1,
    }
    if (pipeline := _load(folder, options, config)) is None:
        return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}

    def named(*names: str) -> int | None:
        for name in names:
            if token := options.get(f"{name}_token"):
                return pipeline.token_to_id(token if isinstance(token, str) else token["content"])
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
    others: dict[str, Any] = {
        "tokenmill.pair_separators": special.pair_separators,
        "tokenmill.pair_segments": special.pair_segments,
    }
    if keep:
        spec = json.loads(pipeline.to_str())
        if lowercase:
            steps = filter(None, [{"type": "Lowercase"}, spec["normalizer"]])
            spec["normalizer"] = {"type": "Sequence", "normalizers": list(steps)}
        metadata |= _for_llama_cpp(spec, pipeline.get_vocab(), config["vocab_size"])
        others |= {
            ORIGINAL_KEY: json.dumps(spec, ensure_ascii=False),
            "tokenizer.chat_template": _chat_template(folder, options),
        }
    return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()} | others


def _load(folder: Path, options: dict[str, Any], config: dict[str, Any]) -> Any:
    try:
        if (path := folder / "tokenizer.json").is_file():
            return tokenizers.Tokenizer.from_file(str(path))
        if (path := folder / "vocab.txt").is_file() and config["model_type"] in (
            "bert",
            "distilbert",
        ):
            built = implementations.BertWordPieceTokenizer(
                str(path),
                lowercase=options.get("do_lower_case", True),
                strip_accents=options.get("strip_accents"),
                handle_chinese_chars=options.get("tokenize_chinese_chars", True),
            )
            return tokenizers.Tokenizer.from_str(built.to_str())
    except Exception as error:  # the library raises nothing narrower
        raise RequestError(f"Cannot read {path}: {error}.") from None
    return None


def _chat_template(folder: Path, options: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text(encoding="utf-8")
    template = options.get("chat_template") or read_json(folder / "chat_template.json", {}).get(
        "chat_template"
    )
    if isinstance(template, list):
        return next((named["template"] for named in template if named["name"] == "default"), None)
    return template


def _steps(component: Spec | None) -> Iterator[Spec]:
    if component and component["type"] == "Sequence":
        for step in component.get("normalizers") or component.get("pretokenizers") or ():
            yield from _steps(step)
    elif component:
        yield component


def _for_llama_cpp(spec: Spec, ids: dict[str, int], size: int) -> dict[str, Any]:
    model = spec["model"]
    by_id = {index: token for token, index in ids.items()}
    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(size)]
    types = [TokenType.NORMAL if index in by_id else TokenType.UNUSED for index in range(size)]
    for added in spec["added_tokens"]:
        if added["id"] < size:
            types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    steps = [*_steps(spec["normalizer"]), *_steps(spec["pre_tokenizer"])]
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
