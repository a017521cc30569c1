"""What tasks share in settling their settings from the options and the model."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import tokenizers

from tokenmill.core.backends import BACKENDS, GPU
from tokenmill.core.backends.cuda.devices import require_gpu
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.text.special import Special, special_from_gguf, special_from_pipeline
from tokenmill.core.text.tokenizer import TextSettings
from tokenmill.errors import RequestError
from tokenmill.options import Options, flag
from tokenmill.tasks.settings import Settings

T = TypeVar("T")
_POOLING_TYPES = {1: "mean", 2: "cls", 3: "last", 4: "rank"}

# Where a setting came from.
FROM_PIPELINE = "the model's pipeline"
FROM_FILE = "the model's file"
FROM_CONTEXT_LENGTH = "the model's context length"
FROM_DEFAULT = "the default"


class Resolved(NamedTuple):
    text: TextSettings
    settings: Settings
    origins: dict[str, str]  # where each setting came from


def gives_ids(options: Options) -> bool:
    """Whether token ids come from the input or the user's function, and not from a vocabulary."""
    return callable(options.tokenizer) or options.input_type == "ids"


def refuse_missing_device(device: str | None) -> None:
    if device is not None and device not in BACKENDS:
        raise RequestError(
            f"This version has no back end for --device {device}; use {' or '.join(BACKENDS)}."
        )


def require_device(device: str | None) -> None:
    """Refuse a device that this process cannot compute on."""
    refuse_missing_device(device)
    if device == GPU:
        require_gpu()


def stored_pooling(model: ModelFile) -> str | None:
    pooling_type = model.file.get(f"{model.transformer.architecture}.pooling_type", int)
    return model.file.get("tokenmill.pooling", str) or _POOLING_TYPES.get(pooling_type)


class Resolver:
    """Settles one setting at a time, and stops whatever would be quietly wrong."""

    def __init__(self, model: ModelFile, options: Options) -> None:
        refuse_missing_device(options.device)
        self.model = model
        self.file = model.file
        self.options = options
        self.origins: dict[str, str] = {}
        # Our converter copies the original's behaviour, so whatever it says is certain.
        self.is_faithful = bool(self.file.get("tokenmill.converted", bool))

    def pick(self, name: str, *candidates: tuple[T | None, str]) -> T:
        """The option if it was given, or else the first candidate that has a value."""
        given = (getattr(self.options, name), flag(name))
        for value, origin in (given, *candidates):
            if value is not None:
                self.origins[name] = origin
                return value
        return None  # type: ignore[return-value]

    def stored(self, name: str, kind: type) -> Any:
        """A setting of the original model's pipeline."""
        return self.file.get(f"tokenmill.{name}", kind)

    def text(self) -> TextSettings:
        special = special_from_gguf(self.file)
        origin = FROM_FILE
        replacement = self.options.tokenizer
        if isinstance(replacement, str):
            replacement, pipeline = _read_tokenizer(replacement)
            own = special_from_pipeline(pipeline, special.bos, special.eos)
            if own.add_bos or own.add_eos:
                takes_segments = self.file.get("tokenmill.pair_segments", bool, True)
                special = replace(own, pair_segments=own.pair_segments and takes_segments)
                origin = "--tokenizer"
        special = replace(
            special,
            add_bos=self.pick("add_bos", (special.add_bos, origin)),
            add_eos=self.pick("add_eos", (special.add_eos, origin)),
        )
        for token, added in ((special.bos, special.add_bos), (special.eos, special.add_eos)):
            if added and (token or 0) >= self.model.vocabulary_size:
                raise RequestError(
                    f"The start or end token, {token}, is outside the model's vocabulary."
                )
        ids_in_text = self.options.input_type == "ids"
        return TextSettings(special, bool(self.options.parse_special), ids_in_text, replacement)

    def refuse_unused_text_options(self, uses_bos: bool = False, spells_ids: bool = False) -> None:
        """Token ids are used as they are given, and so are those of a tokenizer function."""
        options = self.options
        if not gives_ids(options):
            return
        unused = ["add_eos", "parse_special"]
        if not uses_bos:
            unused.append("add_bos")
        spells_with_it = isinstance(options.tokenizer, str) and (spells_ids or options.report)
        if options.input_type == "ids" and not spells_with_it:
            unused.append("tokenizer")
        given = "token ids" if options.input_type == "ids" else "a tokenizer function's ids"
        for name in unused:
            if getattr(options, name):
                raise RequestError(
                    f"{flag(name)} does not apply to {given}, which are used as they are; "
                    "leave it out."
                )

    def check_within_context(self, name: str, tokens: int) -> None:
        most = self.model.transformer.context_length
        if not 1 <= tokens <= most:
            raise RequestError(
                f"{flag(name)} {tokens:,} is past the model's limit of {most:,} tokens."
            )

    def max_tokens(self) -> int:
        tokens: int = self.pick(
            "max_tokens",
            (self.stored("max_tokens", int), FROM_PIPELINE),
            (self.model.transformer.context_length, FROM_CONTEXT_LENGTH),
        )
        self.check_within_context("max_tokens", tokens)
        return tokens

    def refuse_unseen_files(self) -> None:
        if self.model.folder:
            self.model.folder.refuse_unseen()

    def refuse_left_truncation(self, mend: str) -> None:
        side = self.stored("truncation_side", str)
        if side:
            raise RequestError(
                f"{self.model.label} cuts long rows on the {side} (its truncation_side), which is "
                f"not implemented; {mend}."
            )

    def check_pooled_token(self, pooling: str, special: Special) -> None:
        """CLS and last-token pooling read a token that the model has to add."""
        if gives_ids(self.options):
            return
        if self.is_faithful and pooling == stored_pooling(self.model):
            return
        if pooling == "cls" and not special.add_bos and self.options.add_bos is None:
            raise RequestError(
                "CLS pooling reads the start token, which this model does not add; pass "
                "--add-bos or --no-add-bos."
            )
        if pooling == "last" and not special.add_eos and self.options.add_eos is None:
            raise RequestError(
                "Last-token pooling usually reads an end token, which this model does not add; "
                "pass --add-eos or --no-add-eos."
            )


def _read_tokenizer(path: str) -> tuple[str, tokenizers.Tokenizer]:
    try:
        source = Path(path).expanduser().read_text("utf-8-sig")
        return source, tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # the library raises nothing narrower
        raise RequestError(f"Cannot read the tokenizer {path}: {error}.") from None
