"""Rows to documents: the kinds of row, and which of their tokens are targets."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import Encoding

from isoshard.data.documents import Document
from isoshard.data.formats.chat_tokens import ChatEncoder, RenderedChat, labelled, token_span
from isoshard.data.formats.dialects import Fields, present, string, to_chat
from isoshard.data.formats.fields import KINDS, kind_of, require_no_pair, require_nothing_unused
from isoshard.data.formats.messages import Chat
from isoshard.data.formats.rows import LongText, require_row_length
from isoshard.data.formats.text_chunks import TextChunk, text_chunks
from isoshard.data.formats.token_rows import token_documents
from isoshard.data.model_facts import ModelFacts
from isoshard.errors import InputError
from isoshard.model.hf.chat_template import require_tokens
from isoshard.model.hf.tokenizer import load_tokenizer


class Completion(NamedTuple):
    """A prompt and its completion are one text, whose targets begin at character ``start``."""

    text: str
    start: int


# A row is one part, unless it is plain text of several chunks.
Part = TextChunk | Completion | RenderedChat | list[Document]


def size_of(part: Part) -> int:
    """Return the part's characters, or its tokens if it has no text."""
    return sum(map(len, part if isinstance(part, list) else _texts(part)))


class Encoder:
    """It encodes rows for one model. It loads the tokenizer only if a row needs it."""

    def __init__(self, model: ModelFacts) -> None:
        self._model = model
        self._chat_encoders: dict[str, ChatEncoder] = {}

    def parse(self, row: Any) -> Iterable[Part]:
        """Do all that comes before tokenising, and so all that can refuse the row's form."""
        if isinstance(row, LongText):
            return text_chunks(row.blocks, self._plain_ids)
        if not isinstance(row, dict):
            raise InputError(f"a row must be an object with {KINDS}, but this is {row!r:.60}")
        fields = present(row)
        kind = kind_of(fields)
        if kind == "input_ids":
            return [token_documents(fields, self._model.causal, self._model.has_token_types)]
        if kind == "text":
            require_nothing_unused(fields, kind, [string(fields[kind], kind)], is_chat=False)
            return text_chunks([fields[kind]], self._plain_ids)
        if not self._model.causal:
            raise InputError(f"a masked language model cannot learn from {kind}; give text or input_ids")
        part = self._dialogue(fields, kind)
        require_row_length(size_of(part))
        return [part]

    def encode(self, parts: Sequence[Part]) -> Iterator[Iterable[Document]]:
        """Yield each part's documents. The tokenizer spreads all the texts over the cores."""
        plain = [part.text for part in parts if isinstance(part, TextChunk)]
        marked = [text for part in parts if not isinstance(part, TextChunk) for text in _texts(part)]
        # Only texts with marked targets need the tokens' offsets, which take time.
        without_offsets = iter(
            self._backend.encode_batch_fast(plain, add_special_tokens=False) if plain else ()
        )
        with_offsets = iter(self._backend.encode_batch(marked, add_special_tokens=False) if marked else ())
        for part in parts:
            if isinstance(part, TextChunk):
                yield [self._chunk(part, next(without_offsets))]
            elif isinstance(part, Completion):
                yield [self._completion(part, next(with_offsets))]
            elif isinstance(part, RenderedChat):
                encoded = [part.encoder.documents(one, next(with_offsets)) for one in part.transcripts]
                yield (document for documents in encoded for document in documents)
            else:
                yield part

    def end_tokens(self) -> list[int]:
        """Return the ids that ended the replies of the chats so far."""
        return sorted({token for encoder in self._chat_encoders.values() for token in encoder.end_tokens})

    def _dialogue(self, fields: Fields, kind: str) -> Completion | RenderedChat:
        has_lists = any(isinstance(fields.get(name), list) for name in ("prompt", "completion"))
        if kind == "completion" and not (has_lists or self._model.chat_templates):
            prompt, completion = (string(fields.get(name), name) for name in ("prompt", kind))
            require_nothing_unused(fields, kind, [prompt, completion], is_chat=False)
            return Completion(prompt + completion, len(prompt))
        chat = to_chat(fields, kind)
        texts = [message["content"] for message in chat.messages]
        require_nothing_unused(fields, kind, texts, is_chat=True)
        if chat.messages[-1]["role"] != "assistant":
            require_no_pair(fields)
        if (
            kind == "instruction"
            and len(texts) == 2
            and not (self._tokenizer.chat_template or chat.arguments)
        ):
            return Completion("\n\n".join(texts), len(texts[0]) + 2)
        return self._chat_encoder(chat).render(chat)

    def _chat_encoder(self, chat: Chat) -> ChatEncoder:
        """A model can have one template for chats with tools, and another for the rest."""
        if not self._tokenizer.chat_template:
            raise InputError(
                "the model has no chat template; pass --chat-template, or use prompt and completion rows"
            )
        try:
            source = self._tokenizer.get_chat_template(tools=chat.arguments.get("tools"))
        except ValueError:
            raise InputError(
                "none of the model's chat templates is the default; pass one as --chat-template"
            ) from None
        if source not in self._chat_encoders:
            self._chat_encoders[source] = ChatEncoder(self._tokenizer, source)
            if self._model.chat_templates:
                require_tokens(self._chat_encoders[source].template.unknown_tokens())
        return self._chat_encoders[source]

    def _chunk(self, chunk: TextChunk, encoding: Encoding) -> Document:
        ids = encoding.ids[chunk.repeated :]
        opening = self._opening_for(ids) if chunk.is_first else []
        return Document(opening + ids + (self._closing_for(chunk.text) if chunk.is_last else []))

    def _completion(self, row: Completion, encoding: Encoding) -> Document:
        ids = encoding.ids
        opening, closing = self._opening_for(ids), self._closing_for(row.text[row.start :])
        first, end = (len(opening) + at for at in token_span(encoding, row.start, len(row.text)))
        ids = opening + ids + closing
        return labelled(ids, [(first, end), (len(ids) - bool(closing), len(ids))])

    def _opening_for(self, ids: list[int]) -> list[int]:
        """Return the ids that the tokenizer puts before a text, unless the text has them already."""
        opening = self._frame[0]
        return [] if ids[: len(opening)] == opening else opening

    def _closing_for(self, text: str) -> list[int]:
        closing = self._frame[1]
        return [] if closing and text.rstrip().endswith(self._backend.id_to_token(closing[-1])) else closing

    def _plain_ids(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """Return the ids that go before a text, and those after it, with the end token last."""
        probe = self._backend.encode("a")
        end = self._tokenizer.eos_token_id
        own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        opening, closing = probe.ids[: own[0]], probe.ids[own[-1] + 1 :]
        if end is None and self._model.causal:
            raise InputError(
                f"the tokenizer in {self._model.tokenizer_folder} has no end token; set its eos_token"
            )
        return opening, closing if end is None or closing[-1:] == [end] else [*closing, end]

    @cached_property
    def _backend(self) -> Any:
        return self._tokenizer.backend_tokenizer

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = load_tokenizer(self._model.tokenizer_folder)
        tokenizer.chat_template = self._model.chat_templates or tokenizer.chat_template
        return tokenizer


def _texts(part: Part) -> list[str]:
    if isinstance(part, RenderedChat):
        return [transcript.text for transcript in part.transcripts]
    return [] if isinstance(part, list) else [part.text]
