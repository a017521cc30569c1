"""transformers' tokenizer classes, as data.

A class takes only the vocabulary from tokenizer.json. It builds the rest from its own rules and
from tokenizer_config.json, so where the two files disagree, the class wins.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tokenmill.core.models.conversion.base import Conversion
from tokenmill.core.text import splits
from tokenmill.core.text.japanese import DICTIONARIES
from tokenmill.core.text.vocabulary import REPLACE_SPACES, SPACE, Spec, split_step, steps_of

Options = dict[str, Any]


class UnimplementedError(Exception):
    """Names what a tokenizer needs. The model still runs on token ids."""


class Edges(NamedTuple):
    """The names of the tokens that a class puts round a text, and how it joins a pair."""

    start: str | None
    end: str | None
    pair: str = "{start} $A {end} $B {end}"


class TokenizerClass(NamedTuple):
    model: str  # the type of its vocabulary
    defaults: Options  # the options that it acts on
    build: Callable[[Spec, Options], Spec]  # from tokenizer.json, the parts that replace its own
    edges: Edges | None = None  # None keeps those of tokenizer.json
    token_type_ids: bool = False  # whether the model is told which text of a pair a token is in
    pair_favours_first: bool = False  # as in `Special`; so do the classes written in Python


def token_text(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _sequence(kind: str, *steps: Spec) -> Spec:
    return {"type": "Sequence", kind: list(steps)}


def _bert_normalizer(
    clean: bool, chinese: bool = False, strip_accents: bool | None = None, lowercase: bool = False
) -> Spec:
    return {
        "type": "BertNormalizer",
        "clean_text": clean,
        "handle_chinese_chars": chinese,
        "strip_accents": strip_accents,
        "lowercase": lowercase,
    }


def _wordpiece(saved: Spec, options: Options) -> Spec:
    return {
        "type": "WordPiece",
        "vocab": saved["model"]["vocab"],
        "unk_token": token_text(options["unk_token"]),
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }


def _bert(saved: Spec, options: Options) -> Spec:
    normalizer = _bert_normalizer(
        clean=True,
        chinese=bool(options["tokenize_chinese_chars"]),
        strip_accents=options["strip_accents"],
        lowercase=bool(options["do_lower_case"]),
    )
    return {
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": _wordpiece(saved, options),
    }


def _japanese(saved: Spec, options: Options) -> Spec:
    for key, implemented in _JAPANESE_CHOICES.items():
        if (options[key] or None) not in implemented:
            raise UnimplementedError(f"{key} = {options[key]}")
    lowercase = bool(options["do_lower_case"])
    by_characters = options["subword_tokenizer_type"] == "character"
    parts: Spec = {"model": _wordpiece(saved, options), "pre_tokenizer": None}
    if options["word_tokenizer_type"] == "mecab":
        return parts | _mecab(options["mecab_kwargs"] or {}, lowercase, by_characters)
    steps = [
        _bert_normalizer(clean=True),
        {"type": "NFC"},
        _bert_normalizer(clean=False, lowercase=lowercase),
    ]
    parts["pre_tokenizer"] = {"type": "BertPreTokenizer"}
    if by_characters:
        steps.append({"type": "Replace", "pattern": {"Regex": r"\s"}, "content": ""})
        steps.append({"type": "NFKC"})
        parts["pre_tokenizer"] = split_step({"Regex": "."}, "Isolated")
    return parts | {"normalizer": _sequence("normalizers", *steps)}


def _mecab(arguments: Options, lowercase: bool, by_characters: bool) -> Spec:
    dictionary = arguments.get("mecab_dic", "unidic_lite")
    if dictionary not in DICTIONARIES or arguments.get("mecab_option"):
        raise UnimplementedError(f"mecab_kwargs = {arguments}")
    return {
        "normalizer": {"type": "NFKC"} if arguments.get("normalize_text", True) else None,
        "mecab": {"dictionary": dictionary, "lowercase": lowercase, "by_characters": by_characters},
    }


def _bpe(saved: Spec, **settings: Any) -> Spec:
    model = saved["model"]
    return {"type": "BPE", "vocab": model["vocab"], "merges": model["merges"]} | settings


def _byte_level(options: Options, use_regex: bool = True) -> Spec:
    return {
        "type": "ByteLevel",
        "add_prefix_space": bool(options["add_prefix_space"]),
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def _roberta(saved: Spec, options: Options) -> Spec:
    return {"normalizer": None, "pre_tokenizer": _byte_level(options), "model": _bpe(saved)}


def _gpt2(saved: Spec, options: Options) -> Spec:
    # SmolLM2 and others name this class, and were trained with splits that it lacks.
    # transformers keeps those until version 5, and llama.cpp does.
    steps = list(steps_of(saved["pre_tokenizer"]))
    if len(steps) < 2 or steps[-1]["type"] != "ByteLevel":
        return _roberta(saved, options)
    last = _byte_level(options, steps[-1]["use_regex"])
    return {"pre_tokenizer": _sequence("pretokenizers", *steps[:-1], last)}


def _gpt_neox(saved: Spec, options: Options) -> Spec:
    return _roberta(saved, options) | {"normalizer": {"type": "NFC"}, "post_processor": None}


def _qwen2(saved: Spec, options: Options) -> Spec:
    words = split_step({"Regex": splits.QWEN2}, "Isolated")
    return {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": _sequence("pretokenizers", words, _byte_level(options, use_regex=False)),
        "model": _bpe(saved),
    }


def _metaspace(prepend_scheme: str, split: bool) -> Spec:
    return {
        "type": "Metaspace",
        "replacement": SPACE,
        "prepend_scheme": prepend_scheme,
        "split": split,
    }


def _llama(saved: Spec, options: Options) -> Spec:
    scheme = "always" if options["legacy"] else "first"
    if options["add_prefix_space"] is False:
        scheme = "never"
    return {
        "normalizer": None,
        "pre_tokenizer": _metaspace(scheme, split=False),
        "model": _bpe(saved, fuse_unk=True, byte_fallback=True),
    }


def _code_llama(saved: Spec, options: Options) -> Spec:
    parts = _llama(saved, options | {"legacy": False})
    parts["model"]["unk_token"] = token_text(options["unk_token"])
    return parts


def _gemma(saved: Spec, options: Options) -> Spec:
    unknown = token_text(options["unk_token"])
    return {
        "normalizer": REPLACE_SPACES,
        "pre_tokenizer": split_step({"String": " "}, "MergedWithPrevious"),
        "model": _bpe(saved, fuse_unk=True, byte_fallback=True, unk_token=unknown),
    }


def _unigram(saved: Spec, unknown: int, prefix_space: bool) -> Spec:
    maps = [step for step in steps_of(saved["normalizer"]) if step["type"] == "Precompiled"]
    spaces = _metaspace("always" if prefix_space else "never", split=True)
    return {
        "normalizer": maps[0] if maps else None,
        "pre_tokenizer": _sequence("pretokenizers", {"type": "WhitespaceSplit"}, spaces),
        "model": {"type": "Unigram", "vocab": saved["model"]["vocab"], "unk_id": unknown},
    }


def _xlm_roberta(saved: Spec, options: Options) -> Spec:
    return _unigram(saved, unknown=3, prefix_space=options["add_prefix_space"])


def _camembert(saved: Spec, options: Options) -> Spec:
    tokens = [token for token, _ in saved["model"]["vocab"]]
    unknown = token_text(options["unk_token"])
    index = tokens.index(unknown) if unknown in tokens else 0
    return _unigram(saved, index, options["add_prefix_space"])


def _t5(saved: Spec, _: Options) -> Spec:
    return _unigram(saved, unknown=2, prefix_space=True)


def _tokens(**tokens: str | None) -> Options:
    return {f"{name}_token": text for name, text in tokens.items()}


_BERT_TOKENS = _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_ROBERTA_TOKENS = _tokens(
    bos="<s>", eos="</s>", sep="</s>", cls="<s>", unk="<unk>", pad="<pad>", mask="<mask>"
)
_END_OF_TEXT = _tokens(unk="<|endoftext|>", bos="<|endoftext|>", eos="<|endoftext|>")
_LLAMA_OPTIONS = _tokens(unk="<unk>", bos="<s>", eos="</s>") | {"add_prefix_space": None}
_INFILLING = _tokens(
    prefix="▁<PRE>", middle="▁<MID>", suffix="▁<SUF>", eot="▁<EOT>", fill="<FILL_ME>"
)
_CASING: Options = {"do_lower_case": True, "tokenize_chinese_chars": True, "strip_accents": None}
_JAPANESE_CHOICES = {
    "do_word_tokenize": (True,),
    "do_subword_tokenize": (True,),
    "word_tokenizer_type": ("basic", "mecab"),
    "subword_tokenizer_type": ("wordpiece", "character"),
    "never_split": (None,),
}
_JAPANESE_OPTIONS = {key: choices[0] for key, choices in _JAPANESE_CHOICES.items()} | {
    "do_lower_case": False,
    "mecab_kwargs": None,
}
_BERT_EDGES = Edges("cls_token", "sep_token", "{start} $A {end} $B:1 {end}:1")
_DOUBLED = "{start} $A {end} {end} $B {end}"
_BERT = TokenizerClass("WordPiece", _BERT_TOKENS | _CASING, _bert, _BERT_EDGES, token_type_ids=True)
_ROBERTA = TokenizerClass(
    "BPE",
    _ROBERTA_TOKENS | {"add_prefix_space": False},
    _roberta,
    Edges("cls_token", "sep_token", _DOUBLED),
)
_XLM_ROBERTA = TokenizerClass(
    "Unigram",
    _ROBERTA_TOKENS | {"add_prefix_space": True},
    _xlm_roberta,
    Edges("bos_token", "eos_token", _DOUBLED),
)

CLASSES = {
    "BertTokenizer": _BERT,
    "ConvBertTokenizer": _BERT,
    "ElectraTokenizer": _BERT,
    "MobileBertTokenizer": _BERT,
    "DistilBertTokenizer": _BERT._replace(token_type_ids=False),
    "BertJapaneseTokenizer": TokenizerClass(
        "WordPiece",
        _BERT_TOKENS | _JAPANESE_OPTIONS,
        _japanese,
        _BERT_EDGES,
        pair_favours_first=True,
    ),
    "MPNetTokenizer": TokenizerClass(
        "WordPiece", _ROBERTA_TOKENS | _tokens(unk="[UNK]") | _CASING, _bert, _ROBERTA.edges
    ),
    "RobertaTokenizer": _ROBERTA,
    "XLMRobertaTokenizer": _XLM_ROBERTA,
    "CamembertTokenizer": _XLM_ROBERTA._replace(build=_camembert),
    "T5Tokenizer": TokenizerClass(
        "Unigram", _tokens(eos="</s>", unk="<unk>", pad="<pad>"), _t5, Edges(None, "eos_token")
    ),
    "GPT2Tokenizer": TokenizerClass(
        "BPE", _END_OF_TEXT | _tokens(pad=None) | {"add_prefix_space": False}, _gpt2
    ),
    "GPTNeoXTokenizer": TokenizerClass(
        "BPE", _END_OF_TEXT | _tokens(pad="<|padding|>") | {"add_prefix_space": False}, _gpt_neox
    ),
    "Qwen2Tokenizer": TokenizerClass(
        "BPE",
        _END_OF_TEXT | _tokens(bos=None, pad="<|endoftext|>") | {"add_prefix_space": None},
        _qwen2,
    ),
    "LlamaTokenizer": TokenizerClass("BPE", _LLAMA_OPTIONS | {"legacy": False}, _llama),
    "CodeLlamaTokenizer": TokenizerClass(
        "BPE",
        _LLAMA_OPTIONS | _INFILLING | {"add_prefix_space": True},
        _code_llama,
        Edges("bos_token", None, "{start} $A {start} $B"),
    ),
    "GemmaTokenizer": TokenizerClass(
        "BPE", _tokens(unk="<unk>", bos="<bos>", eos="<eos>", pad="<pad>", mask="<mask>"), _gemma
    ),
}
# This class takes tokenizer.json as it is.
AS_SAVED = "TokenizersBackend"
# Older names, for which transformers now takes that class.
AS_SAVED_NAMES = (AS_SAVED, "PreTrainedTokenizer", "BloomTokenizer", "MT5Tokenizer")


def choose_class(conversion: Conversion, declared: str | None, byte_level: bool) -> str:
    """As AutoTokenizer does. It distrusts the class that some kinds of folder name."""
    usual = conversion.tokenizer_class
    if not declared or usual == AS_SAVED or conversion.overrides_tokenizer_class:
        return usual or AS_SAVED
    name = declared.removesuffix("Fast")
    if name in AS_SAVED_NAMES or (name == "LlamaTokenizer" and byte_level):
        return AS_SAVED
    return name
