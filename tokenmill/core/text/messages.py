"""Bring a chat row into the form that transformers hands to a template."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tokenmill.errors import RowError

Message = dict[str, Any]
# Templates build control tokens from the role, so a role cannot be free text.
ROLES = ("system", "developer", "user", "assistant", "model", "tool", "function", "ipython")
ASSISTANT_ROLES = ("assistant", "model")
_TOOL_ROLES = ("tool", "function", "ipython")
_SHAREGPT_ROLES = {
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
    "human": "user",
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None


def is_chat(value: object) -> bool:
    """A list of messages, or a mapping with `messages` and perhaps `tools`."""
    if isinstance(value, Mapping):
        value = value.get("messages")
    if not isinstance(value, list | tuple | np.ndarray) or len(value) == 0:
        return False
    return isinstance(value[0], Mapping)


def read_chat(value: Any, keep_parts: bool) -> Chat:
    """Without `keep_parts`, content that is a list of text parts is joined into one string."""
    row = value if isinstance(value, Mapping) else {"messages": value}
    tools = row.get("tools")
    is_list = isinstance(tools, list | tuple)
    if tools is not None and not (is_list and all(isinstance(tool, Mapping) for tool in tools)):
        raise RowError("the row's tools are not a list of JSON schemas")
    return Chat([_read_message(message, keep_parts) for message in row["messages"]], tools)


def _read_message(given: Any, keep_parts: bool) -> Message:
    if not isinstance(given, Mapping):
        raise RowError("a message is not an object")
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and "from" in message:
        message = _from_sharegpt(message)
    if message.get("role") not in ROLES:
        raise RowError(f"each message needs a role out of {', '.join(ROLES)}")

    content = message.get("content")
    if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
        if not keep_parts:
            message["content"] = "".join(part["text"] for part in content)
    elif content is None:
        if not message.get("tool_calls"):
            raise RowError("a message has no content")
    elif not isinstance(content, str) and message["role"] not in _TOOL_ROLES:
        raise RowError("a message's content is not text")

    # Templates differ in the name under which they look for reasoning.
    reasonings = [message[key] for key in _REASONING_KEYS if key in message]
    if reasonings:
        message.setdefault("thinking", reasonings[0])
        message["reasoning_content"] = reasonings[0]
    return message


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _from_sharegpt(turn: Message) -> Message:
    speaker = str(turn.pop("from")).lower()
    value = turn.pop("value", None)
    role = _SHAREGPT_ROLES.get(speaker, speaker)
    if speaker != "function_call":
        return {"role": role, "content": value} | turn
    try:
        calls = json.loads(value)
    except (TypeError, ValueError, RecursionError):
        raise RowError("a function_call's value is not JSON") from None
    if not isinstance(calls, list):
        calls = [calls]
    tool_calls = [{"type": "function", "function": call} for call in calls]
    return {"role": role, "content": "", "tool_calls": tool_calls} | turn
