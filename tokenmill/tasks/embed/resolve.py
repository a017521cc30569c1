"""Settle how rows become vectors."""

from tokenmill.core.text.tokenizer import TextSettings, Tokenizer
from tokenmill.errors import RequestError, RowError
from tokenmill.tasks.embed import EmbedOptions
from tokenmill.tasks.embed.settings import EmbedSettings
from tokenmill.tasks.resolve import (
    FROM_DEFAULT,
    FROM_FILE,
    FROM_PIPELINE,
    Resolved,
    Resolver,
    gives_ids,
    stored_pooling,
)


class EmbedResolver(Resolver):
    options: EmbedOptions

    def resolve(self) -> Resolved:
        text = self.text()
        self.refuse_unused_text_options()
        self.refuse_unseen_files()
        pooling = self._pooling()
        self._check_dense_layers()
        self.check_pooled_token(pooling, text.special)
        normalize, dimensions, cut_from_unit = self._vector_shape()
        settings = EmbedSettings(
            pooling=pooling,
            normalize=normalize,
            max_tokens=self.max_tokens(),
            long=self.options.long or "truncate",
            overlap=self.options.overlap or 0,
            prompt=self._prompt(),
            pool_prompt=self.stored("pool_prompt", bool) is not False,
            dimensions=dimensions,
            dtype=self.options.dtype or "float32",
            cut_from_unit=cut_from_unit,
        )
        self._check_combination(settings)
        self._check_room(settings, text)
        return Resolved(text, settings, self.origins)

    def _pooling(self) -> str:
        label = self.model.label
        origin = FROM_PIPELINE if self.is_faithful else FROM_FILE
        pooling = self.pick("pooling", (stored_pooling(self.model), origin))
        if pooling == "rank" or (pooling is None and self.model.transformer.classifier):
            raise RequestError(f"{label} is a reranker; use tokenmill rerank, or choose --pooling.")
        mend = "choose --pooling cls, mean, last, max or none"
        if not pooling:
            raise RequestError(f"{label} names no pooling; {mend}.")
        if pooling not in ("cls", "mean", "last", "max", "none"):
            raise RequestError(f"{label} uses {pooling} pooling, which is not implemented; {mend}.")
        return pooling

    def _check_dense_layers(self) -> None:
        transformer = self.model.transformer
        keys = [f"{transformer.architecture}.dense_{number}_feat_in" for number in (2, 3)]
        needed = len(self.file.metadata.keys() & keys)
        if transformer.architecture == "gemma-embedding" and not self.is_faithful:
            needed = 2
        if len(transformer.dense) < needed:
            raise RequestError(
                f"{self.model.label} lacks its dense layers; give its hub id or folder, or convert "
                "it with --sentence-transformers-dense-modules."
            )

    def _vector_shape(self) -> tuple[bool, int, bool]:
        """Whether vectors have unit length, their width, and whether they are cut from unit ones.

        sentence-transformers cuts to a stored truncate_dim last, and does not normalise again.
        """
        width = self.model.transformer.vector_width
        stored_normalize = self.stored("normalize", bool)
        stored_width = self.stored("dimensions", int)
        if stored_width is not None and stored_width >= width:
            stored_width = None
        normalize = self.pick("normalize", (stored_normalize, FROM_PIPELINE), (True, FROM_DEFAULT))
        dimensions = self.pick("dimensions", (stored_width, FROM_PIPELINE), (width, FROM_FILE))
        if dimensions != stored_width or not stored_normalize:
            return normalize, dimensions, False
        if self.options.normalize is None and self.options.dimensions is None:
            normalize = False
        return normalize, dimensions, not normalize

    def _prompt(self) -> str:
        options = self.options
        prompts = self.model.prompts
        if options.prompt is not None and options.prompt_name:
            raise RequestError("Give --prompt or --prompt-name, not both.")
        name = self.pick("prompt_name", (self.stored("default_prompt_name", str), FROM_PIPELINE))
        if name and options.prompt is None and name not in prompts:
            stored = ", ".join(prompts) or "none"
            raise RequestError(
                f"The model stores no prompt named {name} (it has {stored}); give the text "
                "with --prompt."
            )
        named = prompts.get(name)
        if options.input_type in ("ids", "chat"):
            if options.prompt or options.prompt_name:
                raise RequestError(
                    f"A prompt cannot be added to {options.input_type} input; put it in the rows."
                )
            named = None
        return str(self.pick("prompt", (named, f"the model's {name} prompt"), ("", FROM_DEFAULT)))

    def _check_combination(self, settings: EmbedSettings) -> None:
        width = self.model.transformer.vector_width
        if settings.long == "truncate":
            self.refuse_left_truncation("choose --long error, chunk or average")
        if not 0 < settings.dimensions <= width:
            raise RequestError(
                f"--dimensions {settings.dimensions} is more than the model's {width}."
            )
        if settings.overlap and not settings.reads_whole_rows:
            raise RequestError("--overlap needs --long chunk or --long average.")
        if settings.pooling == "none" and settings.long == "average":
            raise RequestError("--long average needs a pooling other than none.")

    def _check_room(self, settings: EmbedSettings, text: TextSettings) -> None:
        special_tokens = [text.special.add_bos, text.special.add_eos].count(True)
        taken = special_tokens + settings.overlap
        if settings.prompt and not gives_ids(self.options):
            prompt = Tokenizer(self.model, text).tokenize([""], settings.prompt)[0]
            if isinstance(prompt, RowError):
                raise RequestError(f"The prompt cannot be used: {prompt}.")
            taken += len(prompt.framed.body)
        if settings.max_tokens <= taken:
            raise RequestError(
                f"--max-tokens {settings.max_tokens} leaves no room for text after the special "
                f"tokens, prompt and overlap, which take {taken}."
            )
