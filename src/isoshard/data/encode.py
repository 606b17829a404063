"""Rows to documents: the four kinds of row, and which of their tokens are targets."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from isoshard.data.chat import ChatTemplate, Message, Span
from isoshard.data.documents import IGNORED, Document
from isoshard.errors import InputError
from isoshard.model.folder import ModelFolder
from isoshard.model.tokenizer import load_tokenizer

_KINDS = "text, messages, prompt and completion, or input_ids"


@dataclass(frozen=True)
class Text:
    """A row that is yet to be tokenised."""

    text: str
    targets: list[Span] | None  # None for plain text, which is all targets and may be cut into pieces
    is_chat: bool = False  # then the template has placed the special tokens


@contextmanager
def located(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


class Encoder:
    """Loads the model's tokenizer only if a row needs it."""

    def __init__(self, model: ModelFolder) -> None:
        self._folder, self._arch = model.path, model.architecture

    def parse(self, row: Any) -> Text | Document:
        if not isinstance(row, dict):
            raise InputError(f"a row must be an object with {_KINDS}, but this is {row!r:.60}")
        fields = _present(row)
        if "input_ids" in fields:
            return self._tokenised(fields)
        kinds = [kind for kind in ("messages", "completion", "text") if kind in fields]
        if len(kinds) > 1:
            raise InputError(f"the row has both {kinds[0]} and {kinds[1]}; keep the one to train on")
        if kinds and kinds != ["text"] and not self._arch.causal:
            raise InputError(f"a masked language model cannot learn from {kinds[0]}; give text or input_ids")
        if kinds == ["messages"]:
            text, spans = self._template.render(_messages(fields["messages"]), fields.get("tools"))
            return Text(_string(text, "the chat"), spans, is_chat=True)
        if kinds == ["completion"]:
            prompt, completion = (_string(fields.get(name), name) for name in ("prompt", "completion"))
            return Text(prompt + completion, [(len(prompt), len(prompt) + len(completion))])
        if kinds == ["text"]:
            return Text(_string(fields["text"], "text"), None)
        raise InputError(f"a row needs {_KINDS}, but this one has {list(fields)!r:.200}")

    def encode(self, rows: Sequence[Text | Document]) -> list[Document]:
        """Many at once, which the tokenizer spreads over the cores."""
        documents = {index: row for index, row in enumerate(rows) if isinstance(row, Document)}
        for is_chat in (False, True):
            texts = {i: row for i, row in enumerate(rows) if isinstance(row, Text) and row.is_chat == is_chat}
            if not texts:
                continue
            backend = self._tokenizer.backend_tokenizer
            needs_offsets = any(row.targets is not None for row in texts.values())
            encode = backend.encode_batch if needs_offsets else backend.encode_batch_fast
            encodings = encode([row.text for row in texts.values()], add_special_tokens=not is_chat)
            for (index, row), encoding in zip(texts.items(), encodings, strict=True):
                documents[index] = self._document(row, encoding)
        return [documents[index] for index in range(len(rows))]

    def _tokenised(self, fields: dict[str, Any]) -> Document:
        document = Document(fields["input_ids"], fields.get("labels"))
        if self._arch.token_types and np.any(fields.get("token_type_ids")):
            raise InputError("token_type_ids other than 0 are not implemented; give one segment a row")
        if (mask := fields.get("attention_mask")) is None:
            return document
        if not isinstance(mask, list) or len(mask) != len(document) or any(bit not in (0, 1) for bit in mask):
            raise InputError(f"attention_mask must be a 0 or 1 for each of the {len(document)} input_ids")
        is_real = np.array(mask, dtype=bool)  # the rest is padding
        return Document(document.ids[is_real], document.labels[is_real] if document.has_labels else None)

    def _document(self, row: Text, encoding: Any) -> Document:
        ids, end = encoding.ids, self._tokenizer.eos_token_id
        if not row.is_chat and (end is not None or self._arch.causal):  # BERT's tokenizer adds its own
            if end is None:
                raise InputError(f"the tokenizer in {self._folder} has no end token; set its eos_token")
            already_ended = ids[-1:] == [end] and encoding.special_tokens_mask[-1]
            ids = ids if already_ended else [*ids, end]
        document = Document(ids)
        if row.targets is None:
            return document
        starts, stops = np.array(encoding.offsets, dtype=np.int64).reshape(-1, 2).T
        is_target = np.zeros(len(ids), dtype=bool)
        for start, stop in row.targets:
            is_target[: len(starts)] |= (stops > start) & ((starts < stop) | (stops == stop))
        if not row.is_chat:
            is_target[-1] = True
        return Document(document.ids, np.where(is_target, document.ids, IGNORED))

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._folder)


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    """Tables give every row every column, with nulls for those that it lacks."""
    return {name: value for name, value in fields.items() if value is not None}


def _string(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(
            f"{name} must be a string, but is {'missing' if value is None else repr(value)[:60]}"
        )
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} holds half of a surrogate pair, {value[error.start]!a}") from None
    return value


def _messages(value: Any) -> list[Message]:
    if not (isinstance(value, list) and value and all(isinstance(message, dict) for message in value)):
        raise InputError(f"messages must be a list of objects with role and content, but is {value!r:.60}")
    messages = [_present(message) for message in value]
    for number, message in enumerate(messages, start=1):
        if "tool_calls" in message:
            message.setdefault("content", "")
        for name in ("role", "content"):
            _string(message.get(name), f"the {name} of message {number}")
        # A misspelt "assistant" would silently train on nothing.
        if message["role"] not in _ROLES:
            raise InputError(f"message {number} has the role {message['role']!r}; use {', '.join(_ROLES)}")
    return messages


_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
