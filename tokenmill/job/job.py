"""A validated job: all that a worker needs to know, and the fingerprint that guards a resume."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tokenmill.core.arithmetic import ARITHMETIC_VERSION, Arithmetic
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.checkpoint.samples import sample_texts
from tokenmill.core.text.tokenizer import TextSettings, Tokenizer
from tokenmill.errors import RequestError
from tokenmill.io.source.corpus import Sizing, digest
from tokenmill.io.source.reading import Reading
from tokenmill.options import DECLARATIONS, Options, flag
from tokenmill.tasks.resolve import Resolver
from tokenmill.tasks.settings import EmbedSettings, RankSettings, ScoreSettings, TaskSettings

_NO_LIMIT = 1 << 60
# One core's nominal speed, in multiplications a second. Constants, so that plans are repeatable.
_SPEEDS = {"exact": 120e9, "high": 300e9, "mixed": 350e9, "fast": 430e9}
_SECONDS_A_TOKEN = 2e-6  # besides its products


@dataclass(frozen=True)
class ModelRef:
    label: str
    source: str  # names the model from any working directory
    paths: tuple[str, ...]
    sha256: str
    size: int
    arithmetic: Arithmetic
    source_sha256: str  # of the folder, if the file was converted from one

    def open(self) -> ModelFile:
        return ModelFile([Path(path) for path in self.paths], self.label)


@dataclass(frozen=True)
class Job:
    task: str
    models: tuple[ModelRef, ...]
    text: TextSettings
    settings: TaskSettings
    reading: Reading
    products_per_token: int  # of all the models together

    @property
    def seconds_per_token(self) -> float:
        return (
            self.products_per_token / _SPEEDS[self.models[0].arithmetic.precision]
            + _SECONDS_A_TOKEN
        )

    @property
    def joined(self) -> bool:
        return isinstance(self.settings, ScoreSettings) and self.settings.joined

    @property
    def chunked(self) -> bool:
        return isinstance(self.settings, EmbedSettings) and self.settings.long == "chunk"

    @property
    def sizing(self) -> Sizing:
        settings = self.settings
        if isinstance(settings, ScoreSettings):
            return Sizing(_NO_LIMIT, _NO_LIMIT if settings.joined else 4 * settings.context)
        whole = isinstance(settings, EmbedSettings) and settings.long in ("chunk", "average")
        return Sizing(_NO_LIMIT if whole else settings.max_tokens, _NO_LIMIT)

    def with_arithmetic(self, chosen: Sequence[Arithmetic]) -> "Job":
        return replace(
            self,
            models=tuple(
                replace(m, arithmetic=a) for m, a in zip(self.models, chosen, strict=True)
            ),
        )

    def fingerprint(self, options: Options) -> dict[str, Any]:
        special = self.text.special
        return {
            "task": self.task,
            "model": [model.sha256 for model in self.models],
            "arithmetic_version": ARITHMETIC_VERSION,
            "device": "cpu",
            "precision": requested_precision(self.task, options),
            "tokenizer": tokenizer_identity(self.text),
            "add_bos": special.add_bos,
            "add_eos": special.add_eos,
            "parse_special": self.text.parse_special,
            "limit": options.limit,
            **self.reading.fingerprint(),
            **self._settings_by_option(),
        }

    def _settings_by_option(self) -> dict[str, Any]:
        settings = asdict(self.settings)
        if isinstance(self.settings, RankSettings):
            settings["rerank_template"] = settings.pop("template")
            settings["rerank_style"] = settings.pop("style")
            del settings["answers"]  # they follow from the model and the style
        settings.pop("cut_from_unit", None)  # from the model, normalize and dimensions
        return settings


def tokenizer_identity(text: TextSettings) -> str | None:
    if callable(function := text.replacement):  # known only by what it does
        try:
            return digest([[int(token) for token in function(sample)] for sample in sample_texts()])
        except Exception as error:
            raise RequestError(
                f"The tokenizer function must turn text into a list of ids, but raised {error!r}."
            ) from error
    return function and hashlib.sha256(function.encode()).hexdigest()


def requested_precision(task: str, options: Options) -> str:
    if options.precision == "auto" and task != "embed":
        return "high"  # the check that `auto` makes is on vectors
    return options.precision or ("auto" if task == "embed" else "high")


def kind_of_work(task: str, models: Sequence[ModelFile], options: Options) -> str:
    """What each model does: under compare, embed or perplexity."""
    if task != "compare":
        return task
    embeds = (
        models[0].transformer.output is None
        or options.pooling
        or Resolver(models[0], options).stored_pooling()
    )
    kind = "embed" if embeds and not options.protocol else "perplexity"
    for name in options.given():
        if kind not in DECLARATIONS[name].tasks and name != "report":
            raise RequestError(
                f"{flag(name)} does not apply to comparing "
                f"{'embedding' if kind == 'embed' else 'language'} models."
            )
    return kind


def make_job(
    task: str, models: Sequence[ModelFile], options: Options, reading: Reading
) -> tuple[Job, dict[str, str]]:
    """The job, at `high` until its arithmetic is chosen, and where its settings came from."""
    kind, options = (
        kind_of_work(task, models, options),
        replace(options, input_type=reading.input_type),
    )
    if reading.input_type != "text" and kind == "rerank":
        raise RequestError("rerank reads two columns of text.")
    resolver = Resolver(models[0], options)
    text, settings = resolver.task(kind)
    if not resolver.given_ids:
        tokenizer = Tokenizer(models[0], text)
        _ = tokenizer.chat if reading.input_type == "chat" else tokenizer.splitter
    if isinstance(settings, ScoreSettings):
        if reading.input_type == "chat" and (settings.joined or reading.second_column):
            raise RequestError(
                "Chat rows are scored one by one and whole; use --chat-turns assistant to leave "
                "out the prompts."
            )
        if settings.chat_turns == "assistant" and reading.input_type != "chat":
            raise RequestError(
                "--chat-turns needs a column of chat messages; for text, use --prompt-column."
            )
    if task == "compare":
        _check_comparable(models, options, text, settings)

    products = 0
    for transformer in (model.transformer for model in models):
        products += transformer.products_per_token + (
            transformer.output.size if transformer.output and kind == "perplexity" else 0
        )
    if isinstance(settings, ScoreSettings):
        products = products * settings.context // settings.stride
    refs = tuple(
        ModelRef(
            m.label,
            os.path.abspath(m.label) if os.path.exists(m.label) else m.label,
            tuple(map(str, m.file.paths)),
            m.sha256,
            m.size,
            Arithmetic("high"),
            m.source_sha256,
        )
        for m in models
    )
    return Job(task, refs, text, settings, reading, products), resolver.origins


def _check_comparable(
    models: Sequence[ModelFile], options: Options, text: TextSettings, settings: TaskSettings
) -> None:
    if len(models) < 2:
        raise RequestError("compare needs a base model and at least one other; give -m twice.")
    if isinstance(settings, EmbedSettings) and (
        settings.pooling == "none" or settings.long == "chunk"
    ):
        raise RequestError("compare needs one vector a row; use another --pooling or --long.")
    base = models[0]
    for other in models[1:]:
        same = other.vocabulary_size == base.vocabulary_size
        if same and options.input_type != "ids" and text.replacement is None:
            same = base.splitter.same_tokens(other.splitter)
        if not same:
            raise RequestError(
                f"{other.label} and {base.label} have different vocabularies, so they cannot be "
                "compared token by token."
            )
        # Each candidate runs with the base's settings, and must be able to.
        if isinstance(settings, ScoreSettings):
            Resolver(other, replace(options, context=settings.context)).task("perplexity")
        elif isinstance(settings, EmbedSettings):
            if other.transformer.vector_width != base.transformer.vector_width:
                raise RequestError(
                    f"{other.label} and {base.label} give vectors of different widths."
                )
            forced: dict[str, Any] = {
                "pooling": settings.pooling,
                "max_tokens": settings.max_tokens,
                "prompt_name": None,
            }
            if not Resolver(other, options).given_ids:
                forced["add_bos"] = text.special.add_bos
                forced["add_eos"] = text.special.add_eos
            Resolver(other, replace(options, **forced)).task("embed")
