"""Texts that are tokenized by words get exactly the library's tokens."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from support import SAMPLE
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, trainers

from tokenmill.core.text.splits import SPLITS
from tokenmill.core.text.splitter import Splitter
from tokenmill.core.text.texts import Texts
from tokenmill.core.text.words import cache
from tokenmill.core.text.words.cuts import find_cuts

PIECES = [
    *["the", "The", "of", "a", "I", "owl", "it", "'s", "'LL", "n't", "7", "1234", "x" * 120],
    *',.;:!?)("-/<>_#|',
    "\uff5c",
    *[" "] * 25,
    *["  ", "\t", "\n", "\r\n", "\u00a0", "\u2003", "\u3000", "\u0085", "\u2581", "\u200b"],
    *["\0", "\x02", "\x1c", "\u00ad", "\u200d", "\ufeff", "\ufffd", "\u0600", "\u0d4e"],
    *["\u00e9", "e\u0301", "\u0301", "\u00a8", "\u037e", "\u212a", "\ufb01", "\uff9e", "\u0e33"],
    *["\u03a3", "\u0130", "\u00df", "雪", "の", "눈", "\u1100", "\u1161", "हि", "мир", "👩🏽", "𝐀"],
    *["<tool>", "<TOOL>", "e.g", "covid"],
]
CORPUS = SAMPLE + ["<b> </b> | a, b. 雪 の мир"] * 40


@pytest.fixture(autouse=True)
def _words_from_the_start(monkeypatch):
    monkeypatch.setattr("tokenmill.core.text.splitter._CHARACTERS_BEFORE_WORDS", 0)


def awkward_texts(seed, count=400):
    choose = random.Random(seed)
    return ["".join(choose.choices(PIECES, k=choose.randrange(14))) for _ in range(count)]


def trained(model, trainer, normalizer=None, pre_tokenizer=None):
    tokenizer = tokenizers.Tokenizer(model)
    if normalizer:
        tokenizer.normalizer = normalizer
    if pre_tokenizer:
        tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def wordpiece(lowercase):
    trainer = trainers.WordPieceTrainer(vocab_size=400, special_tokens=["[UNK]"])
    normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    return trained(models.WordPiece(), trainer, normalizer, pre_tokenizers.BertPreTokenizer())


def unigram(*steps):
    trainer = trainers.UnigramTrainer(vocab_size=200, special_tokens=["[UNK]"], unk_token="[UNK]")
    return trained(
        models.Unigram(), trainer, normalizers.NFKC(), pre_tokenizers.Sequence(list(steps))
    )


def byte_level(*steps, normalizer=None):
    """Its merges span words, so that any piece that is split otherwise gets other tokens."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=to_bytes.alphabet())
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = to_bytes
    tokenizer.train_from_iterator(awkward_texts(-1), trainer)
    if normalizer:
        tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    return tokenizer


def of_patterns(patterns):
    steps = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return byte_level(*steps, to_bytes, normalizer=normalizers.NFC())


def sentencepiece(normalizer=None, pre_tokenizer=None):
    """One merge spans a space, as in Gemma's vocabulary."""
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=["[UNK]"])
    model = models.BPE(unk_token="[UNK]", fuse_unk=True)
    spec = json.loads(trained(model, trainer, None, pre_tokenizers.Metaspace()).to_str())
    spec["model"]["vocab"][">\u2581"] = len(spec["model"]["vocab"])
    spec["model"]["merges"].insert(0, [">", "\u2581"])
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    return tokenizer


REPLACE = normalizers.Replace(" ", "\u2581")
GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
FAMILIES = {
    "uncased": lambda: wordpiece(lowercase=True),
    "cased": lambda: wordpiece(lowercase=False),
    "t5": lambda: unigram(pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()),
    "metaspace": lambda: unigram(pre_tokenizers.Metaspace()),
    "no prefix": lambda: unigram(pre_tokenizers.Metaspace(prepend_scheme="never")),
    "gpt2": lambda: byte_level(GPT2),
    "smollm": lambda: byte_level(pre_tokenizers.Digits(individual_digits=True), GPT2),
    "llama": lambda: sentencepiece(normalizers.Sequence([normalizers.Prepend("\u2581"), REPLACE])),
    "gemma": lambda: sentencepiece(REPLACE, pre_tokenizers.Split(" ", "merged_with_previous")),
    "mistral": lambda: sentencepiece(None, pre_tokenizers.Metaspace("\u2581", "first", False)),
}
PATTERNS = {split.patterns: name for name, split in SPLITS.items() if split.by_words}


