"""Render chat rows with the model's own template, keeping message content as plain text."""

import json
import re
import threading
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from tokenmill.core.text.messages import ROLES, Chat, read_chat
from tokenmill.core.text.model import TextModel
from tokenmill.core.text.sandbox import Sandbox
from tokenmill.core.text.special import Special
from tokenmill.core.text.splitter import Splitter
from tokenmill.core.text.turns import Span, TurnFinder
from tokenmill.errors import RequestError, RowError

_MAX_DEPTH = 64  # of the values in a message


class _UnboundedError(RowError):
    """The template ran past its limits of time, memory or output."""


class ChatTemplate:
    def __init__(
        self, source: str, splitter: Splitter, special: Special, parse_special: bool
    ) -> None:
        self._sources = {"default": source}
        self._splitter = splitter
        self._parse_special = parse_special
        self._tokens: dict[str, str] = {}  # by the names that templates use
        if special.bos is not None:
            self._tokens["bos_token"] = splitter.piece(special.bos)
        if special.eos is not None:
            self._tokens["eos_token"] = splitter.piece(special.eos)
        # This goes inside any text that spells a control token, and comes out after rendering.
        self._break = f"~{splitter.secret}b~"
        # The start of a control token at the end of a message could be finished by what follows.
        self._starts: set[str] = set()
        for name in splitter.controls:
            self._starts.update(name[:size] for size in range(1, len(name)))
        self._longest_start = max(map(len, self._starts), default=0)
        self._sandboxes: dict[str, Sandbox] = {}
        self._lock = threading.Lock()

    @staticmethod
    def of_model(
        model: TextModel, splitter: Splitter, special: Special, parse_special: bool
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
        return self._protect_text(value)

    def _protect_text(self, text: str) -> str:
        text = self._splitter.control_pattern.sub(self._broken, text)
        stripped = text.rstrip()  # as the template may strip it
        if any(stripped[-size:] in self._starts for size in range(1, self._longest_start + 1)):
            return stripped + self._break + text[len(stripped) :]
        return text

    def _broken(self, match: re.Match[str]) -> str:
        name = match[0]
        return name[0] + self._break + name[1:]

    def _render(self, chat: Chat, generation_prompt: bool = False) -> str:
        variables = self._tokens | {
            "messages": chat.messages,
            "tools": chat.tools,
            "documents": None,
            "add_generation_prompt": generation_prompt,
        }
        name = "default"
        if chat.tools is not None and "tool_use" in self._sources:
            name = "tool_use"
        with self._lock:
            if name not in self._sandboxes:
                self._sandboxes[name] = Sandbox(self._sources[name])
            reply = self._sandboxes[name].render(variables)
            if reply is None:
                del self._sandboxes[name]
                raise _UnboundedError("The model's chat template takes too long")
        if "bounded" in reply:
            raise _UnboundedError(f"The model's chat template failed: {reply['error']}")
        if "error" in reply:
            raise RowError(f"the chat template failed: {reply['error']}")
        return self._splitter.mark_controls(reply["text"]).replace(self._break, "")
