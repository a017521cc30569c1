"""Settle a task's settings from the options and the model, and stop what would be quietly wrong."""

from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import tokenizers

from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.text.special import Special, special_from_gguf, special_from_pipeline
from tokenmill.core.text.tokenizer import TextSettings, Tokenizer
from tokenmill.errors import RequestError, RowError
from tokenmill.options import Options, flag
from tokenmill.tasks.rerank.resolve import RankResolver
from tokenmill.tasks.settings import (
    JOINED_PROTOCOLS,
    EmbedSettings,
    ScoreSettings,
    TaskSettings,
)

T = TypeVar("T")
_POOLING_TYPES = {1: "mean", 2: "cls", 3: "last", 4: "rank"}
_PARSING_PROTOCOLS = ("hf", "lm-eval")  # their originals read control tokens in the text
_PIPELINE, _FILE, _DEFAULT = "the model's pipeline", "the model's file", "the default"
_LONGEST_DOCUMENT_CONTEXT, _LLAMA_CPP_CONTEXT = 2048, 512


class Resolver:
    """`origins` says where each setting that has been resolved came from."""

    def __init__(self, model: ModelFile, options: Options, given_ids: bool = False) -> None:
        self.model, self.options, self.file = model, options, model.file
        self.given_ids = given_ids or callable(options.tokenizer) or options.input_type == "ids"
        self.origins: dict[str, str] = {}
        # Our converter copies the original's behaviour, so whatever it says is certain.
        self._faithful = bool(self.file.get("tokenmill.converted", bool))
        if options.device == "cuda":
            raise RequestError("This version has no GPU back end; leave out --device cuda.")

    def pick(self, name: str, *candidates: tuple[T | None, str]) -> T:
        for value, origin in ((getattr(self.options, name), flag(name)), *candidates):
            if value is not None:
                self.origins[name] = origin
                return value
        return None  # type: ignore[return-value]

    def stored(self, name: str, kind: type) -> tuple[Any, str]:
        return self.file.get(f"tokenmill.{name}", kind), _PIPELINE

    def task(self, kind: str) -> tuple[TextSettings, TaskSettings]:
        text = self.text()
        self.refuse_unused_text_options()
        if kind == "perplexity":
            scoring = self.scoring(text.special)
            parse = text.parse_special or scoring.protocol in _PARSING_PROTOCOLS
            return replace(
                text, special=replace(text.special, add_eos=False), parse_special=parse
            ), scoring
        if kind == "embed":
            return text, self.embedding(text)
        return text, RankResolver(self).settings(text)

    def refuse_unused_text_options(self) -> None:
        """Token ids are used as they are given, and so are those of a tokenizer function."""
        options = self.options
        if not self.given_ids:
            return
        unused = ["add_eos", "parse_special"]
        if options.protocol != "llama.cpp":  # which starts each window with BOS
            unused.append("add_bos")
        spells_tokens = isinstance(options.tokenizer, str) and (options.per_token or options.report)
        if options.input_type == "ids" and not spells_tokens:
            unused.append("tokenizer")
        given = "token ids" if options.input_type == "ids" else "a tokenizer function's ids"
        for name in unused:
            if getattr(options, name):
                raise RequestError(
                    f"{flag(name)} does not apply to {given}, which are used as they are; "
                    "leave it out."
                )

    def text(self) -> TextSettings:
        special, replacement, origin = special_from_gguf(self.file), self.options.tokenizer, _FILE
        if isinstance(path := replacement, str):
            try:
                replacement = Path(path).expanduser().read_text("utf-8-sig")
                pipeline = tokenizers.Tokenizer.from_str(replacement)
            except Exception as error:  # the library raises nothing narrower
                raise RequestError(f"Cannot read the tokenizer {path}: {error}.") from None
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
        return TextSettings(
            special, bool(self.options.parse_special), self.options.input_type == "ids", replacement
        )

    def stored_pooling(self) -> str | None:
        stored = self.file.get(f"{self.model.transformer.architecture}.pooling_type", int)
        return self.stored("pooling", str)[0] or _POOLING_TYPES.get(stored)

    def _within_context(self, name: str, value: int) -> int:
        if value > (most := self.model.transformer.context_length) or value < 1:
            raise RequestError(
                f"{flag(name)} {value:,} is past the model's limit of {most:,} tokens."
            )
        return value

    def max_tokens(self) -> int:
        context = (self.model.transformer.context_length, "the model's context length")
        return self._within_context(
            "max_tokens", self.pick("max_tokens", self.stored("max_tokens", int), context)
        )

    def prompts(self) -> dict[str, str]:
        return self.model.prompts

    def _prompt(self) -> str:
        options = self.options
        if options.prompt is not None and options.prompt_name:
            raise RequestError("Give --prompt or --prompt-name, not both.")
        name = self.pick("prompt_name", self.stored("default_prompt_name", str))
        if name and options.prompt is None and name not in self.prompts():
            stored = ", ".join(self.prompts()) or "none"
            raise RequestError(
                f"The model stores no prompt named {name} (it has {stored}); give the text "
                "with --prompt."
            )
        if (options.prompt or options.prompt_name) and options.input_type in ("ids", "chat"):
            raise RequestError(
                f"A prompt cannot be added to {options.input_type} input; put it in the rows."
            )
        named = self.prompts().get(name) if options.input_type not in ("ids", "chat") else None
        return str(self.pick("prompt", (named, f"the model's {name} prompt"), ("", _DEFAULT)))

    def embedding(self, text: TextSettings) -> EmbedSettings:
        model, options = self.model.transformer, self.options
        self.refuse_unseen_files()
        pooling = self.pick(
            "pooling", (self.stored_pooling(), _PIPELINE if self._faithful else _FILE)
        )
        if pooling == "rank" or (pooling is None and model.classifier):
            raise RequestError(
                f"{self.model.label} is a reranker; use tokenmill rerank, or choose --pooling."
            )
        if pooling not in ("cls", "mean", "last", "max", "none"):
            problem = (
                f"uses {pooling} pooling, which is not implemented"
                if pooling
                else "names no pooling"
            )
            raise RequestError(
                f"{self.model.label} {problem}; choose --pooling cls, mean, last, max or none."
            )
        declared = sum(
            f"{model.architecture}.dense_{n}_feat_in" in self.file.metadata for n in (2, 3)
        )
        if len(model.dense) < max(
            declared, 2 * (model.architecture == "gemma-embedding" and not self._faithful)
        ):
            raise RequestError(
                f"{self.model.label} lacks its dense layers; give its hub id or folder, or convert "
                "it with --sentence-transformers-dense-modules."
            )
        self.check_edges(pooling, text.special)
        width = model.vector_width
        normalize, dimensions, cut_from_unit = self._vector_shape(width)
        settings = EmbedSettings(
            pooling=pooling,
            normalize=normalize,
            max_tokens=self.max_tokens(),
            long=options.long or "truncate",
            overlap=options.overlap or 0,
            prompt=self._prompt(),
            pool_prompt=self.stored("pool_prompt", bool)[0] is not False,
            dimensions=dimensions,
            dtype=options.dtype or "float32",
            cut_from_unit=cut_from_unit,
        )
        if settings.long == "truncate":
            self.refuse_left_truncation("choose --long error, chunk or average")
        if not 0 < settings.dimensions <= width:
            raise RequestError(
                f"--dimensions {settings.dimensions} is more than the model's {width}."
            )
        if settings.overlap and settings.long not in ("chunk", "average"):
            raise RequestError("--overlap needs --long chunk or --long average.")
        if pooling == "none" and settings.long == "average":
            raise RequestError("--long average needs a pooling other than none.")
        taken = text.special.add_bos + text.special.add_eos + settings.overlap
        if settings.prompt and not self.given_ids:
            prompt = Tokenizer(self.model, text).tokenize([""], settings.prompt)[0]
            if isinstance(prompt, RowError):
                raise RequestError(f"The prompt cannot be used: {prompt}.")
            taken += len(prompt.framed.body)
        if settings.max_tokens <= taken:
            raise RequestError(
                f"--max-tokens {settings.max_tokens} leaves no room for text after the special "
                f"tokens, prompt and overlap, which take {taken}."
            )
        return settings

    def _vector_shape(self, width: int) -> tuple[bool, int, bool]:
        """Whether vectors have unit length, their width, and whether they are cut from unit ones.

        sentence-transformers cuts to a stored truncate_dim last, and does not normalise again.
        """
        normalize = self.pick("normalize", self.stored("normalize", bool), (True, _DEFAULT))
        stored = self.stored("dimensions", int)[0]
        if stored is not None and stored >= width:
            stored = None
        dimensions = self.pick("dimensions", (stored, _PIPELINE), (width, _FILE))
        if dimensions != stored or not self.stored("normalize", bool)[0]:
            return normalize, dimensions, False
        if self.options.normalize is None and self.options.dimensions is None:
            normalize = False
        return normalize, dimensions, not normalize

    def refuse_unseen_files(self) -> None:
        if self.model.folder:
            self.model.folder.refuse_unseen()

    def refuse_left_truncation(self, mend: str) -> None:
        if side := self.stored("truncation_side", str)[0]:
            raise RequestError(
                f"{self.model.label} cuts long rows on the {side} (its truncation_side), which is "
                f"not implemented; {mend}."
            )

    def check_edges(self, pooling: str, special: Special) -> None:
        if self.given_ids or (self._faithful and pooling == self.stored_pooling()):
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

    def scoring(self, special: Special) -> ScoreSettings:
        model, options = self.model.transformer, self.options
        if model.output is None:
            kind = (
                "has no language-model head"
                if model.causal
                else f"is an encoder ({model.architecture})"
            )
            raise RequestError(
                f"{self.model.label} {kind}, so it has no perplexity; use a language model, or "
                "tokenmill embed."
            )
        protocol = options.protocol or "document"
        if options.parse_special is False and protocol in _PARSING_PROTOCOLS:
            raise RequestError(
                f"The {protocol} protocol always reads control tokens in the text; leave out "
                "--no-parse-special, or use --protocol document."
            )
        usual = {"document": _LONGEST_DOCUMENT_CONTEXT, "llama.cpp": _LLAMA_CPP_CONTEXT}.get(
            protocol, model.context_length
        )
        origin = _DEFAULT if usual < model.context_length else "the model's context length"
        context = self._within_context(
            "context", self.pick("context", (min(usual, model.context_length), origin))
        )
        stride = self.pick("stride", (context, "the context"))
        if stride > context:
            raise RequestError(
                f"--stride {stride} would skip tokens; use at most the context, {context}."
            )
        if stride != context and protocol in ("llama.cpp", "lm-eval"):
            raise RequestError(
                f"The {protocol} protocol has no --stride; use --protocol hf or document."
            )
        if context < (3 if protocol == "llama.cpp" else 2):
            raise RequestError(
                f"A context of {context} leaves the {protocol} protocol nothing to score."
            )
        if options.chunks and protocol not in JOINED_PROTOCOLS:
            raise RequestError("--chunks needs --protocol llama.cpp or hf; for rows, use --limit.")
        if protocol == "lm-eval" and special.bos is None and special.eos is None:
            raise RequestError(
                "The lm-eval protocol starts with BOS or EOS, and the model names neither."
            )
        for name in (
            "prompt_column",
            "chat_turns",
            *(("group_by", "keep") if protocol in JOINED_PROTOCOLS else ()),
        ):
            if getattr(options, name) and protocol != "document":
                raise RequestError(f"{flag(name)} needs --protocol document.")
        return ScoreSettings(
            protocol,
            context,
            stride,
            options.chunks,
            bool(options.per_token),
            options.chat_turns or "all",
        )
