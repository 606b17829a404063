"""The rule for chats: each reply is learnt after exactly the prompt that it would get in use.

That prompt is the template on the messages before the reply, with the generation prompt. The replies are
taken from the last to the first. One that the current transcript holds whole, after its own prompt, is
marked there, and any other starts a transcript of its own. So most chats give one transcript.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from isoshard.data.formats.messages import (
    THINK_CLOSE,
    THINK_OPEN,
    Chat,
    Message,
    has_reasoning,
    missing_part,
    with_function,
)
from isoshard.data.formats.template import MARKER, ChatTemplate
from isoshard.errors import InputError

Span = tuple[int, int]

# Rendering every prompt whole takes time quadratic in the messages, so longer prompts are abridged.
_LONGEST_WHOLE_PROMPT = 32
_REMEMBERED_SHAPES = 4096
_TOOLS = -1  # Among the indices of a chat's messages, this stands for its tools.
_ATOM = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\w+|.", re.DOTALL)
_NUMBERED_MARKER = re.compile(rf"{MARKER}(-?\d+)x")


class Transcript(NamedTuple):
    """A transcript is a rendered chat, with the span of characters of each reply that is learnt in it."""

    text: str
    replies: list[Span]


class Transcriber:
    """A transcriber applies the rule under one template."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._shown: dict[Any, set[int]] = {}

    def transcripts(self, chat: Chat) -> Iterator[Transcript]:
        """Yield the chat's transcripts, the last first, and refuse a chat of which they lose a part."""
        messages = [self.template.adapted(one, number) for number, one in enumerate(chat.messages, start=1)]
        rendering = _Rendering(self.template, messages, chat.arguments)
        if not chat.learnt:
            yield Transcript(rendering.whole, [])
            return
        unseen = {index for index in range(chat.learnt[-1]) if _says_something(messages[index])}
        unseen -= set(chat.learnt)
        unseen |= {_TOOLS} if chat.arguments.get("tools") else set()
        for last, transcript in rendering.transcripts(chat.learnt):
            if unseen:
                unseen -= self._shown_before(last, messages, chat.arguments)
            yield transcript
        for index in sorted(unseen - {_TOOLS}):
            part = "tool call" if "tool_calls" in messages[index] else "text"
            raise InputError(_left_out(f"the {part} of message {index + 1} ({chat.messages[index]['role']})"))
        if unseen:
            raise InputError(_left_out("the row's list of tools"))

    def _shown_before(self, index: int, messages: list[Message], arguments: dict[str, Any]) -> set[int]:
        """Return the messages that reply ``index`` is shown, which a marker in each one's place tells."""
        roles = tuple((one["role"], bool(one["content"]), "tool_calls" in one) for one in messages[:index])
        shape = roles, repr(arguments | {"tools": bool(arguments.get("tools"))})
        if shape not in self._shown:
            if len(self._shown) >= _REMEMBERED_SHAPES or index > _LONGEST_WHOLE_PROMPT:
                self._shown.clear()
            marked = [_marked(one, f"{MARKER}{number}x") for number, one in enumerate(messages)]
            if tools := arguments.get("tools"):
                arguments = arguments | {"tools": [with_function(tools[0], name=f"{MARKER}{_TOOLS}x")]}
            prompt = _Rendering(self.template, marked, arguments).prompt(index)
            self._shown[shape] = set(map(int, _NUMBERED_MARKER.findall(prompt)))
        return self._shown[shape]


