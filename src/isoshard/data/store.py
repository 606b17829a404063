"""Tokenising data files into the files of a ``Dataset``."""

import hashlib
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from isoshard.data.documents import Dataset, Document, Place
from isoshard.data.formats.encode import Encoder, Part, size_of
from isoshard.data.formats.rows import read_rows
from isoshard.data.formats.text_chunks import TextChunk
from isoshard.data.masking import possible_targets
from isoshard.data.model_facts import ModelFacts
from isoshard.errors import InputError

_BATCH_CHARACTERS = 1 << 20
_ROW_CHARACTERS = 64  # A row costs this much besides its text.


def write_dataset(
    folder: Path, paths: Sequence[Path], model: ModelFacts, seq_len: int | None, piece: int
) -> dict[str, Any]:
    """Write the documents of ``paths`` and return their totals. Plain text is cut into ``piece`` tokens."""
    encoder, file_numbers = Encoder(model), {path: number for number, path in enumerate(paths)}
    counts = Counter(tokens=0, targets=0, truncated=0, split_rows=0)
    digest, documents = hashlib.sha256(), 0
    with ExitStack() as stack:
        pairs, ends, row_ends, places = (
            stack.enter_context(open(folder / name, "wb")) for name in Dataset.FILES
        )
        for place, row in _rows(paths, encoder, piece):
            first = documents
            for document in _fitted(row, place, model, seq_len, counts):
                counts["tokens"] += len(document)
                labels = document.labels if document.has_labels else np.full(len(document), Dataset.NO_LABELS)
                data = np.stack([document.ids, labels], axis=1, dtype="<i4").tobytes()
                end = struct.pack("<q", counts["tokens"])
                pairs.write(data)
                ends.write(end)
                # Run folders keep the digest, so what goes into it can never change.
                digest.update(data + end + b"+" * (documents > first))
                documents += 1
            if documents > first:
                row_ends.write(struct.pack("<q", documents))
                places.write(struct.pack("<3q", file_numbers[place.file], place.row, place.line))
                counts["split_rows"] += documents > first + 1
    if not counts["targets"]:
        cause = (
            f"--seq-len {seq_len} cuts off every target"
            if counts["truncated"]
            else "chats need assistant replies"
        )
        raise InputError(f"{', '.join(map(str, paths)):.300}: no row has a target to learn from ({cause})")
    return {**counts, "digest": digest.hexdigest(), "end_tokens": encoder.end_tokens()}


def _fitted(
    row: Iterable[Document], place: Place, model: ModelFacts, seq_len: int | None, counts: Counter[str]
) -> Iterator[Document]:
    """Yield a row's documents within the length limit, and count their targets and whether it cut any."""
    limit, is_cut = seq_len or model.max_positions, False
    with _located(place):
        for number, document in enumerate(row):
            document.require_vocabulary(model.vocabulary)
            is_long = len(document) > limit
            if is_long and seq_len is None:
                raise InputError(
                    f"{len(document)} tokens are more than the model's {limit} positions; "
                    f"shorten the row, or pass --seq-len {limit} to drop its end"
                )
            if is_long:
                document, is_cut = document.part(0, limit), True
            targets = possible_targets(document, model)
            counts["targets"] += targets
            # A chat's later documents would otherwise repeat its start, with nothing to learn.
            if len(document) and (targets or not (is_long and number)):
                yield document
    counts["truncated"] += is_cut


def _rows(paths: Sequence[Path], encoder: Encoder, piece: int) -> Iterator[tuple[Place, Iterable[Document]]]:
    """Yield each row's place and documents. Each piece of a plain text counts as a row."""
    left = np.empty(0, dtype=np.int64)
    for batch in _batches(paths, encoder):
        for (place, part), documents in zip(batch, encoder.encode([part for _, part in batch]), strict=True):
            if not isinstance(part, TextChunk):
                yield place, documents
                continue
            ids = np.concatenate([left, *(document.ids for document in documents)])
            end = len(ids) if part.is_last else len(ids) // piece * piece
            yield from ((place, [Document(ids[start : start + piece])]) for start in range(0, end, piece))
            left = ids[end:]


def _batches(paths: Sequence[Path], encoder: Encoder) -> Iterator[list[tuple[Place, Part]]]:
    batch, characters = [], 0
    for place, row in chain.from_iterable(map(read_rows, paths)):
        for part in _parts(encoder, row, place):
            batch.append((place, part))
            characters += _ROW_CHARACTERS + size_of(part)
            if characters >= _BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
    yield batch


def _parts(encoder: Encoder, row: object, place: Place) -> Iterator[Part]:
    with _located(place):
        yield from encoder.parse(row)


@contextmanager
def _located(place: Place) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        is_located = str(error).startswith(f"{place.file},")
        raise InputError(str(error) if is_located else f"{place}: {error}") from None
