"""Settle which tokens are scored, and with what history."""

from dataclasses import replace

from tokenmill.core.text.special import Special
from tokenmill.errors import RequestError
from tokenmill.options import flag
from tokenmill.tasks.perplexity import PerplexityOptions
from tokenmill.tasks.perplexity.settings import ScoreSettings
from tokenmill.tasks.resolve import FROM_CONTEXT_LENGTH, FROM_DEFAULT, Resolved, Resolver

_PARSING_PROTOCOLS = ("hf", "lm-eval")  # their originals read control tokens in the text
_USUAL_CONTEXTS = {"document": 2048, "llama.cpp": 512}  # the others use the model's


class PerplexityResolver(Resolver):
    options: PerplexityOptions

    def resolve(self) -> Resolved:
        options = self.options
        protocol = options.protocol or "document"
        text = self.text()
        # llama.cpp starts each window with BOS.
        self.refuse_unused_text_options(
            uses_bos=protocol == "llama.cpp", spells_ids=bool(options.per_token)
        )
        self._check_head()
        if options.parse_special is False and protocol in _PARSING_PROTOCOLS:
            raise RequestError(
                f"The {protocol} protocol always reads control tokens in the text; leave out "
                "--no-parse-special, or use --protocol document."
            )
        context = self._context(protocol)
        settings = ScoreSettings(
            protocol=protocol,
            context=context,
            stride=self.pick("stride", (context, "the context")),
            chunks=options.chunks,
            per_token=bool(options.per_token),
            chat_turns=options.chat_turns or "all",
        )
        _check_windows(settings, text.special)
        self._check_rows(settings)
        text = replace(
            text,
            special=replace(text.special, add_eos=False),
            parse_special=text.parse_special or protocol in _PARSING_PROTOCOLS,
        )
        return Resolved(text, settings, self.origins)

    def _check_head(self) -> None:
        transformer = self.model.transformer
        if transformer.output is not None:
            return
        cause = "has no language-model head"
        if not transformer.causal:
            cause = f"is an encoder ({transformer.architecture})"
        raise RequestError(
            f"{self.model.label} {cause}, so it has no perplexity; use a language model, or "
            "tokenmill embed."
        )

    def _context(self, protocol: str) -> int:
        longest = self.model.transformer.context_length
        usual = _USUAL_CONTEXTS.get(protocol, longest)
        if usual < longest:
            context = self.pick("context", (usual, FROM_DEFAULT))
        else:
            context = self.pick("context", (longest, FROM_CONTEXT_LENGTH))
        self.check_within_context("context", context)
        return context

    def _check_rows(self, settings: ScoreSettings) -> None:
        """Refuse options about rows that the protocol or the input would ignore."""
        options = self.options
        only_for_documents = ["prompt_column", "chat_turns"]
        if settings.joined:
            only_for_documents += ["group_by", "keep"]
        for name in only_for_documents:
            if getattr(options, name) and settings.protocol != "document":
                raise RequestError(f"{flag(name)} needs --protocol document.")
        reads_chats = options.input_type == "chat"
        if reads_chats and (settings.joined or options.prompt_column):
            raise RequestError(
                "Chat rows are scored one by one and whole; use --chat-turns assistant to leave "
                "out the prompts."
            )
        if settings.chat_turns == "assistant" and not reads_chats:
            raise RequestError(
                "--chat-turns needs a column of chat messages; for text, use --prompt-column."
            )


def _check_windows(settings: ScoreSettings, special: Special) -> None:
    protocol = settings.protocol
    context = settings.context
    if settings.stride > context:
        raise RequestError(
            f"--stride {settings.stride} would skip tokens; use at most the context, {context}."
        )
    if settings.stride != context and protocol in ("llama.cpp", "lm-eval"):
        raise RequestError(
            f"The {protocol} protocol has no --stride; use --protocol hf or document."
        )
    shortest = 3 if protocol == "llama.cpp" else 2
    if context < shortest:
        raise RequestError(
            f"A context of {context} leaves the {protocol} protocol nothing to score."
        )
    if settings.chunks and not settings.joined:
        raise RequestError("--chunks needs --protocol llama.cpp or hf; for rows, use --limit.")
    if protocol == "lm-eval" and special.bos is None and special.eos is None:
        raise RequestError(
            "The lm-eval protocol starts with BOS or EOS, and the model names neither."
        )
