"""Rows to documents: their tokens, and which of those are targets."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding

from isoshard.data.documents import IGNORED, Document
from isoshard.data.formats.chat_tokens import ChatEncoder, RenderedChat, labelled, token_span
from isoshard.data.formats.comparisons import RatedRow, read_group, read_pair, shared_length
from isoshard.data.formats.dialects import Fields, present, string, to_chat
from isoshard.data.formats.fields import (
    KINDS,
    kind_of,
    labelled_field,
    require_nothing_unused,
    require_only_text,
)
from isoshard.data.formats.kinds import SCORING_OBJECTIVES, ObjectiveCheck, RowKind, label_of
from isoshard.data.formats.labels import Classes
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


class LabelledText(NamedTuple):
    """A text to classify stays in one piece, and gets only the tokens that the tokenizer adds in use."""

    text: str


Single = Completion | LabelledText | RenderedChat | list[Document]
Part = TextChunk | Single | RatedRow[Single]  # A row is one part, unless it is plain text of several chunks.
Encoded = Iterable[Document] | RatedRow[list[Document]]


def size_of(part: Part) -> int:
    """Return the part's characters, or its tokens if it has no text."""
    if isinstance(part, RatedRow):
        return sum(map(size_of, part.completions))
    return sum(map(len, part if isinstance(part, list) else _texts(part)))


class Encoder:
    """It encodes rows for one model and one objective. It loads the tokenizer only if a row needs it."""

    def __init__(self, model: ModelFacts, objective: str = "sft", label_names: Sequence[str] = ()) -> None:
        self._model, self._check, self.classes = model, ObjectiveCheck(objective), Classes(label_names)
        self._chat_encoders: dict[str, ChatEncoder] = {}

    @property
    def objective(self) -> str:
        """Return the objective, which for "auto" is known once a row has been parsed."""
        return self._check.objective

    def parse(self, row: Any) -> Iterable[Part]:
        """Do all that comes before tokenising, and so all that can refuse the row's form."""
        if isinstance(row, LongText):
            self._check.admit({"text": ""})
            return text_chunks(row.blocks, self._plain_ids)
        if not isinstance(row, dict):
            raise InputError(f"a row must be an object with {KINDS}, but this is {row!r:.60}")
        fields = present(row)
        if (row_kind := self._check.admit(fields)) is not RowKind.PLAIN:
            rated = (
                self._labelled(fields) if row_kind is RowKind.LABELLED else self._compared(fields, row_kind)
            )
            require_row_length(size_of(rated))
            return [rated]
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

    def encode(self, parts: Sequence[Part]) -> Iterator[Encoded]:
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
            elif isinstance(part, RatedRow):
                completions = [list(self._documents(one, with_offsets)) for one in part.completions]
                if all(isinstance(one, Completion) for one in part.completions):
                    completions = _from_one_prompt([document for (document,) in completions])
                yield RatedRow(completions, *part[1:])
            else:
                yield self._documents(part, with_offsets)

    def end_tokens(self) -> list[int]:
        """Return the ids that ended the replies of the chats so far."""
        return sorted({token for encoder in self._chat_encoders.values() for token in encoder.end_tokens})

    def _documents(self, part: Single, encodings: Iterator[Encoding]) -> Iterable[Document]:
        if isinstance(part, Completion):
            return [self._completion(part, next(encodings))]
        if isinstance(part, LabelledText):
            ids = next(encodings).ids
            return [Document(self._opening_for(ids) + ids + self._frame[1])]
        if isinstance(part, RenderedChat):
            encoded = [part.encoder.documents(one, next(encodings)) for one in part.transcripts]
            return (document for documents in encoded for document in documents)
        return part

    def _labelled(self, fields: Fields) -> RatedRow[Single]:
        name, label = labelled_field(fields), [float(self.classes.number(label_of(fields)))]
        if name == "input_ids":
            tokens = {one: fields[one] for one in (name, "attention_mask", "token_type_ids") if one in fields}
            documents = token_documents(tokens, self._model.causal, self._model.has_token_types)
            return RatedRow([documents or [Document([])]], label)
        if name != "text":
            return RatedRow([self._dialogue(fields, name)], label)
        require_nothing_unused(fields, name, [string(fields[name], name)], is_chat=False)
        return RatedRow([LabelledText(fields[name])], label, closing_tokens=len(self._frame[1]))

    def _compared(self, fields: Fields, row_kind: RowKind) -> RatedRow[Single]:
        is_scored = self.objective in SCORING_OBJECTIVES
        if not (self._model.causal or is_scored):
            remedy = "pass --objective reward" if row_kind is RowKind.PAIR else "use a causal model"
            raise InputError(f"a masked language model cannot learn by {self.objective}; {remedy}")
        require_only_text(fields)
        row = read_pair(fields, not is_scored) if row_kind is RowKind.PAIR else read_group(fields)
        parts: list[Single] = [
            [one] if isinstance(one, Document) else self._dialogue(one, kind_of(one))
            for one in row.completions
        ]
        return RatedRow(parts, *row[1:])

    def _dialogue(self, fields: Fields, kind: str) -> Completion | RenderedChat:
        has_lists = any(isinstance(fields.get(name), list) for name in ("prompt", "completion"))
        if kind == "completion" and not (has_lists or self._model.chat_templates):
            prompt, completion = (string(fields.get(name), name) for name in ("prompt", kind))
            require_nothing_unused(fields, kind, [prompt, completion], is_chat=False)
            return Completion(prompt + completion, len(prompt))
        chat = to_chat(fields, kind)
        texts = [message["content"] for message in chat.messages]
        require_nothing_unused(fields, kind, texts, is_chat=True)
        if self.objective in SCORING_OBJECTIVES:  # A chat is scored as the template prints the whole of it.
            chat = chat._replace(learnt=[])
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
        closing = self._closing
        return [] if closing and text.rstrip().endswith(self._backend.id_to_token(closing[-1])) else closing

    def _plain_ids(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """Return the ids that the tokenizer puts before a text, and those that it puts after it."""
        probe = self._backend.encode("a")
        own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        return probe.ids[: own[0]], probe.ids[own[-1] + 1 :]

    @cached_property
    def _closing(self) -> list[int]:
        """Return the ids that go after a text that is learnt, with the end token last."""
        closing, end = self._frame[1], self._tokenizer.eos_token_id
        if end is None and self._model.causal:
            raise InputError(
                f"the tokenizer in {self._model.tokenizer_folder} has no end token; set its eos_token"
            )
        return closing if end is None or closing[-1:] == [end] else [*closing, end]

    @cached_property
    def _backend(self) -> Any:
        return self._tokenizer.backend_tokenizer

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = load_tokenizer(self._model.tokenizer_folder)
        tokenizer.chat_template = self._model.chat_templates or tokenizer.chat_template
        return tokenizer


def _from_one_prompt(documents: list[Document]) -> list[list[Document]]:
    """Start all the completions' targets at one token, since a prompt's end may merge with only some."""
    first_ids = documents[0].ids.tolist()
    start = min(
        min(int(np.argmax(one.labels != IGNORED)), shared_length(first_ids, one.ids.tolist()))
        for one in documents
    )
    for document in documents:
        own_start = np.argmax(document.labels != IGNORED)
        document.labels[start:own_start] = document.ids[start:own_start]
    return [[Document(document.ids, document.labels)] for document in documents]


def _texts(part: Part) -> list[str]:
    if isinstance(part, RatedRow):
        return [text for one in part.completions for text in _texts(one)]
    if isinstance(part, RenderedChat):
        return [transcript.text for transcript in part.transcripts]
    return [] if isinstance(part, list) else [part.text]
