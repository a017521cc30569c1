"""Build the tokenizer that transformers would load from a folder."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import implementations

from tokenmill.core.checkpoint.convert.added_tokens import add_tokens, listed_tokens, tokens_by_role
from tokenmill.core.checkpoint.convert.own_code import refuse_unknown_code
from tokenmill.core.checkpoint.convert.tokenizer_classes import (
    AS_SAVED,
    CLASSES,
    Edges,
    Options,
    UnimplementedError,
    choose_class,
    token_text,
)
from tokenmill.core.checkpoint.folder import read_json
from tokenmill.core.models.conversion.base import Conversion
from tokenmill.core.text.vocabulary import Spec
from tokenmill.errors import RequestError

# Options of every class that are implemented only when they are off.
FIXED_OFF = ("split_special_tokens", "fast_tokenizer_files", "init_inputs")


@dataclass
class FolderTokenizer:
    options: Options  # tokenizer_config.json
    pipeline: Any = None  # a `tokenizers.Tokenizer`, if the folder has a vocabulary
    token_type_ids: bool = True
    pair_favours_first: bool = False
    additions: Spec = field(default_factory=dict)  # steps that the library lacks
    truncation_side: str = "right"
    unimplemented: str | None = None  # what it needs, if its tokens cannot be reproduced

    def named_tokens(self) -> dict[str, str]:
        """As transformers' special_tokens_map."""
        return {name: token_text(token) for name, token in tokens_by_role(self.options).items()}


def read_saved(folder: Path, options: Options) -> Any:
    """The pipeline of the folder's vocabulary file, before any class has had its say."""
    path = folder / "tokenizer.json"
    try:
        if path.is_file():
            return tokenizers.Tokenizer.from_file(str(path))
        path = folder / "vocab.txt"
        if path.is_file():
            return _read_wordpieces(path, options)
    except Exception as error:  # the library raises nothing narrower
        raise RequestError(f"Cannot read {path}: {error}.") from None
    return None


def _read_wordpieces(path: Path, options: Options) -> Any:
    tokens = {}
    for name in ("cls_token", "sep_token", "unk_token"):
        if options.get(name):
            tokens[name] = token_text(options[name])
    built = implementations.BertWordPieceTokenizer(
        str(path),
        lowercase=options.get("do_lower_case", True),
        strip_accents=options.get("strip_accents"),
        handle_chinese_chars=options.get("tokenize_chinese_chars", True),
        **tokens,
    )
    return tokenizers.Tokenizer.from_str(built.to_str())


def read_tokenizer(folder: Path, conversion: Conversion) -> FolderTokenizer:
    config = conversion.config
    options = read_json(folder / "tokenizer_config.json", {})
    refuse_unknown_code(options.get("auto_map"), config["model_type"], "tokenizer_config.json")
    if "added_tokens_decoder" not in options:  # which replaced the older files
        options |= read_json(folder / "special_tokens_map.json", {})
    saved = read_json(folder / "tokenizer.json", {})

    declared = options.get("tokenizer_class") or config.get("tokenizer_class")
    byte_level = '"ByteLevel"' in json.dumps([saved.get("pre_tokenizer"), saved.get("decoder")])
    name = choose_class(conversion, declared, byte_level)
    if name in CLASSES:
        options = CLASSES[name].defaults | options

    found = FolderTokenizer(options)
    truncation = saved.get("truncation") or {}
    direction = truncation.get("direction", "right")
    found.truncation_side = options.get("truncation_side", direction).lower()
    is_wordpiece = name in CLASSES and CLASSES[name].model == "WordPiece"
    if saved or is_wordpiece:
        found.pipeline = read_saved(folder, options)
    try:
        _refuse_unimplemented(found, name, conversion)
        if found.pipeline:
            _apply_class(found, name, folder)
    except UnimplementedError as error:
        found.unimplemented = str(error)
    return found


def _refuse_unimplemented(found: FolderTokenizer, name: str, conversion: Conversion) -> None:
    if name != AS_SAVED and name not in CLASSES:
        raise UnimplementedError(f"tokenizer_class = {name}")
    size = found.pipeline.get_vocab_size() if found.pipeline else 0
    for key in (*FIXED_OFF, *conversion.unimplemented_tokenizer_options(size)):
        if found.options.get(key):
            raise UnimplementedError(f"{key} = {found.options[key]}")


def _apply_class(found: FolderTokenizer, name: str, folder: Path) -> None:
    options = found.options
    saved = json.loads(found.pipeline.to_str())
    known = CLASSES.get(name)
    if known:
        if saved["model"]["type"] != known.model:
            raise UnimplementedError(f"{name} over a {saved['model']['type']} vocabulary")
        spec = saved | known.build(saved, options) | {"added_tokens": []}
        unknown = spec["model"].get("unk_token")
        if unknown and unknown not in spec["model"]["vocab"]:
            raise UnimplementedError(f"{name} over a vocabulary without its unk_token, {unknown}")
        found.pair_favours_first = known.pair_favours_first
        if "mecab" in spec:
            found.additions["mecab"] = spec.pop("mecab")
        found.pipeline = tokenizers.Tokenizer.from_str(json.dumps(spec))
    add_tokens(found.pipeline, options, listed_tokens(folder, options, saved))
    if known and known.edges:
        found.pipeline.post_processor = _post_processor(found, known.edges)
    if "model_input_names" in options:
        found.token_type_ids = "token_type_ids" in options["model_input_names"]
    else:
        found.token_type_ids = bool(known and known.token_type_ids)


def _post_processor(found: FolderTokenizer, edges: Edges) -> Any:
    named = found.named_tokens()
    start = "start" if edges.start else ""
    end = "end" if edges.end else ""
    special_tokens = []
    for role, name in (("start", edges.start), ("end", edges.end)):
        if name:
            token = named[name]
            index = found.pipeline.token_to_id(token)
            special_tokens.append({"id": role, "ids": [index], "tokens": [token]})
    return tokenizers.processors.TemplateProcessing(
        single=f"{start} $A {end}".split(),
        pair=edges.pair.format(start=start, end=end).split(),
        special_tokens=special_tokens,
    )