def splitter_of(tokenizer):
    with pytest.MonkeyPatch.context() as patch:  # each is used once, so none is kept on disk
        patch.setattr("tokenmill.system.cache.fetch_bytes", lambda kind, key, label, build: build())
        return Splitter("", "a test", lambda: json.loads(tokenizer.to_str()))


def assert_same_tokens(splitter, tokenizer, texts):
    found = splitter.split(Texts.of(texts)).rows()
    for text, ids, encoding in zip(texts, found, tokenizer.encode_batch(texts), strict=True):
        assert ids.tolist() == encoding.ids, ascii(text)


@pytest.mark.parametrize("family", FAMILIES)
def test_new_and_known_words_get_the_librarys_tokens(family):
    tokenizer = FAMILIES[family]()
    splitter = splitter_of(tokenizer)
    assert splitter._words
    for seed in (0, 1, 0):
        assert_same_tokens(splitter, tokenizer, SAMPLE + awkward_texts(seed))


@pytest.mark.parametrize("patterns", PATTERNS, ids=PATTERNS.values())
def test_every_pattern_that_is_said_to_split_by_words_does(patterns):
    tokenizer = of_patterns(patterns)
    splitter = splitter_of(tokenizer)
    assert splitter._words
    assert_same_tokens(splitter, tokenizer, awkward_texts(2, 1000))


@pytest.mark.parametrize("family", FAMILIES)
def test_added_tokens_are_never_cut(family):
    plain = FAMILIES[family]().to_str()
    choose = random.Random(family)
    contents = ["<tool>", "e.g", "covid", "  ", " a", "of the", ", ", ",", "雪", "\n", "I"]
    for seed in range(12):
        tokenizer = tokenizers.Tokenizer.from_str(plain)
        for content in choose.sample(contents, 2):
            options = {name: choose.random() < 0.15 for name in ("single_word", "lstrip", "rstrip")}
            tokenizer.add_tokens([AddedToken(content, normalized=seed % 2 == 0, **options)])
        splitter = splitter_of(tokenizer)
        assert_same_tokens(splitter, splitter._pipeline, awkward_texts(seed, 300))


@pytest.mark.parametrize("family", ["uncased", "t5", "gpt2", "llama"])
def test_control_tokens_may_swallow_the_spaces_beside_them(family):
    tokenizer = FAMILIES[family]()
    tokenizer.add_special_tokens([AddedToken("<tool>", lstrip=True, rstrip=True)])
    splitter = splitter_of(tokenizer)
    assert splitter._words
    texts = awkward_texts(3, 1000)
    found = splitter.split([splitter.mark_controls(text) for text in texts]).rows()
    assert [ids.tolist() for ids in found] == [row.ids for row in tokenizer.encode_batch(texts)]


@pytest.mark.parametrize(
    "change",
    [
        {"normalizer": {"type": "Strip", "strip_left": True, "strip_right": True}},
        {"normalizer": {"type": "Replace", "pattern": {"String": "a b"}, "content": "c"}},
        {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}},
        {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}},
        {"pre_tokenizer": None},
    ],
)
def test_a_pipeline_that_can_look_across_a_space_gets_no_cuts(change):
    spec = json.loads(FAMILIES["gpt2"]().to_str())
    assert find_cuts(spec)
    assert find_cuts(spec | change) is None


def test_threads_share_a_table_that_keeps_filling_up(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_WORDS", 1024)
    tokenizer = FAMILIES["llama"]()
    splitter = splitter_of(tokenizer)
    first_table = splitter._words._table

    def check(seed):
        assert_same_tokens(splitter, tokenizer, awkward_texts(seed % 8))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, range(24)))
    assert splitter._words._table is not first_table
