"""Finding the assistant's replies in a rendered chat, for templates that do not mark them.

The chat is rendered a second time with a placeholder for each reply. What stands between the
placeholders is the template's and the other speakers', and the replies are what lies between the same
pieces in the real text. So a user who quotes the answer, or a template that trims or rewrites it,
misleads nothing.
"""

import json
import re
import uuid
from datetime import date
from functools import cache
from typing import Any

from isoshard.errors import InputError

Message = dict[str, Any]
Span = tuple[int, int]

_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DATE = date(2024, 7, 26)


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                "the model has no chat template; use prompt and completion rows, or a chat model"
            )
        self._tokenizer = tokenizer
        self._placeholder = {"role": "assistant", "content": uuid.uuid4().hex}

        question = [{"role": "user", "content": "?"}]
        asked = self._render(question)
        prompted = self._render(question, add_generation_prompt=True)
        self._opening = prompted[len(asked) :] if prompted.startswith(asked) else ""
        self._closing = self._end_of_turn(self._pieces([*question, self._placeholder])[-1])

    def render(self, messages: list[Message], tools: Any = None) -> tuple[str, list[Span]]:
        """The text, and each reply's span: from the generation prompt through the end of the turn."""
        text = self._render(messages, tools=tools)
        replies = [message for message in messages if message["role"] == "assistant"]
        skeleton = [self._placeholder if message["role"] == "assistant" else message for message in messages]
        *leads, tail = self._pieces(skeleton, tools=tools)
        leads = [self._through_opening(lead) for lead in leads]
        if not replies:
            return text, []
        if len(leads) != len(replies) or not (text.startswith(leads[0]) and text.endswith(tail)):
            raise InputError(_LOST)

        spans, start = [], len(leads[0])
        for reply, following in zip(replies, [*leads[1:], None], strict=True):
            if following is None:
                end = len(text) - len(tail)
            else:
                end = text.find(following, _past_content(text, start, reply))
            if end < start:
                raise InputError(_LOST)
            spans.append((start, end + len(self._closing) * text.startswith(self._closing, end)))
            start = end + len(following or "")
        return text, spans

    def _render(self, messages: list[Message], **options: Any) -> str:
        try:
            template = _undated(self._tokenizer.get_chat_template(tools=options.get("tools")))
            return self._tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, **options
            )
        except Exception as error:  # a template can raise anything
            raise InputError(f"the model's chat template refuses this chat: {error}") from None

    def _pieces(self, skeleton: list[Message], **options: Any) -> list[str]:
        return self._render(skeleton, **options).split(self._placeholder["content"])

    def _through_opening(self, lead: str) -> str:
        """Whatever the template puts between the generation prompt and the content, the model must write."""
        at = lead.rfind(self._opening)
        return lead if at < 0 else lead[: at + len(self._opening)]

    def _end_of_turn(self, tail: str) -> str:
        """``tail`` through its first special token or, if it has none, its last visible character."""
        special = [token for token in self._tokenizer.get_added_vocab() if token.strip() and token in tail]
        if not special:
            return tail.rstrip()
        first = min(special, key=lambda token: (tail.index(token), -len(token)))
        return tail[: tail.index(first) + len(first)]


_LOST = "cannot tell where the model's chat template puts the replies; give input_ids and labels instead"


def _past_content(text: str, start: int, reply: Message) -> int:
    """Skip the reply where it stands word for word, as it may itself quote the turns that follow."""
    content = reply.get("content") or ""
    at = text.find(content.strip(), start, start + len(content) + 1)
    return start if at < 0 else at + len(content.strip())


@cache
def _undated(template: str) -> str:
    """With a fixed date for today's, or the same files would give other tokens tomorrow."""
    return _DATE_CALL.sub(lambda call: json.dumps(_DATE.strftime(call[2])), template)
