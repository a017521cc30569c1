"""How each family of byte-level BPE vocabularies splits text, by its GGUF `pre` name."""

from typing import NamedTuple

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_THREE_DIGITS = r"\p{N}{1,3}"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1"
    "\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd"
    "\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d"
    "\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec"
    "\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)


def _by_words(digits: str, marks: str = "") -> str:
    letter = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    symbols = rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_LEAD}{letter}+", digits, symbols, _SPACES])


def _by_case(digits: str, ending: str = "") -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


class Split(NamedTuple):
    patterns: tuple[str, ...]  # applied in order; matches and gaps both become pieces
    whole_words: bool = False  # a piece that is itself a token skips the merges
    add_bos: bool = False  # where the file does not say
    nfc: bool = False  # the original normalises, although no GGUF key records it
    byte_level: bool = True
    # Whether a new piece starts at each space that follows a visible character, and at each comma,
    # full stop or the like that follows a letter, whatever else is on either side.
    by_words: bool = True


QWEN2 = _by_words(DIGIT)
_LLAMA3 = (_by_words(_THREE_DIGITS),)
_GPT4O = (_by_case(_THREE_DIGITS, _CONTRACTION + "?"),)
_FAMILIES = {
    "default": Split((r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 jais jina-es jina-de jina-v2-es jina-v2-de jina-v1-en jina-v2-code roberta-bpe": (
        Split((GPT2,))
    ),
    "mpt olmo modern-bert": Split((GPT2,), nfc=True),
    "smollm starcoder refact codeshell exaone": Split((DIGIT, GPT2)),
    "command-r": Split((DIGIT, GPT2), nfc=True),
    "falcon": Split((r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 jina-v5-nano": Split(
        _LLAMA3, whole_words=True, add_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Split(_LLAMA3),
    "glm4": Split(_LLAMA3, whole_words=True),
    "qwen2 deepseek-r1-qwen megrez": Split((QWEN2,), nfc=True),
    "stablelm2 hunyuan": Split((QWEN2,)),
    "qwen35": Split((_by_words(DIGIT, r"\p{M}"),)),
    "tekken pixtral": Split((_by_case(DIGIT),), whole_words=True, add_bos=True),
    "gpt-4o llama4 minimax-m2": Split(_GPT4O),
    "granite-embed-multi-97m": Split(_GPT4O, whole_words=True),
    "deepseek-llm": Split(
        (
            r"[\r\n]",
            rf"\s?[{_CASED_LETTERS}]+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            _CJK,
            r"\p{N}+",
        ),
        by_words=False,
    ),
    "deepseek-coder": Split((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, DIGIT), by_words=False),
    "deepseek-v3 hunyuan-dense": Split(
        (
            _THREE_DIGITS,
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            r"| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        )
    ),
    "gemma4 granite-embed-multi-311m": Split(
        (r"[^\n]+|\n+",), add_bos=True, byte_level=False, by_words=False
    ),
}
SPLITS = {name: split for names, split in _FAMILIES.items() for name in names.split()}
