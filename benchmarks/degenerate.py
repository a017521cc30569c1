"""Seeded texts that are nothing like prose, of many kinds and lengths."""

import base64
import random
import string
import uuid
from collections.abc import Sequence

_WORDS = (
    "help", "the", "no", "buy", "cat", "spam", "ha", "very", "water", "error", "null", "love",
    "why", "test", "London", "sorry",
)  # fmt: skip
_FILLERS = (
    "hi", "hello", "hey", "thanks", "ok", "okay", "yes", "yeah", "please", "wow", "oh", "um", "it",
    "is", "that", "so", "well", "you",
)  # fmt: skip
_PHRASES = (
    "thank you ",
    "click here to win. ",
    "page not found ",
    "one two three ",
    "all work and no play makes jack a dull boy. ",
    "The committee met on Tuesday to discuss the budget for next year, and agreed to nothing. ",
)
_SENTENCE = "The report was filed on Monday by the clerk, who had read none of it. "
_CHINESE = [chr(code) for code in range(0x4E00, 0x5200)]
_SIZES = (2, 3, 5, 8, 13, 21, 34, 60, 150)


def degenerate_texts(seed: int = 0) -> list[str]:
    chance = random.Random(seed)
    texts = ["help " * 150, "🍐 " * 60, "🍐" * 60]
    for size in _SIZES:
        texts += _repeated(chance, size)
        texts += _symbols(chance, size)
        texts += _machine_made(chance, size)
    return list(dict.fromkeys(texts))


def _drawn(chance: random.Random, items: Sequence[str], count: int, between: str = " ") -> str:
    return between.join(chance.choices(items, k=count))


def _repeated(chance: random.Random, size: int) -> list[str]:
    run = f"{chance.choice(_WORDS)} " * size
    return [
        *(f"{word} " * size for word in chance.sample(_WORDS, 3)),
        chance.choice(_PHRASES) * max(2, size // 5),
        _SENTENCE + run,
        run + _SENTENCE,
        _drawn(chance, chance.sample(_WORDS, 4), size),
        _drawn(chance, _FILLERS, size),
        "n" + "o" * size,
        chance.choice(".-=!*_?,#") * size,
        chance.choice("🍐😂🔥❤👍") * size,
    ]


def _symbols(chance: random.Random, size: int) -> list[str]:
    return [
        _drawn(chance, string.digits, size),
        _drawn(chance, string.digits, size, ""),
        _drawn(chance, "01", size),
        _drawn(chance, "ACGT", size),
        " ".join(_drawn(chance, "ACGT", 10, "") for _ in range(size // 4 + 1)),
        _drawn(chance, "ACDEFGHIKLMNPQRSTVWY", min(size, 90), ""),
        _drawn(chance, string.punctuation, size, ""),
        _drawn(chance, ".,!?", size),
        _drawn(chance, "🍐😂🔥❤👍🎉", size),
        _drawn(chance, "…•«»§¶†°±×÷→★♥", size),
        _drawn(chance, string.ascii_lowercase, size),
        _drawn(chance, _CHINESE, size, ""),
        _drawn(chance, ".-", size),
    ]


def _machine_made(chance: random.Random, size: int) -> list[str]:
    few = range(size // 8 + 1)
    return [
        " ".join(str(number) for number in range(size)),
        ", ".join(f"{chance.random():.3f}" for _ in few),
        " ".join(str(uuid.UUID(int=chance.getrandbits(128))) for _ in range(size // 30 + 1)),
        base64.b64encode(chance.randbytes(size)).decode(),
        chance.randbytes(size // 2).hex(" "),
        " ".join(f"2031-04-{chance.randint(10, 30)}T11:{chance.randint(10, 59)}Z" for _ in few),
        " ".join(f"/usr/lib/{chance.choice(_WORDS)}.so.{chance.randint(0, 9)}" for _ in few),
        " ".join(f"{word}@example.org" for word in chance.choices(_WORDS, k=len(few))),
        _drawn(chance, ["<br>", "<p>", "</p>", "&nbsp;", "<td>"], size // 3 + 1, ""),
        "| --- " * len(few) + "|",
        "[" * size + "]" * size,
    ]
