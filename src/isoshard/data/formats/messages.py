"""A chat in the form that templates take, and what its replies say."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

Message = dict[str, Any]

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_THINK_TAG = re.compile(f"{THINK_OPEN}|{THINK_CLOSE}")
_WORD = re.compile(r"\w+")


class Chat(NamedTuple):
    """A chat has messages, the indices of the replies to learn, and the template's other arguments."""

    messages: list[Message]
    learnt: list[int]
    arguments: dict[str, Any]


def function_of(call_or_tool: dict[str, Any]) -> dict[str, Any]:
    """Return the part with the name, which OpenAI's form wraps and older forms do not."""
    function = call_or_tool.get("function")
    return function if isinstance(function, dict) else call_or_tool


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    function = function_of(call)
    return call | (changes if function is call else {"function": function | changes})


def reasoning_of(reply: Message) -> list[str]:
    """Return the distinct texts in the reply's reasoning fields."""
    texts = (reply.get(name) for name in REASONING_FIELDS)
    return list(dict.fromkeys(text for text in texts if isinstance(text, str) and text.strip()))


def has_reasoning(reply: Message) -> bool:
    before, tag, _ = reply["content"].partition(THINK_CLOSE)
    return bool(reasoning_of(reply) or (tag and before.replace(THINK_OPEN, "").strip()))


def missing_part(reply: Message, text: str) -> str | None:
    """Name the part of ``reply`` that ``text``, a template's rendering of it, has lost."""
    *thoughts, answer = _THINK_TAG.split(reply["content"])
    said = [("reasoning", part) for part in (*reasoning_of(reply), *thoughts)] + [("text", answer)]
    for name, part in sorted(said, key=lambda pair: -len(pair[1])):
        if not _shows(text, part.strip()):
            return name
        # What one part has matched must not vouch for another, as when an answer names the tool.
        text = text.replace(part.strip(), "\0", 1)
    for function in map(function_of, reply.get("tool_calls", ())):
        if not all(_shows(text, part) for part in {function["name"], *_leaves(function.get("arguments"))}):
            return "tool call"
    return None


def _shows(text: str, part: str) -> bool:
    """A template may escape quotes and line breaks, so the words in their order are enough."""
    if part in text or json.dumps(part)[1:-1] in text:
        return True
    at = 0
    for word in _WORD.findall(part):
        if (at := text.find(word, at)) < 0:
            return False
        at += len(word)
    return at > 0 or part.isascii()


def _leaves(value: Any) -> Iterator[str]:
    """Yield the strings and numbers in ``value``. Templates differ in how they spell the other values."""
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _leaves(member)
    elif value is not None and not isinstance(value, bool):
        yield str(value).strip()
