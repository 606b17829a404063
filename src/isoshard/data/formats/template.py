"""A chat template, and its conventions, which are found by rendering a few tiny chats."""

import json
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from typing import Any

from isoshard.data.formats.dialects import decoded
from isoshard.data.formats.messages import (
    REASONING_FIELDS,
    THINK_CLOSE,
    THINK_OPEN,
    Message,
    function_of,
    reasoning_of,
    with_function,
)
from isoshard.errors import InputError

MARKER = uuid.uuid4().hex  # It stands for a text, and no row holds it.

_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DATE = date(2024, 7, 26)
_TAG = re.compile(r"<[^<>\s]+>")
_INLINE_REASONING = re.compile(rf"\s*{THINK_OPEN}(.*?){THINK_CLOSE}(.*)", re.DOTALL)

_QUESTION = {"role": "user", "content": f"{MARKER}q"}
_ANSWER = {"role": "assistant", "content": f"{MARKER}a"}
_FOLLOW_UP = {"role": "user", "content": f"{MARKER}f"}
_THOUGHT = f"{MARKER}t"
_REASONED = _ANSWER | dict.fromkeys(REASONING_FIELDS, _THOUGHT)
_THINKING = {"enable_thinking": True, "thinking": True}
_RESULT = {"role": "tool", "content": f"{MARKER}r", "name": "f", "tool_call_id": "123456789"}
_ARGUMENTS = {"x": f"{MARKER}x"}
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "f", "parameters": _SCHEMA}}]


