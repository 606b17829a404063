"""Rows to documents: the kinds of row, and which of their tokens are targets."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from isoshard.data.documents import IGNORED, Document, Place
from isoshard.data.formats.chat import ChatTemplate, Span
from isoshard.data.formats.dialects import CHAT_FIELDS, Fields, present, string, to_messages, tools_of
from isoshard.data.formats.rows import MAX_ROW_CHARACTERS, LongText
from isoshard.data.formats.windows import Window, windows
from isoshard.errors import InputError
from isoshard.model.hf.folder import ModelFolder
from isoshard.model.hf.tokenizer import load_tokenizer

_KINDS = "text, messages, prompt and completion, instruction and output, or input_ids"


class Marked(NamedTuple):
    """A text of which only some spans are targets."""

    text: str
    targets: list[Span]
    is_chat: bool  # then the template has placed the special tokens


Part = Window | Marked | Document  # a row is one part, unless it is plain text of several windows


@contextmanager
def located(place: Place) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        is_located = str(error).startswith(str(place.file))
        raise InputError(str(error) if is_located else f"{place}: {error}") from None


class Encoder:
    """Loads the model's tokenizer only if a row needs it."""

    def __init__(self, model: ModelFolder) -> None:
        self._folder, self._arch = model.path, model.architecture
        self._end_tokens: set[int] = set()

    def parse(self, row: Any) -> Iterator[Part]:
        if isinstance(row, LongText):
            return windows(row.blocks, self._plain_ids)
        if not isinstance(row, dict):
            raise InputError(f"a row must be an object with {_KINDS}, but this is {row!r:.60}")
        fields = present(row)
        if "input_ids" in fields:
            return iter([self._tokenised(fields)])
        if "instruction" in fields and fields.keys() & {"output", "response"}:
            fields.pop("text", None)  # Alpaca's own files repeat the row there, in one prompt's wording
        elif fields.keys() & {"text", "completion", *CHAT_FIELDS[:-1]}:
            fields.pop("instruction", None)  # then it is just another field
        kinds = [kind for kind in (*CHAT_FIELDS, "completion", "text") if kind in fields]
        if len(kinds) > 1:
            raise InputError(f"the row has both {kinds[0]} and {kinds[1]}; keep the one to train on")
        if not kinds:
            raise InputError(f"a row needs {_KINDS}, but this one has {list(fields)!r:.200}")
        if kinds == ["text"]:
            return windows([string(fields["text"], "text")], self._plain_ids)
        if not self._arch.causal:
            raise InputError(f"a masked language model cannot learn from {kinds[0]}; give text or input_ids")
        marked = self._marked(fields, kinds[0])
        if len(marked.text) > MAX_ROW_CHARACTERS:
            raise InputError(
                f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters; split it"
            )
        return iter([marked])

    def encode(self, parts: Sequence[Part]) -> list[Document]:
        """Many at once, which the tokenizer spreads over the cores."""
        documents = {index: part for index, part in enumerate(parts) if isinstance(part, Document)}
        if plain := {index: part for index, part in enumerate(parts) if isinstance(part, Window)}:
            texts = [part.text for part in plain.values()]
            opening, closing = self._frame
            encodings = self._tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            for (index, part), encoding in zip(plain.items(), encodings, strict=True):
                ids = opening * part.is_first + encoding.ids[part.repeated :] + closing * part.is_last
                documents[index] = Document(ids)
        if marked := {index: part for index, part in enumerate(parts) if isinstance(part, Marked)}:
            texts = [part.text for part in marked.values()]
            encodings = self._tokenizer.backend_tokenizer.encode_batch(texts, add_special_tokens=False)
            for (index, row), encoding in zip(marked.items(), encodings, strict=True):
                documents[index] = self._document(row, encoding)
        return [documents[index] for index in range(len(parts))]

    def end_tokens(self) -> list[int]:
        """Returns the ids that ended the replies of the chats so far."""
        return sorted(self._end_tokens)

    def _marked(self, fields: Fields, kind: str) -> Marked:
        if kind == "completion":
            prompt, completion = (string(fields.get(name), name) for name in ("prompt", "completion"))
            return Marked(prompt + completion, [(len(prompt), len(prompt) + len(completion))], False)
        messages = to_messages(fields, kind)
        if kind == "instruction" and len(messages) == 2 and not self._tokenizer.chat_template:
            question, answer = (message["content"] for message in messages)
            return self._marked({"prompt": question + "\n\n", "completion": answer}, "completion")
        text, spans = self._template.render(messages, tools_of(fields))
        weights = [message.get("weight", 1) for message in messages if message["role"] == "assistant"]
        if any(weight not in (0, 1) for weight in weights):
            raise InputError(f"the replies' weights are {weights!r:.60}, but each must be 0 or 1")
        return Marked(
            string(text, "the chat"), [s for s, weight in zip(spans, weights, strict=True) if weight], True
        )

    def _tokenised(self, fields: Fields) -> Document:
        document = Document(fields["input_ids"], fields.get("labels"))
        types = fields.get("token_type_ids", [])
        if self._arch.token_types and (not isinstance(types, list) or any(types)):
            raise InputError("token_type_ids other than 0 are not implemented; give one segment a row")
        if (mask := fields.get("attention_mask")) is None:
            return document
        if not isinstance(mask, list) or len(mask) != len(document) or any(bit not in (0, 1) for bit in mask):
            raise InputError(f"attention_mask must be a 0 or 1 for each of the {len(document)} input_ids")
        is_real = np.array(mask, dtype=bool)  # the rest is padding
        return Document(document.ids[is_real], document.labels[is_real] if document.has_labels else None)

    def _document(self, row: Marked, encoding: Any) -> Document:
        starts, stops = np.array(encoding.offsets, dtype=np.int64).reshape(-1, 2).T
        is_target = np.zeros(len(starts), dtype=bool)
        for start, stop in row.targets:
            is_target |= (stops > start) & ((starts < stop) | (stops == stop))
        opening, closing = ([], []) if row.is_chat else self._frame
        ids = np.array(opening + encoding.ids + closing, dtype=np.int64)
        is_target = np.pad(is_target, (len(opening), len(closing)))
        is_target[len(ids) - bool(closing) :] = True
        if row.is_chat:
            last = ids[is_target & ~np.append(is_target[1:], False)]
            self._end_tokens |= set(last.tolist()) & self._added_ids
        return Document(ids, np.where(is_target, ids, IGNORED))

    def _plain_ids(self, text: str) -> list[int]:
        return self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before a text, and those after it, with the end token last."""
        probe = self._tokenizer.backend_tokenizer.encode("a")
        end = self._tokenizer.eos_token_id
        own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        opening, closing = probe.ids[: own[0]], probe.ids[own[-1] + 1 :]
        if end is None and self._arch.causal:
            raise InputError(f"the tokenizer in {self._folder} has no end token; set its eos_token")
        return opening, closing if end is None or closing[-1:] == [end] else [*closing, end]

    @cached_property
    def _added_ids(self) -> set[int]:
        return set(self._tokenizer.get_added_vocab().values())

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._folder)