class _Rendering:
    """A rendering finds the replies of one chat under one template."""

    def __init__(self, template: ChatTemplate, messages: list[Message], arguments: dict[str, Any]) -> None:
        self._template, self._messages, self._arguments = template, messages, arguments

    @cached_property
    def whole(self) -> str:
        return self._render(self._messages)

    def transcripts(self, learnt: list[int]) -> Iterator[tuple[int, Transcript]]:
        """Yield each transcript with the index of its last reply."""
        text = self.whole
        found: list[tuple[int, Span]] = []  # These are the replies in the text, the last first.
        for index in reversed(learnt):
            # The last two prompts are always whole, which catches a template that prints only recent turns.
            if len(found) > 1 and (span := self._found_abridged(index, text, *found[-1])):
                found.append((index, span))
                continue
            before, prompt = self._messages[:index], self.prompt(index)
            reply = None
            if index < len(self._messages) - 1 and text.startswith(prompt):
                following = text[len(prompt) : found[-1][1][0] if found else None]
                reply = self._reply_at_start(following, before, index, prompt)
            if reply is None:
                reply = self._reply(before, index, prompt)
                if not text.startswith(prompt + reply):
                    if found:
                        yield found[0][0], Transcript(text, [span for _, span in reversed(found)])
                    text, found = prompt + reply, []
            found.append((index, (len(prompt), len(prompt) + len(reply))))
        yield found[0][0], Transcript(text, [span for _, span in reversed(found)])

    def prompt(self, index: int) -> str:
        """Return the prompt that reply ``index`` would get in use."""
        try:
            return self._render(self._messages[:index], prompts=True)
        except InputError:
            if any(one["role"] == "user" for one in self._messages[:index]):
                raise
        # Nothing can prompt for an opening greeting, so it follows what the whole chat prints before it.
        marked = {"role": "assistant", "content": MARKER}
        text = self._render([*self._messages[:index], marked, *self._messages[index + 1 :]])
        question = [{"role": "user", "content": "?"}]
        _, reply = self._aligned(question, marked)
        return text.partition(MARKER)[0].removesuffix(reply.partition(MARKER)[0])

    def _found_abridged(self, index: int, text: str, later: int, later_span: Span) -> Span | None:
        """Find reply ``index`` in ``text`` from where the ``later`` one stands, in constant time.

        The chat is abridged to its opening and the messages around the reply. If the two replies' prompts
        then differ by just what ``text`` has before the later one, that gives the place.
        """
        messages = self._messages
        if index <= _LONGEST_WHOLE_PROMPT:
            return None
        previous = next((at for at in reversed(range(index)) if messages[at]["role"] == "assistant"), 0)
        if previous <= len(self._opening):
            return None
        before = self._opening + messages[previous:index]
        with suppress(InputError):  # The whole prompt will tell whether the error is the chat's.
            prompt = self._render(before, prompts=True)
            later_prompt = self._render(before + messages[index:later], prompts=True)
            following = later_prompt[len(prompt) :]
            if later_prompt.startswith(prompt) and text.endswith(following, 0, later_span[0]):
                start = later_span[0] - len(following)
                if (reply := self._reply_at_start(following, before, index, prompt)) is not None:
                    return start, start + len(reply)
        return None

    @cached_property
    def _opening(self) -> list[Message]:
        """Return the messages through the user's first."""
        count = len(list(takewhile(lambda one: one["role"] != "user", self._messages)))
        return self._messages[: count + 1]

    def _reply_at_start(self, text: str, before: list[Message], index: int, prompt: str) -> str | None:
        """Return the start of ``text`` that is the whole of reply ``index``, if there is one."""
        message, closing = self._messages[index], self._template.earlier_closing
        if _reopens(prompt, text) or (has_reasoning(message) and prompt.rstrip().endswith(THINK_CLOSE)):
            return None
        earlier = None
        # Some templates join successive replies into one turn, with one closing token.
        if closing and self._messages[index + 1]["role"] != "assistant":
            # Other speakers' text cannot hold the closing token, but the reply's own can.
            *parts, rest = text.split(closing, message["content"].count(closing) + 1)
            if parts and not missing_part(message, closing.join(parts)):
                earlier = text[: len(text) - len(rest)]
        if earlier and "tool_calls" not in message:
            return earlier
        # A call may end in a token of its own, so only its rendering as the last message tells its end.
        reply = self._reply(before, index, prompt)
        if text.startswith(reply):
            return reply
        if earlier and reply.removesuffix(self._template.closing).endswith(earlier.removesuffix(closing)):
            return earlier
        return None

    def _reply(self, before: list[Message], index: int, prompt: str) -> str:
        """Return what the model must write after ``prompt`` to give reply ``index``."""
        message = self._messages[index]
        is_last = len(before) == len(self._messages) - 1
        text = self.whole if is_last else self._render([*before, message])
        prefill, reply = (
            ("", text[len(prompt) :]) if text.startswith(prompt) else self._aligned(before, message)
        )
        if THINK_CLOSE in message["content"] and missing_part(message, reply):
            prefill, reply = self._aligned(before, message, is_verbatim=True)
        if _reopens(prompt, reply):
            reply = reply.lstrip().removeprefix(THINK_OPEN).removeprefix(prompt.rpartition(THINK_OPEN)[2])
        # The prompt has closed the reasoning block if the reply would have to close it again.
        is_closed = prompt.rstrip().endswith(THINK_CLOSE) or (prefill.strip() and prefill.strip() in reply)
        if is_closed and has_reasoning(message):
            raise InputError(
                f"message {index + 1} has reasoning, but the chat template prompts for a reply without any; "
                'turn thinking on in the row, as by "chat_template_kwargs": {"enable_thinking": true}, '
                "or pass another --chat-template"
            )
        if part := missing_part(message, reply):
            raise InputError(_left_out(f"the {part} of message {index + 1} (assistant)"))
        return self._template.ended(reply, "tool_calls" in message)

    def _aligned(self, before: list[Message], message: Message, is_verbatim: bool = False) -> tuple[str, str]:
        """Return what only the prompt has at its end, and the reply, where the prompt is no prefix.

        Earlier text can differ between the two renderings, so they are compared from the end of the
        previous message on. ``is_verbatim`` keeps the content from a template that would cut it.
        """
        anchor, stand_in = f"{MARKER}end", f"{MARKER}reply"
        before = [*before[:-1], *(one | {"content": one["content"] + anchor} for one in before[-1:])]
        text = self._render([*before, message | {"content": stand_in} if is_verbatim else message])
        asked = _ATOM.findall(self._render(before, prompts=True).rpartition(anchor)[2])
        answered = _ATOM.findall(text.replace(stand_in, message["content"]).rpartition(anchor)[2])
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(asked, answered, strict=False))))
        prefill, reply = "".join(asked[shared:]), "".join(answered[shared:])
        if is_verbatim:  # The content closes the block itself.
            reply = reply.removeprefix(THINK_CLOSE)
        # What the prompt ends in, such as "<think>", is not learnt a second time.
        for start in range(shared, len(asked)):
            ending = "".join(asked[start:])
            if ending.strip() and reply.lstrip().startswith(ending.strip()):
                rest = reply.lstrip().removeprefix(ending.strip())
                return "", rest.removeprefix(ending[len(ending.rstrip()) :])
        return prefill, reply

    def _render(self, messages: list[Message], prompts: bool = False) -> str:
        return self._template.render(messages, self._arguments, prompts)


def _reopens(prompt: str, reply: str) -> bool:
    """Tell whether the reply opens the reasoning block that its prompt has just opened."""
    return reply.lstrip().startswith(THINK_OPEN) and prompt.rstrip().endswith(THINK_OPEN)


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip()) or "tool_calls" in message


def _marked(message: Message, marker: str) -> Message:
    if "tool_calls" in message:
        return message | {"tool_calls": [with_function(call, name=marker) for call in message["tool_calls"]]}
    return message | {"content": marker} if message["content"] else message


def _left_out(what: str) -> str:
    return f"the chat template leaves out {what}; pass a --chat-template that prints it, or remove it"
