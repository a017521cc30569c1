"""Text to tokens and back, in the formats of TEI and of lm-evaluation-harness."""

from itertools import accumulate
from typing import Annotated

from msgspec import Meta, Struct

from tokenmill.core.text.tokenizer import Tokenizer
from tokenmill.server.endpoint import Body, Call, Endpoint
from tokenmill.server.errors import HttpError, tei_error
from tokenmill.server.models import ServedModel, ServedModels
from tokenmill.server.routes.fields import ModelName, TokenId
from tokenmill.server.service import estimate_tokens
from tokenmill.tasks.embed.settings import EmbedSettings

_MOST_TEI_CHARACTERS = 1 << 20  # each token takes about sixty bytes of the reply
_MOST_PROMPT_CHARACTERS = 1 << 23
_MOST_TOKENS = 1 << 18


class TokenizeRequest(Body, kw_only=True):
    inputs: Annotated[str | list[str] | None, Meta(description="Texts, for TEI's reply.")] = None
    prompt: Annotated[
        str | None, Meta(description="A text that may spell control tokens, for only its ids.")
    ] = None
    model: ModelName | None = None
    add_special_tokens: bool = True
    prompt_name: Annotated[str | None, Meta(description="As for /embed.")] = None


class Token(Struct):
    id: int
    text: str
    special: bool
    start: int | None = None  # in bytes of the prompt and the text
    stop: int | None = None


class TokenIds(Struct):
    tokens: list[int]
    count: int


class DetokenizeRequest(Body, kw_only=True):
    tokens: Annotated[list[TokenId], Meta(max_length=_MOST_TOKENS)]
    model: ModelName | None = None


class Detokenized(Struct):
    prompt: str


class TokenizerInfo(Struct):
    bos_token: str | None
    eos_token: str | None
    chat_template: str | None


async def tokenize(call: Call) -> list[list[Token]] | TokenIds:
    body: TokenizeRequest = call.body
    models = call.service.models
    queue = call.service.queue
    if body.prompt is not None and body.inputs is None and body.prompt_name is None:
        text = body.prompt
        _check_length([text], _MOST_PROMPT_CHARACTERS)
        tokenizer = _harness_model(models, body.model).base.tokenizer
        tokens = estimate_tokens(text)
        queue.admit(tokens)
        return await queue.call(
            lambda: _token_ids(tokenizer, text, body.add_special_tokens), tokens
        )
    if body.inputs is None or body.prompt is not None:
        raise HttpError(422, "Send either inputs, or prompt without prompt_name.")

    model = models.find(body.model) if body.model else models.all[0]
    texts = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    models.check_count(len(texts), "inputs")
    _check_length(texts, _MOST_TEI_CHARACTERS)
    prompt = _prompt(model, body.prompt_name)

    def tokenize_all() -> list[list[Token]]:
        tokenizer = model.base.tokenizer
        return [_tokens(tokenizer, prompt, text, body.add_special_tokens) for text in texts]

    tokens = sum(map(estimate_tokens, texts))
    queue.admit(tokens)
    return await queue.call(tokenize_all, tokens)


def _harness_model(models: ServedModels, name: str | None) -> ServedModel:
    """The harness names no model on these routes, and can only mean a language model."""
    has_language_model = any(model.task_name == "perplexity" for model in models.all)
    return models.find(name, "perplexity" if has_language_model and not name else None)


def _check_length(texts: list[str], most: int) -> None:
    if sum(map(len, texts)) > most:
        raise HttpError(422, f"That is over {most:,} characters; tokenize less at a time.")


def _prompt(model: ServedModel, name: str | None) -> str:
    if name and model.task_name != "embed":
        raise HttpError(422, f"{model.name} does not embed, so it has no prompts.", "prompt_name")
    settings = model.task(**model.prompt_options(name)).settings
    return settings.prompt if isinstance(settings, EmbedSettings) else ""


def _token_ids(tokenizer: Tokenizer, text: str, with_edges: bool) -> TokenIds:
    """Control tokens are read, as transformers reads them. The harness finds EOS's id that way."""
    ids = tokenizer.splitter.split([tokenizer.splitter.mark_controls(text)]).values
    if with_edges:
        ids = tokenizer.special.frame(ids).ids()
    return TokenIds(ids.tolist(), len(ids))


def _tokens(tokenizer: Tokenizer, prompt: str, text: str, with_edges: bool) -> list[Token]:
    splitter = tokenizer.splitter
    whole = prompt + text
    byte_offsets = list(accumulate((len(character.encode()) for character in whole), initial=0))
    ids, spans, _ = tokenizer.locate(text, prompt)
    tokens = []
    for token, (start, stop) in zip(ids.tolist(), spans.tolist(), strict=True):
        is_control = splitter.is_control(token)
        own = whole[start:stop]
        tokens.append(Token(token, own, is_control, byte_offsets[start], byte_offsets[stop]))
    if not with_edges:
        return tokens
    framed = tokenizer.special.frame(ids)
    opening = [Token(token, splitter.piece(token), True) for token in framed.start.tolist()]
    closing = [Token(token, splitter.piece(token), True) for token in framed.end.tolist()]
    return opening + tokens + closing


async def detokenize(call: Call) -> Detokenized:
    body: DetokenizeRequest = call.body
    model = _harness_model(call.service.models, body.model)
    splitter = model.base.tokenizer.splitter
    if any(token >= splitter.size for token in body.tokens):
        raise HttpError(422, f"{model.name} has no token ids from {splitter.size:,} on.", "tokens")
    text = b"".join(map(splitter.spelling, body.tokens)).decode(errors="replace")
    # SentencePiece puts a space before a text's first word.
    adds_space = splitter.spelling(int(splitter.split(["a"]).values[0])).startswith(b" ")
    return Detokenized(text.removeprefix(" ") if adds_space else text)


async def tokenizer_info(call: Call) -> TokenizerInfo:
    model = _harness_model(call.service.models, call.request.query_params.get("model"))
    tokenizer = model.base.tokenizer

    def spelled(token: int | None) -> str | None:
        return None if token is None else tokenizer.splitter.piece(token)

    template = model.file.file.get("tokenizer.chat_template", str)
    return TokenizerInfo(spelled(tokenizer.special.bos), spelled(tokenizer.special.eos), template)


ENDPOINTS = [
    Endpoint(
        "POST",
        "/tokenize",
        "Split texts into tokens (TEI, and lm-evaluation-harness).",
        tokenize,
        body=TokenizeRequest,
        reply=list[list[Token]] | TokenIds,
        errors=tei_error,
        stops_when_left=True,
    ),
    Endpoint(
        "POST",
        "/detokenize",
        "Spell a language model's tokens (lm-evaluation-harness).",
        detokenize,
        body=DetokenizeRequest,
        reply=Detokenized,
    ),
    Endpoint(
        "GET",
        "/tokenizer_info",
        "Show the start and end tokens (lm-evaluation-harness).",
        tokenizer_info,
        reply=TokenizerInfo,
    ),
]
