"""Perplexity, with the command's options. Long texts go through the queue a section at a time."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
from msgspec import Meta, Struct

from tokenmill.errors import RequestError
from tokenmill.io.source.kinds import kind_of_value
from tokenmill.server.endpoint import Body, Call, Endpoint, total_tokens
from tokenmill.server.errors import HttpError
from tokenmill.server.models import ServedModels
from tokenmill.server.routes.fields import ModelName, TokenId
from tokenmill.server.service import Service, estimate_tokens, rows_with_seconds
from tokenmill.server.workload import Workload, as_rows, given
from tokenmill.tasks.base import Rows, Task
from tokenmill.tasks.perplexity.settings import ScoreSettings
from tokenmill.tasks.totals import Totals

Positive = Annotated[int, Meta(ge=1)]
Message = dict[str, Any]
_MOST_READS = 1 << 22  # tokens that one request may have the model read
_LEAST_WINDOW_COST = 64  # in tokens, so that a tiny context cannot make millions of windows


class PerplexityRequest(Body, kw_only=True):
    input: Annotated[
        str | list[str | TokenId | Message | list[TokenId | Message]],
        Meta(description="A text, token ids or a chat's messages, or a list of any of those."),
    ]
    model: ModelName | None = None
    prompt: Annotated[
        str | list[str | TokenId | list[TokenId]] | None,
        Meta(description="Score each input as the completion of this, or of its own in a list."),
    ] = None
    protocol: Literal["document", "llama.cpp", "hf", "lm-eval"] | None = None
    context: Positive | None = None
    stride: Positive | None = None
    chunks: Positive | None = None
    chat_turns: Literal["all", "assistant"] | None = None
    per_token: bool | None = None
    add_bos: bool | None = None
    parse_special: bool | None = None


class Score(Struct, omit_defaults=True):
    index: int
    n_tokens: int
    perplexity: float | None
    nll: float
    n_scored: int
    bits_per_byte: float | None
    token_ids: list[int] | None = None
    token_logprobs: list[float] | None = None


class PerplexityReply(Struct, omit_defaults=True, tag_field="object", tag="list"):
    model: str
    data: Annotated[list[Score], Meta(description="By input, or by window if they are joined.")]
    usage: dict[str, int]
    summary: Annotated[Any, Meta(description="The command's figures. Not in a batch.")] = None


def parse_perplexity(body: PerplexityRequest, models: ServedModels) -> Workload:
    model = models.find(body.model, "perplexity")
    values, input_type = as_rows(body.input, "input")
    models.check_count(len(values), "input")
    if input_type == "ids":
        input_type = _kind_of_lists(values)
    prompts = None if body.prompt is None else _prompts(body.prompt, len(values), input_type)
    options = given(
        protocol=body.protocol,
        context=body.context,
        stride=body.stride,
        chunks=body.chunks,
        chat_turns=body.chat_turns,
        per_token=body.per_token,
        add_bos=body.add_bos,
        parse_special=body.parse_special,
        prompt_column="prompt" if prompts else None,
    )
    if body.context or body.protocol:  # the served stride belongs to the served windows
        options.setdefault("stride", None)

    def build_reply(results: pa.Table) -> PerplexityReply:
        columns = [name for name in Score.__struct_fields__ if name in results.column_names]
        rows = results.select(columns).to_pylist()
        data = [Score(index, **row) for index, row in enumerate(rows)]
        usage = {"total_tokens": total_tokens(results)}
        return PerplexityReply(body.model or model.name, data, usage)

    return Workload(model, input_type, options, Rows(values, prompts), build_reply)


def _kind_of_lists(rows: list[list[Any]]) -> str:
    """A request's rows have one kind, as a job's column has."""
    kinds = set(map(kind_of_value, rows))
    if kinds <= {"ids", "empty"}:
        return "ids"
    if kinds == {"chat"}:
        return "chat"
    message = (
        "Every list in input must hold token ids, or every one messages with role and content."
    )
    raise HttpError(422, message, "input")


def _prompts(prompt: str | list[Any], count: int, input_type: str) -> list[Any]:
    prompts, prompt_type = as_rows(prompt, "prompt")
    if prompt_type != input_type:
        raise HttpError(422, "prompt and input must both be text, or both be token ids.", "prompt")
    if len(prompts) == 1:
        return prompts * count
    if len(prompts) != count:
        message = f"There are {len(prompts)} prompts for {count} inputs; send one, or one for each."
        raise HttpError(422, message, "prompt")
    return prompts


def parse_batch_line(body: PerplexityRequest, models: ServedModels) -> Workload:
    """A batch puts the rows of many lines into one job, which must not join them."""
    workload = parse_perplexity(body, models)
    if workload.task.settings.joined:
        raise HttpError(422, "In a batch, protocol must be document or lm-eval.", "protocol")
    return workload


async def score(call: Call) -> PerplexityReply:
    service = call.service
    workload = parse_perplexity(call.body, service.models)
    task = workload.task
    reads = _estimate_reads(task, workload.rows)
    if sum(reads) > _MOST_READS:
        raise HttpError(
            422,
            f"That has the model read about {sum(reads):,} tokens, and a request may have "
            f"{_MOST_READS:,}; send less, raise the stride, or use a batch.",
        )
    service.queue.admit(sum(reads))
    if task.settings.joined:
        results = await _score_joined(service, workload)
    else:
        results = await _score_rows(service, task, workload.rows, reads)
    reply: PerplexityReply = workload.reply(results)
    totals = Totals()
    task.count(results, totals, None)
    reply.summary = task.summarize(totals, None)
    call.count(workload.model, total_tokens(results))
    return reply


def _estimate_reads(task: Task, rows: Rows) -> list[int]:
    """The tokens that the model reads for each row. Past the first window, windows may overlap."""
    settings = task.settings
    assert isinstance(settings, ScoreSettings)
    cost = max(settings.context, _LEAST_WINDOW_COST) / settings.stride
    reads = []
    for value, prompt in rows_with_seconds(rows):
        tokens = estimate_tokens(value) + estimate_tokens(prompt)
        first_window = 0 if settings.joined else min(tokens, settings.context)
        reads.append(first_window + math.ceil(cost * (tokens - first_window)))
    return reads


async def _score_joined(service: Service, workload: Workload) -> pa.Table:
    task = workload.task

    def cut_windows() -> Rows:
        joined = task.join(iter(workload.rows.values))
        table = pa.concat_tables(windows for windows, _ in joined)
        return Rows(table["ids"].to_numpy(), table["n_scored"].to_pylist())

    try:
        windows = await service.queue.call(
            cut_windows, sum(map(estimate_tokens, workload.rows.values))
        )
    except RequestError as error:
        raise HttpError(422, workload.model.for_client(error)) from None
    return await service.compute(task, windows, [len(ids) for ids in windows.values])


async def _score_rows(service: Service, task: Task, rows: Rows, reads: list[int]) -> pa.Table:
    section_tokens = max(service.queue.pass_tokens, task.settings.window_tokens)
    tables = []
    start = 0
    for row, own in enumerate(reads):
        if own <= 2 * section_tokens:
            continue
        if start < row:
            tables.append(await service.compute(task, _some(rows, start, row), reads[start:row]))
        start = row + 1
        count = own // section_tokens
        tables.append(await _score_long_row(service, task, _some(rows, row, start), count))
    if start < len(reads):
        tables.append(await service.compute(task, _some(rows, start, len(reads)), reads[start:]))
    return pa.concat_tables(tables)


def _some(rows: Rows, start: int, stop: int) -> Rows:
    prompts = rows.second_values[start:stop] if rows.second_values else None
    return Rows(rows.values[start:stop], prompts)


async def _score_long_row(service: Service, task: Task, row: Rows, count: int) -> pa.Table:
    queue = service.queue
    tokens = estimate_tokens(row.values[0])
    prepared = await queue.call(lambda: task.prepare(row), tokens)
    step = _RunSections(task, prepared, count)
    slices = await queue.run(step, range(count), [queue.pass_tokens] * count)
    outputs = np.concatenate([section for sections in slices for section in sections])
    finished = row._replace(precomputed={0: outputs})
    return await queue.call(lambda: task.compute(finished), tokens)


@dataclass(frozen=True, eq=False)
class _RunSections:
    task: Task
    prepared: Any
    count: int

    def __call__(self, indices: list[int]) -> list[np.ndarray]:
        return [self.task.run_section(self.prepared, index, self.count) for index in indices]


ENDPOINTS = [
    Endpoint(
        "POST",
        "/v1/perplexity",
        "Score texts, completions or chats with a language model.",
        score,
        body=PerplexityRequest,
        reply=PerplexityReply,
        stops_when_left=True,
        parse=parse_batch_line,
    )
]
