"""The ways in which people write a chat, brought to the one that chat templates take."""

import json
from typing import Any

from isoshard.data.formats.chat import Message
from isoshard.errors import InputError

CHAT_FIELDS = ("messages", "conversations", "conversation", "instruction")
FIELDS = (
    *("text", "prompt", "completion", "input_ids", "labels", "attention_mask", "token_type_ids"),
    *(*CHAT_FIELDS, "tools", "system", "input", "context", "output", "response", "history"),
)

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}

Fields = dict[str, Any]


def present(fields: Fields) -> Fields:
    """Tables give every row every column, with nulls for those that it lacks."""
    return {name: value for name, value in fields.items() if value is not None}


def string(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(
            f"{name} must be a string, but is {'missing' if value is None else repr(value)[:60]}"
        )
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} holds half of a surrogate pair, {value[error.start]!a}") from None
    return value


def to_messages(fields: Fields, kind: str) -> list[Message]:
    """``kind`` is the one of ``CHAT_FIELDS`` that the row has."""
    turns = _alpaca(fields) if kind == "instruction" else fields[kind]
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        raise InputError(f"{kind} must be a list of objects with role and content, but is {turns!r:.60}")
    messages = [_message(present(turn), number) for number, turn in enumerate(turns, start=1)]
    if (system := fields.get("system")) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": string(system, "system")})
    elif system and system != messages[0]["content"]:
        raise InputError("the row has a system field and a different system message; keep one")
    return messages


def tools_of(fields: Fields) -> Any:
    return _decoded(fields.get("tools") or None, "tools") or None


def _alpaca(fields: Fields) -> list[Fields]:
    """The user's turn is the instruction, then a blank line and the input. Dolly calls that the context."""
    parts = [string(fields.get(name, ""), name) for name in ("instruction", "input", "context")]
    if "output" in fields and "response" in fields:
        raise InputError("the row has both output and response; keep the one to train on")
    answer = string(fields.get("output", fields.get("response")), "output")
    history = fields.get("history") or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise InputError(
            f"history must be a list of pairs of a question and an answer, but is {history!r:.60}"
        )
    pairs = [*history, ["\n\n".join(filter(None, parts)), answer]]
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _message(turn: Fields, number: int) -> Message:
    role = string(
        turn.pop("from", None) if "role" not in turn else turn["role"], f"the role of message {number}"
    )
    content = turn.pop("value", None) if "content" not in turn else turn["content"]
    if role == "function_call":
        calls = _decoded(content, f"message {number}")
        role, content = "assistant", ""
        turn["tool_calls"] = [
            {"type": "function", "function": c} for c in (calls if isinstance(calls, list) else [calls])
        ]
    role = _SHAREGPT_ROLES.get(role.lower(), role.lower())
    # A misspelt "assistant" would silently train on nothing.
    if role not in _ROLES:
        raise InputError(f"message {number} has the role {role!r}; use {', '.join(_ROLES)}")
    if isinstance(content, list):
        content = "".join(_text_part(part, number) for part in content)
    if isinstance(calls := turn.get("tool_calls"), list):
        content = content or ""
        for function in (call.get("function") for call in calls if isinstance(call, dict)):
            if isinstance(function, dict) and function.get("arguments"):  # templates take an object
                function["arguments"] = _decoded(function["arguments"], f"the arguments in message {number}")
    return turn | {"role": role, "content": string(content, f"the content of message {number}")}


def _text_part(part: Any, number: int) -> str:
    if isinstance(part, dict) and part.get("type", "text") not in ("text", "input_text", "output_text"):
        raise InputError(
            f"message {number} has a part of type {part['type']!r:.40}, and only text can be learnt"
        )
    return string(part.get("text") if isinstance(part, dict) else part, f"a part of message {number}")


def _decoded(value: Any, name: str) -> Any:
    """Some formats keep JSON inside a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None