class ChatTemplate:
    """This is one Jinja template of ``tokenizer``.

    ``closing`` is what ends a chat's last reply, through the token at which the model stops, and
    ``trailer`` is what the template prints after that.
    """

    def __init__(self, tokenizer: Any, source: str) -> None:
        self._tokenizer = tokenizer
        # With today's date, the same files would give other tokens tomorrow.
        self._source = _DATE_CALL.sub(lambda call: json.dumps(_DATE.strftime(call[2])), source)
        self._added = any_of([token for token in tokenizer.get_added_vocab() if token.strip()])

        self._takes_parts = False
        if _QUESTION["content"] not in self._probe([_QUESTION, _ANSWER]):
            self._takes_parts = True  # Templates for images read only lists of parts.
            self._takes_parts = _QUESTION["content"] in self._probe([_QUESTION, _ANSWER])

        tail = _between(self._probe([_QUESTION, _ANSWER]), _ANSWER)
        self._two_turns = self._probe([_QUESTION, _ANSWER, _FOLLOW_UP], prompts=True)
        self._after_reply = _between(self._two_turns, _ANSWER, _FOLLOW_UP)
        self.closing = self._through_end_token(tail)
        self.trailer = tail[len(self.closing) :]

    def render(self, messages: Sequence[Message], arguments: dict[str, Any], prompts: bool = False) -> str:
        """Return the text of ``messages``, followed by the generation prompt if ``prompts`` is set."""
        if self._takes_parts:
            messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                chat_template=self._source,
                tokenize=False,
                add_generation_prompt=prompts,
                **arguments,
            )
        except Exception as error:  # A template can raise anything.
            raise InputError(
                f"the chat template refuses this chat ({error}); change it, or pass another --chat-template"
            ) from None

    def adapted(self, message: Message, number: int) -> Message:
        """Return the message in the form that this template reads, where there are several."""
        if message["role"] == "developer" and not self._prints_developer:
            return message | {"role": "system"}
        if message["role"] != "assistant":
            return message
        if "tool_calls" in message:
            message = message | {"tool_calls": [self._adapted_call(c, number) for c in message["tool_calls"]]}
        if reasoning := reasoning_of(message):
            if self._wants_inline_reasoning:
                block = "\n".join([THINK_OPEN, *reasoning, THINK_CLOSE])
                rest = {name: value for name, value in message.items() if name not in REASONING_FIELDS}
                return rest | {"content": f"{block}\n\n{message['content']}"}
            return dict.fromkeys(REASONING_FIELDS, reasoning[0]) | message
        if (inline := _INLINE_REASONING.fullmatch(message["content"])) and self._wants_reasoning_field:
            return (
                message | dict.fromkeys(REASONING_FIELDS, inline[1].strip()) | {"content": inline[2].lstrip()}
            )
        return message

    def ended(self, text: str, has_calls: bool) -> str:
        """Return a last reply's rendering as the model must write it, with the token that stops it last."""
        text = text.removesuffix(self.trailer)
        if self.closing:
            return text
        # Such a template, as GLM's, has the model stop by opening the next speaker's turn.
        following = self._after_call if has_calls else self._after_reply
        opening = self._added.search(following)
        return (
            text + following[: opening.end()]
            if opening and not following[: opening.start()].strip()
            else text
        )

    def unknown_tokens(self) -> list[str]:
        """Return the tags of a chat that the tokenizer lacks, if one of them is what should stop the model.

        Other tags may be meant as plain text, as Zephyr's "<|user|>" is.
        """
        if self._added.search(self.closing) or not _TAG.search(self.closing):
            return []
        return sorted(
            {tag for tag in _TAG.findall(self._two_turns + self.closing) if not self._added.match(tag)}
        )

    @cached_property
    def earlier_closing(self) -> str:
        """Return what ends a reply that other messages follow, or "" if the model must not stop there."""
        if self.closing and self._after_reply.startswith(self.closing):
            return self.closing
        token = self._added.search(self._after_reply)
        # In gpt-oss, the token that ends earlier replies also stands between reasoning and answer.
        inside = self._probe([_QUESTION, _REASONED], **_THINKING).partition(_THOUGHT)[2].partition(MARKER)[0]
        return self._after_reply[: token.end()] if token and token[0] not in inside else ""

    @cached_property
    def turn_tokens(self) -> frozenset[str]:
        """Return the added tokens that open or close a turn."""
        special = {token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special}
        with_system = self._probe([{"role": "system", "content": "s"}, _QUESTION, _ANSWER])
        call_end = self._added.findall(self._probe([_QUESTION, self._call]))[-1:]
        around_result = self._after_call + _between(self._round_trip, _RESULT)
        # A system prompt or a result may mention tags such as <tool_call>, which are added but not special.
        tokens = special & {*self._added.findall(with_system + self._two_turns + around_result), *call_end}
        tokens |= set(self._added.findall(_between(self._two_turns, _QUESTION) + self.closing))
        tokens |= {self._tokenizer.bos_token, self._tokenizer.eos_token} & special
        return frozenset(tokens - {THINK_OPEN, THINK_CLOSE})

    def _through_end_token(self, tail: str) -> str:
        tokens = list(self._added.finditer(tail))
        if not tokens:
            return tail.rstrip()
        if not self._after_reply.startswith(tail.rstrip()):  # Then the rest ends the chat, not the turn.
            return tail[: tokens[0].end()]
        return tail[: next((one for one in tokens if one[0] == self._tokenizer.eos_token), tokens[-1]).end()]

    def _adapted_call(self, call: dict[str, Any], number: int) -> dict[str, Any]:
        arguments = function_of(call).get("arguments")
        if arguments is None:
            arguments = {}
        if not self._wants_string_arguments:
            return with_function(
                call, arguments=decoded(arguments or {}, f"the arguments in message {number}")
            )
        text = (
            arguments
            if isinstance(arguments, str)
            else json.dumps(arguments, ensure_ascii=False, default=str)
        )
        return with_function(call, arguments=text)

    @cached_property
    def _wants_string_arguments(self) -> bool:
        """Given an object, such a template fails, or prints it as Python does."""
        as_object, as_string = (
            self._probe([_QUESTION, _calling(arguments)])
            for arguments in (_ARGUMENTS, json.dumps(_ARGUMENTS))
        )
        return json.dumps(_ARGUMENTS) in as_string and (
            _ARGUMENTS["x"] not in as_object or repr(_ARGUMENTS) in as_object
        )

    @cached_property
    def _prints_developer(self) -> bool:
        return _THOUGHT in self._probe([{"role": "developer", "content": _THOUGHT}, _QUESTION], prompts=True)

    @cached_property
    def _wants_inline_reasoning(self) -> bool:
        uses_tags = THINK_OPEN in self._source or THINK_CLOSE in self._source
        return uses_tags and _THOUGHT not in self._probe([_QUESTION, _REASONED], **_THINKING)

    @cached_property
    def _wants_reasoning_field(self) -> bool:
        """Given reasoning in the content, such a template prints an empty block of its own before it."""
        inline = _ANSWER | {"content": f"{THINK_OPEN}{_THOUGHT}{THINK_CLOSE}{_ANSWER['content']}"}
        as_content, as_field = (self._probe([_QUESTION, reply], **_THINKING) for reply in (inline, _REASONED))
        return _THOUGHT in as_field and as_content.count(THINK_CLOSE) > as_field.count(THINK_CLOSE) > 0

    @cached_property
    def _call(self) -> Message:
        return self.adapted(_calling(_ARGUMENTS), 0)

    @cached_property
    def _round_trip(self) -> str:
        return self._probe([_QUESTION, self._call, _RESULT], prompts=True)

    @cached_property
    def _after_call(self) -> str:
        called = self._probe([_QUESTION, self._call]).partition(_ARGUMENTS["x"])[2].removesuffix(self.trailer)
        following = self._round_trip.partition(_ARGUMENTS["x"])[2].partition(_RESULT["content"])[0]
        return following.removeprefix(called)

    def _probe(self, messages: list[Message], prompts: bool = False, **arguments: Any) -> str:
        """Return the rendering, or "" if the template takes no such chat."""
        for tools in (None, _TOOLS):  # A model's template for tool use may fail without any.
            with suppress(InputError):
                return self.render(messages, {"tools": tools, **arguments}, prompts)
        return ""


def any_of(tokens: Sequence[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of ``tokens`` at a place, as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _calling(arguments: Any) -> Message:
    call = {
        "type": "function",
        "id": _RESULT["tool_call_id"],
        "function": {"name": "f", "arguments": arguments},
    }
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _between(text: str, first: Message, second: Message | None = None) -> str:
    """Return the text after the content of ``first``, up to that of ``second``."""
    rest = text.partition(first["content"])[2]
    return rest.partition(second["content"])[0] if second else rest
