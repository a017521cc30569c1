"""OpenAI's completions, for scoring only: the log-probability of each token of a prompt."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from tokenmill.core.inference.scoring import measure_windows
from tokenmill.core.models.batch import Batch
from tokenmill.core.models.ops import Ops
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.ragged import Ragged
from tokenmill.errors import NOT_FINITE, RowError
from tokenmill.server.endpoint import Body, Call, Endpoint
from tokenmill.server.errors import HttpError
from tokenmill.server.routes.fields import Inputs, ModelName
from tokenmill.server.service import cost_of_row, estimate_tokens
from tokenmill.server.workload import as_rows, refuse_failed_rows
from tokenmill.tasks.base import Task

_MOST_TOKENS = 1 << 18  # in a request. Each takes about a hundred bytes of the reply.
_LOGPROB, _TOP_TOKEN, _TOP_LOGPROB = range(3)
_UNUSED = Meta(description="Not used: nothing is sampled.")


class CompletionsRequest(Body, kw_only=True):
    prompt: Inputs
    model: ModelName | None = None
    echo: Annotated[bool, Meta(description="Must be true.")] = False
    logprobs: Annotated[int, Meta(description="Top tokens at each position: 0 or 1.")] | None = None
    max_tokens: Annotated[int, Meta(description="0, or 1 for the top next token.")] | None = None
    temperature: Annotated[float, Meta(description="0, if max_tokens is 1.")] | None = None
    n: int | None = None
    stream: bool | None = None
    stop: Annotated[Any, _UNUSED] = None
    seed: Annotated[Any, _UNUSED] = None
    top_p: Annotated[Any, _UNUSED] = None
    user: Annotated[Any, _UNUSED] = None


class Logprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]  # nothing predicts the first token
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class Choice(Struct):
    index: int
    text: str
    logprobs: Logprobs
    finish_reason: str = "length"


class CompletionUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class CompletionsReply(Struct, tag_field="object", tag="text_completion"):
    id: str
    created: int
    model: str
    choices: list[Choice]
    usage: CompletionUsage


async def complete(call: Call) -> CompletionsReply:
    body: CompletionsRequest = call.body
    _refuse_generation(body)
    service = call.service
    model = service.models.find(body.model, "perplexity")
    values, _ = as_rows(body.prompt, "prompt")
    service.models.check_count(len(values), "prompt")
    context = model.base.settings.window_tokens
    tokens = [cost_of_row(estimate_tokens(value), context) for value in values]
    if sum(tokens) > _MOST_TOKENS:
        message = f"The prompts have over {_MOST_TOKENS:,} tokens; send fewer at a time."
        raise HttpError(422, message, "prompt")

    prompts = [Prompt(value, body.max_tokens == 1, body.logprobs == 1) for value in values]
    service.queue.admit(sum(tokens))
    slices = await service.queue.run(_ScorePrompts(model.base), prompts, tokens)
    scored = [result for results in slices for result in results]
    refuse_failed_rows([result if isinstance(result, RowError) else None for result in scored])

    choices = [Choice(index, "".join(own.tokens), own) for index, own in enumerate(scored)]
    total = sum(len(own.tokens) for own in scored)
    added = len(scored) if body.max_tokens else 0
    call.count(model, total - added)
    usage = CompletionUsage(total - added, added, total)
    name = body.model or model.name
    return CompletionsReply(f"cmpl-{uuid.uuid4().hex}", int(time.time()), name, choices, usage)


def _refuse_generation(body: CompletionsRequest) -> None:
    samples = body.max_tokens == 1 and bool(body.temperature)
    scores = body.echo and body.logprobs is not None and body.max_tokens in (0, 1)
    if not scores or samples or body.stream or body.n not in (None, 1):
        raise HttpError(
            400,
            "This server scores text and does not generate it; send echo: true, logprobs: 1, "
            "temperature: 0 and max_tokens: 0 or 1, without stream or n.",
            code="generation_not_supported",
        )
    if body.logprobs not in (0, 1):
        raise HttpError(422, "Only the top token is found; set logprobs to 0 or 1.", "logprobs")


async def refuse_chat(call: Call) -> None:
    message = "This server does not generate text; to score a chat, post it to /v1/perplexity."
    raise HttpError(400, message, code="generation_not_supported")


class Prompt(NamedTuple):
    value: str | list[int]
    with_next: bool  # whether the most likely next token follows it in the reply
    with_top: bool


@dataclass(frozen=True)
class _ScorePrompts:
    """The queue's step. Ids are scored as they are, and a text gets BOS if the model adds it."""

    task: Task

    def __call__(self, prompts: list[Prompt]) -> list[Logprobs | RowError]:
        results: dict[int, Logprobs | RowError] = {}
        windows = {}
        for index, prompt in enumerate(prompts):
            try:
                windows[index] = self._window(prompt)
            except RowError as error:
                results[index] = error
        measures = self._measure_each(list(windows.values()))
        for index, own in zip(windows, measures, strict=True):
            if np.isfinite(own).all():
                results[index] = self._logprobs(prompts[index], windows[index], own)
            else:
                results[index] = RowError(NOT_FINITE)
        return [results[index] for index in range(len(prompts))]

    def _window(self, prompt: Prompt) -> np.ndarray:
        """The prompt's ids, and any id as a stand-in for the next token."""
        context = self.task.settings.window_tokens
        tokenized = self.task.tokenizer.tokenize([prompt.value], limit=context + 2)[0]
        if isinstance(tokenized, RowError):
            raise tokenized
        ids = tokenized.framed.ids()
        if len(ids) == 0:
            raise RowError("it has no tokens")
        if prompt.with_next:
            ids = np.append(ids, ids[-1])
        if len(ids) - 1 > context:  # the last is only predicted
            raise RowError(f"it is longer than the server's --context of {context:,} tokens")
        return ids

    def _measure_each(self, windows: list[np.ndarray]) -> list[np.ndarray]:
        """[token after the first, measure] for each window."""
        scored = Ragged.of([ids for ids in windows if len(ids) > 1])
        measures = np.zeros((0, 3))
        if len(scored):
            measures = measure_windows(self.task.backend, scored, scored.lengths - 1, _measure)
        return Ragged.with_lengths(measures, [len(ids) - 1 for ids in windows]).rows()

    def _logprobs(self, prompt: Prompt, window: np.ndarray, measures: np.ndarray) -> Logprobs:
        ids = window.copy()
        logprobs = measures[:, _LOGPROB].tolist()
        top_ids = measures[:, _TOP_TOKEN].astype(int)
        top_logprobs = measures[:, _TOP_LOGPROB].tolist()
        if prompt.with_next:
            ids[-1] = top_ids[-1]
            logprobs[-1] = top_logprobs[-1]
        tokenizer = self.task.tokenizer
        tokens = tokenizer.spell(ids)

        tops: list[dict[str, float] | None] = [None]
        for position, token in enumerate(tokens[1:]):
            top = {token: logprobs[position]}
            if prompt.with_top and top_ids[position] != ids[position + 1]:
                spelling = tokenizer.spell(top_ids[position : position + 1])[0]
                top[spelling] = top_logprobs[position]
            tops.append(top)
        offsets = list(accumulate(map(len, tokens[:-1]), initial=0))
        return Logprobs(tokens, [None, *logprobs], tops, offsets)


def _measure(
    ops: Ops[Any], models: Sequence[Transformer], batch: Batch, targets: np.ndarray
) -> np.ndarray:
    """[token, measure]. A target that is the top token has exactly the top log-probability."""
    model = models[0]
    hidden = ops.copy(model.forward(ops, batch))
    logprobs = -ops.nll(hidden, model.language_head, targets)
    top_ids, leads = ops.top_tokens(hidden, model.language_head, targets).T
    return np.stack([logprobs, top_ids, logprobs + leads], axis=1)


ENDPOINTS = [
    Endpoint(
        "POST",
        "/v1/completions",
        "Score each token of a prompt (OpenAI, with echo and logprobs).",
        complete,
        body=CompletionsRequest,
        reply=CompletionsReply,
        stops_when_left=True,
    ),
    Endpoint("POST", "/v1/chat/completions", "Always refused: nothing is generated.", refuse_chat),
]
