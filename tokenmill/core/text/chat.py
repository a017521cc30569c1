"""Render chat rows with the model's own template, keeping message content as plain text."""

import json
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.text.messages import ROLES, Chat, read_chat
from tokenmill.core.text.special import Special
from tokenmill.core.text.splitter import Splitter
from tokenmill.core.text.turns import Span, TurnFinder
from tokenmill.errors import RequestError, RowError

_MAX_DEPTH = 64  # of the values in a message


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
        self._sources = {"default": source}
        self._splitter = splitter
        self._parse_special = parse_special
        self._tokens = {
            name: splitter.piece(token)
            for name, token in (("bos_token", special.bos), ("eos_token", special.eos))
            if token is not None
        }
        self._break = f"~{splitter.secret}b~"
        # The start of a control token at the end of a message could be finished by what follows.
        self._starts = {name[:size] for name in splitter.controls for size in range(1, len(name))}
        self._longest_start = max(map(len, self._starts), default=0)
        self._sandboxes: dict[str, _Sandbox] = {}
        self._lock = threading.Lock()

    @staticmethod
    def of_model(
        model: ModelFile, splitter: Splitter, special: Special, parse_special: bool
    ) -> "ChatTemplate":
        source = model.file.get("tokenizer.chat_template", str)
        if source is None:
            raise RequestError(f"{model.label} has no chat template; pass rendered text instead.")
        template = ChatTemplate(source, splitter, special, parse_special)
        if for_tools := model.file.get("tokenizer.chat_template.tool_use", str):
            template._sources["tool_use"] = for_tools
        try:
            named = dict(json.loads(model.file.get("tokenmill.special_tokens", str) or "{}"))
        except (ValueError, TypeError):
            raise RequestError(f"{model.label} is damaged; convert it again.") from None
        template._tokens = named or template._tokens
        template.check()
        return template

    def check(self) -> None:
        """Refuse a template that would exhaust its bounds on every row."""
        try:
            self._render(Chat([{"role": "user", "content": "Hello."}]))
        except _UnboundedError as error:
            raise RequestError(f"{error}; render the chats yourself and pass text.") from None
        except RowError:
            pass  # it may want another shape of conversation

    def render(self, row: Any) -> str:
        """The text for `Splitter.split`, with the template's own control tokens marked."""
        return self._render(self._read(row))

    def render_with_turns(self, row: Any) -> tuple[str, list[Span]]:
        """As `render`, and where each of the assistant's turns lies."""
        chat = self._read(row)
        text = self._render(chat)
        return text, TurnFinder(self._render, self._splitter.secret).find(chat, text)

    @cached_property
    def _reads_parts(self) -> bool:
        """Other templates fail on a list of content parts, drop it, or print it as Python does."""
        part = {"type": "text", "text": "the-text", "unread": "the-rest"}
        messages = [{"role": role, "content": [part]} for role in ("user", "assistant")]
        try:
            text = self._render(Chat(messages))
        except RowError:
            return False
        return text.count("the-text") == len(messages) and "the-rest" not in text

    def _read(self, row: Any) -> Chat:
        chat = read_chat(row, self._reads_parts)
        return Chat(self._protect(chat.messages), self._protect(chat.tools))

    def _protect(self, value: Any, depth: int = 0) -> Any:
        """The same value, with a break in any text that spells a control token."""
        if depth > _MAX_DEPTH:
            raise RowError(f"the chat is nested more than {_MAX_DEPTH} levels deep")
        if isinstance(value, Mapping):
            return {
                self._protect(key): self._protect(item, depth + 1) for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._protect(item, depth + 1) for item in value]
        if not isinstance(value, str) or value in ROLES or self._parse_special:
            return value
        text = self._splitter.control_pattern.sub(lambda m: m[0][0] + self._break + m[0][1:], value)
        core = text.rstrip()
        if any(core[-size:] in self._starts for size in range(1, self._longest_start + 1)):
            return core + self._break + text[len(core) :]
        return text

    def _render(self, chat: Chat, generation_prompt: bool = False) -> str:
        variables = self._tokens | {
            "messages": chat.messages,
            "tools": chat.tools,
            "documents": None,
            "add_generation_prompt": generation_prompt,
        }
        name = "tool_use" if chat.tools is not None and "tool_use" in self._sources else "default"
        with self._lock:
            if name not in self._sandboxes:
                self._sandboxes[name] = _Sandbox(self._sources[name])
            reply = self._sandboxes[name].ask(variables)
            if reply is None:
                del self._sandboxes[name]
                raise _UnboundedError("The model's chat template takes too long")
        if "bounded" in reply:
            raise _UnboundedError(f"The model's chat template failed: {reply['error']}")
        if "error" in reply:
            raise RowError(f"the chat template failed: {reply['error']}")
        return self._splitter.mark_controls(reply["text"]).replace(self._break, "")
