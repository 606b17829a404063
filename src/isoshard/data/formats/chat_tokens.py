"""Chats to documents. Each reply follows its prompt's very tokens, and other speakers' text stays text."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, Encoding, Tokenizer

from isoshard.data.documents import IGNORED, Document
from isoshard.data.formats.chat import Span, Transcriber, Transcript
from isoshard.data.formats.dialects import string
from isoshard.data.formats.messages import Chat
from isoshard.data.formats.rows import require_row_length
from isoshard.data.formats.template import ChatTemplate, any_of

_NONCHARACTER = "\ufdd0"  # Unicode keeps it for a program's own use.
_PROMPT_END_CHARACTERS, _PROMPT_END_TOKENS = 48, 3


class RenderedChat(NamedTuple):
    """These are a row's transcripts, with the encoder that made them."""

    encoder: "ChatEncoder"
    transcripts: list[Transcript]


class ChatEncoder:
    """It encodes chats under one template.

    A turn token in the text of a user, a system or a tool goes through the template in disguise, with a
    noncharacter for its first character. That keeps its length, and so the places of the replies.
    """

    def __init__(self, tokenizer: Any, source: str) -> None:
        self.template = ChatTemplate(tokenizer, source)
        self._transcriber = Transcriber(self.template)
        self._backend: Tokenizer = tokenizer.backend_tokenizer
        tokens = sorted(self.template.turn_tokens)
        self._turn_ids = {self._backend.token_to_id(token) for token in tokens}
        self._disguises = {token: _NONCHARACTER + token[1:] for token in tokens}
        self._turn_token = any_of(tokens)
        self.end_tokens: set[int] = set()  # These ids have ended a reply so far.

    def render(self, chat: Chat) -> RenderedChat:
        messages = [one if one["role"] == "assistant" else self._disguised(one) for one in chat.messages]
        tools = {"tools": self._disguised(chat.arguments.get("tools"))}
        transcripts, characters = [], 0
        for transcript in self._transcriber.transcripts(Chat(messages, chat.learnt, chat.arguments | tools)):
            characters += len(string(transcript.text, "the chat"))
            require_row_length(characters)
            transcripts.append(transcript)
        return RenderedChat(self, transcripts[::-1])

    def documents(self, transcript: Transcript, encoding: Encoding) -> Iterator[Document]:
        """Yield the transcript's document, after one for each reply whose start merges with its prompt.

        ``encoding`` is the tokenizer's for the transcript's text.
        """
        text = transcript.text
        ids, encoding = self._encode(text) if _NONCHARACTER in text else (encoding.ids, encoding)
        kept: list[Span] = []
        is_last_kept = True
        for start, stop in transcript.replies:
            first, end = token_span(encoding, start, stop)
            # The end of a prompt is enough to show that its tokens stay as they are when the reply follows.
            prompt_end = self._encode(text[max(start - _PROMPT_END_CHARACTERS, 0) : start])[0]
            is_last_kept = prompt_end[-_PROMPT_END_TOKENS:] == ids[max(first - _PROMPT_END_TOKENS, 0) : first]
            if not is_last_kept:
                prompt = self._encode(text[:start])[0]
                first, is_last_kept = len(prompt), ids[: len(prompt)] == prompt
            if is_last_kept:
                kept.append((first, end))
            else:
                own = prompt + self._continuation(text[start:stop])
                yield self._document(own, [(len(prompt), len(own))])
        if is_last_kept or kept:
            yield self._document(ids if is_last_kept else ids[: kept[-1][1]], kept)

    def _document(self, ids: list[int], replies: list[Span]) -> Document:
        self.end_tokens |= {ids[end - 1] for first, end in replies if end > first} & self._turn_ids
        return labelled(ids, replies)

    def _continuation(self, text: str) -> list[int]:
        """Return the tokens of ``text`` without the space that some tokenizers put before a text."""
        return self._encode(_NONCHARACTER + text)[0][len(self._encode(_NONCHARACTER)[0]) :]

    def _disguised(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._turn_token.sub(lambda token: self._disguises[token[0]], value)
        if isinstance(value, dict):
            return {name: self._disguised(member) for name, member in value.items()}
        return [self._disguised(member) for member in value] if isinstance(value, list) else value

    def _encode(self, text: str) -> tuple[list[int], Encoding]:
        if _NONCHARACTER not in text or not any(disguise in text for disguise in self._disguises.values()):
            encoding = self._backend.encode(text, add_special_tokens=False)
            return encoding.ids, encoding
        tokenizer, real_ids = self._spelling_out
        swapped, pattern = self._swaps
        encoding = tokenizer.encode(
            pattern.sub(lambda token: swapped[token[0]], text), add_special_tokens=False
        )
        return [real_ids.get(one, one) for one in encoding.ids], encoding

    @cached_property
    def _swaps(self) -> tuple[dict[str, str], re.Pattern[str]]:
        swapped = self._disguises | {disguise: token for token, disguise in self._disguises.items()}
        return swapped, any_of(list(swapped))

    @cached_property
    def _spelling_out(self) -> tuple[Tokenizer, dict[int, int]]:
        """Return a tokenizer that spells turn tokens out, and the real id of each disguise that it knows."""
        description = json.loads(self._backend.to_str())
        for token in description["added_tokens"]:
            token["special"] = token["content"] in self._disguises
        tokenizer = Tokenizer.from_str(json.dumps(description))
        tokenizer.encode_special_tokens = True
        real_ids: dict[Any, int] = {}
        for token in description["added_tokens"]:
            if disguise := self._disguises.get(token["content"]):
                habits = {name: token[name] for name in ("lstrip", "rstrip", "normalized")}
                tokenizer.add_tokens([AddedToken(disguise, **habits)])
                real_ids[tokenizer.token_to_id(disguise)] = token["id"]
        return tokenizer, real_ids


def token_span(encoding: Encoding, start: int, stop: int) -> Span:
    """Return the range of the tokens that hold any of the characters from ``start`` to ``stop``."""
    tokens = range(len(encoding))

    def characters(token: int) -> Span:
        return encoding.token_to_chars(token) or (0, 0)

    first = bisect_right(tokens, start, key=lambda token: characters(token)[1])
    # A tokenizer that trims its offsets gives a token of spaces no width, and puts it at their end.
    return first, bisect_left(tokens, (stop, stop + 1), key=characters)


def labelled(ids: list[int], targets: list[Span]) -> Document:
    """Return a document whose targets are the given ranges of its tokens."""
    array, labels = np.array(ids, dtype=np.int64), np.full(len(ids), IGNORED)
    for first, end in targets:
        labels[first:end] = array[first:end]
    return Document(array, labels)
