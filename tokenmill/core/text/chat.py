"""Render chat rows with the model's own template, keeping message content as plain text."""

import json
import re
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.core.text.special import Special
from tokenmill.core.text.splitter import Splitter
from tokenmill.errors import RequestError, RowError

Messages = Sequence[Mapping[str, Any]]
# Templates build control tokens from the role, so a role cannot be free text.
ROLES = ("system", "developer", "user", "assistant", "model", "tool", "function", "ipython")


def is_chat(value: object) -> bool:
    return (
        isinstance(value, list | tuple | np.ndarray)
        and len(value) > 0
        and isinstance(value[0], Mapping)
    )


class _UnboundedError(RowError):
    pass


class _Sandbox:
    def __init__(self, source: str) -> None:
        script = Path(__file__).with_name("template_process.py")
        self._process = subprocess.Popen(
            [sys.executable, "-P", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        weakref.finalize(self, _end, self._process)
        print(json.dumps(source), file=self._process.stdin)

    def ask(self, variables: dict[str, Any]) -> dict[str, str] | None:
        assert self._process.stdout
        try:
            print(json.dumps(variables, default=str), file=self._process.stdin, flush=True)
            return dict(json.loads(self._process.stdout.readline()))
        except (BrokenPipeError, ValueError):
            return None


def _end(process: "subprocess.Popen[str]") -> None:
    process.kill()
    process.communicate()


class ChatTemplate:
    def __init__(
        self, source: str, splitter: Splitter, special: Special, parse_special: bool
    ) -> None:
        self._source, self._splitter, self._parse_special = source, splitter, parse_special
        self._edges = {
            name: "" if token is None else splitter.piece(token)
            for name, token in (("bos_token", special.bos), ("eos_token", special.eos))
        }
        self._break, self._open, self._close = (f"~{splitter.secret}{x}~" for x in "boc")
        # The start of a control token at the end of a message could be finished by what follows.
        starts = {name[:size] for name in splitter.controls for size in range(1, len(name))}
        self._starts, self._longest = starts, max(map(len, starts), default=0)
        self._sandbox: _Sandbox | None = None
        self._lock = threading.Lock()

    def check(self) -> None:
        """Refuse a template that would exhaust its bounds on every row."""
        try:
            self.render([{"role": "user", "content": "Hello."}])
        except _UnboundedError as error:
            raise RequestError(f"{error}; render the chats yourself and pass text.") from None
        except RowError:
            pass  # it may want another shape of conversation

    def render(self, messages: Messages, generation_prompt: bool = False) -> str:
        """The text for `Splitter.split`, with the template's own control tokens marked."""
        return self._finish(self._run(self._protected(messages), generation_prompt))

    def render_with_turns(self, messages: Messages) -> tuple[str, list[tuple[int, int]]]:
        """As `render`, and where the content of each of the assistant's messages lies."""
        messages = self._protected(messages)
        bracketed = [
            {
                **m,
                "content": re.sub(
                    r"\S(.*\S)?",
                    lambda x: self._open + x[0] + self._close,
                    m["content"],
                    count=1,
                    flags=re.DOTALL,
                ),
            }
            if m["role"] in ("assistant", "model") and m["content"].strip()
            else m
            for m in messages
        ]
        text, parts = self._finish(self._run(messages)), self._finish(self._run(bracketed))
        turns, start, position = [], 0, 0
        for part in re.split(f"({self._open}|{self._close})", parts):
            if part == self._open:
                start = position
            elif part == self._close:
                turns.append((start, position))
                start = -1
            elif text.startswith(part, position):
                position += len(part)
        if position != len(text) or any(start < 0 for start, _ in turns):
            raise RowError(
                "the chat template rewrites the assistant's turns, so they cannot be found"
            )
        return text, turns

    def _protected(self, messages: Messages) -> list[dict[str, Any]]:
        for message in messages:
            if not isinstance(message, Mapping) or message.get("role") not in ROLES:
                raise RowError(f"each message needs a role out of {', '.join(ROLES)}")
            if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
                raise RowError("a message's content is not text")
        return [{"content": ""} | self._protect(message) for message in messages]

    def _protect(self, value: Any) -> Any:
        if isinstance(value, Mapping):  # Arrow fills absent fields with nulls
            return {
                self._protect(k): v if k == "role" and v in ROLES else self._protect(v)
                for k, v in value.items()
                if v is not None
            }
        if isinstance(value, list | tuple):
            return [self._protect(item) for item in value]
        if not isinstance(value, str) or self._parse_special:
            return value
        text = self._splitter.control_pattern.sub(lambda m: m[0][0] + self._break + m[0][1:], value)
        core = text.rstrip()
        if any(core[-size:] in self._starts for size in range(1, self._longest + 1)):
            return core + self._break + text[len(core) :]
        return text

    def _run(self, messages: Messages, generation_prompt: bool = False) -> str:
        variables = {"messages": messages, "add_generation_prompt": generation_prompt} | self._edges
        with self._lock:
            self._sandbox = self._sandbox or _Sandbox(self._source)
            if (reply := self._sandbox.ask(variables)) is None:
                self._sandbox = None
                raise _UnboundedError("The model's chat template takes too long")
        if "bounded" in reply:
            raise _UnboundedError(f"The model's chat template failed: {reply['error']}")
        if "error" in reply:
            raise RowError(f"the chat template failed: {reply['error']}")
        return reply["text"]

    def _finish(self, text: str) -> str:
        return self._splitter.mark_controls(text).replace(self._break, "")
