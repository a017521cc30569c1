"""Find the assistant's turns in a rendered chat.

The chat is rendered again with marks in the assistant's words and in the names of the tools that
it calls. Where the marks come out, less their own length, are places in the real text.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tokenmill.core.text.controls import control_mark
from tokenmill.core.text.messages import ASSISTANT_ROLES, Chat, Message
from tokenmill.errors import RowError

Span = tuple[int, int]
Render = Callable[[Chat, bool], str]  # the second argument asks for a generation prompt
_WORDS = re.compile(r"\S(.*\S)?", re.DOTALL)
_NOT_FOUND = "the chat template rewrites the assistant's turns, so they cannot be found"


class _Edges(NamedTuple):
    """What a template writes around one of the assistant's turns."""

    opener: str  # a control token
    header: str  # what follows it, such as the role's name
    closer: str  # a control token


class TurnFinder:
    def __init__(self, render: Render, secret: str) -> None:
        self._render = render
        self._secret = secret
        self._mark_pattern = re.compile(self._mark(r"(start|end|firstcall|lastcall)", r"(\d+)"))
        self._control_pattern = re.compile(control_mark(secret, r"\d+"))

    def find(self, chat: Chat, text: str) -> list[Span]:
        """Each turn, up to the control token that ends it. Spans may overlap."""
        marked = [self._marked(message, index) for index, message in enumerate(chat.messages)]
        marks = self._places(chat._replace(messages=marked), text)
        spans = []
        start = None
        # Places inside each turn that must be found by its edges, by message and then by mark.
        inside: dict[int, dict[str, int]] = defaultdict(dict)
        for name, index, place in marks:
            if name == "start":
                start = place
            elif name == "end" and start is not None:
                spans.append((start, place))
                start = None
            else:  # a call, or words whose start the template cut off with their reasoning
                inside[index].setdefault(name, place)  # a tool may be named again, with its reply
        if start is not None:
            raise RowError(_NOT_FOUND)

        edges: dict[str, _Edges] = {}  # by the role that speaks before, on which they can depend
        previous_end = 0
        for index, places in inside.items():
            role = chat.messages[index - 1]["role"]
            if role not in edges:
                edges[role] = self._edges(chat, index)
            spans.append(_span_around(text, sorted(places.values()), edges[role], previous_end))
            previous_end = spans[-1][1]
        if inside:
            self._refuse_other_speakers(chat, text, spans)
        return spans

    def _refuse_other_speakers(self, chat: Chat, text: str, spans: list[Span]) -> None:
        """Edges are learnt from one turn, and an unusual template may not keep to them."""
        marked = [dict(message) for message in chat.messages]
        for index, message in enumerate(marked):
            if message["role"] not in ASSISTANT_ROLES and isinstance(message.get("content"), str):
                message["content"] = self._bracketed(message["content"], index)
        for _, _, place in self._places(chat._replace(messages=marked), text):
            if any(start < place < end for start, end in spans):
                raise RowError(_NOT_FOUND)

    def _mark(self, name: str, index: int | str) -> str:
        return f"~{self._secret}{name}{index}~"

    def _marked(self, message: Message, index: int) -> Message:
        if message["role"] not in ASSISTANT_ROLES:
            return message
        marked = dict(message)
        content = message.get("content")
        if isinstance(content, str):
            marked["content"] = self._bracketed(content, index)
        elif content:
            marked["content"] = [
                part | {"text": self._bracketed(part["text"], index)} for part in content
            ]
        calls = message.get("tool_calls")
        if calls and isinstance(calls, list):
            calls = list(calls)
            calls[0] = _marked_call(calls[0], self._mark("firstcall", index))
            calls[-1] = _marked_call(calls[-1], self._mark("lastcall", index))
            marked["tool_calls"] = calls
        return marked

    def _bracketed(self, text: str, index: int) -> str:
        """White space stays outside the marks, where a template can still trim it."""
        start = self._mark("start", index)
        end = self._mark("end", index)
        return _WORDS.sub(lambda match: start + match[0] + end, text, count=1)

    def _places(self, marked: Chat, text: str) -> list[tuple[str, int, int]]:
        """Each mark's name, its message's index, and its place in `text`."""
        marked_text = self._render(marked, False)
        if self._mark_pattern.sub("", marked_text) != text:
            raise RowError(_NOT_FOUND)
        places = []
        marks_length = 0
        for mark in self._mark_pattern.finditer(marked_text):
            places.append((mark[1], int(mark[2]), mark.start() - marks_length))
            marks_length += len(mark[0])
        return places

    def _edges(self, chat: Chat, index: int) -> _Edges:
        """Learn them from the chat as it stood before and after its message `index`."""
        before = chat._replace(messages=chat.messages[:index])
        through = chat._replace(messages=chat.messages[: index + 1])
        prompt = self._render(before, True)
        # Some templates end a whole chat with one more token, which no turn inside it has.
        turn = _common_start(self._render(through, False), self._render(through, True))
        opening = _common_start(prompt, turn)
        openers = list(self._control_pattern.finditer(opening))
        if not openers:
            raise RowError(_NOT_FOUND)
        opener = openers[-1]
        closers = self._control_pattern.findall(turn, opener.end())
        if not closers:
            raise RowError(_NOT_FOUND)
        return _Edges(opener=opener[0], header=opening[opener.end() :], closer=closers[-1])


def _marked_call(call: Any, mark: str) -> Any:
    if not isinstance(call, Mapping):
        return call
    if "function" in call:
        return {**call, "function": _marked_call(call["function"], mark)}
    if isinstance(call.get("name"), str):
        return {**call, "name": mark + call["name"]}
    return call


def _span_around(text: str, places: list[int], edges: _Edges, previous_end: int) -> Span:
    opener = text.rfind(edges.opener, previous_end, places[0])
    end = text.find(edges.closer, places[-1])
    if opener < 0 or end < 0:
        raise RowError(_NOT_FOUND)
    start = opener + len(edges.opener)
    header = _common_start(edges.header, text[start : places[0]])
    return start + len(header), end


def _common_start(a: str, b: str) -> str:
    return os.path.commonprefix([a, b])  # noqa: RUF071, since these are not paths
