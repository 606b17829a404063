"""Tokenising data files into the files of a ``Dataset``."""

import hashlib
import json
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from isoshard.data.documents import RATING, Dataset, Document, Place
from isoshard.data.fitting import Completions, Fitter
from isoshard.data.formats.comparisons import RatedRow
from isoshard.data.formats.encode import Encoded, Encoder, Part, size_of
from isoshard.data.formats.rows import read_rows
from isoshard.data.formats.text_chunks import TextChunk
from isoshard.data.model_facts import ModelFacts
from isoshard.errors import InputError

_BATCH_CHARACTERS = 1 << 20
_ROW_CHARACTERS = 64  # A row costs this much besides its text.
_RATINGS_AT_ONCE = 1 << 16


def write_dataset(
    folder: Path,
    paths: Sequence[Path],
    model: ModelFacts,
    seq_len: int | None,
    piece: int,
    objective: str,
    label_names: Sequence[str],
) -> dict[str, Any]:
    """Write the documents of ``paths`` and return their totals. Plain text is cut into ``piece`` tokens."""
    file_numbers = {path: number for number, path in enumerate(paths)}
    encoder, fitter = Encoder(model, objective, label_names), Fitter(model, seq_len)
    with ExitStack() as stack:
        writer = _Writer([stack.enter_context(open(folder / name, "wb")) for name in Dataset.FILES])
        for place, row in _rows(paths, encoder, piece):
            origin = file_numbers[place.file], place.row, place.line
            with _located(place):
                if not isinstance(row, RatedRow):
                    writer.add(fitter.plain(row), origin)
                elif completions := fitter.rated(row, encoder.objective):
                    writer.add(chain(*completions), origin, len(completions))
                    writer.rate(completions, row)
                else:
                    writer.drop(origin)
    counts, files = {**writer.counts, **fitter.counts}, f"{', '.join(map(str, paths)):.300}"
    if not counts["targets"]:
        raise InputError(f"{files}: no row has a target to learn from ({_why_no_target(counts, seq_len)})")
    names: tuple[str, ...] = ()
    if encoder.objective == "classify":
        names = encoder.classes.names()
        if len(names) < 2:
            raise InputError(f"{files}: there is only the label {names[0]!r:.60}, but two or more are needed")
        _renumber(folder / Dataset.RATINGS_FILE, encoder.classes.final_numbers())
    # Run folders keep the digest, so what goes into it can never change. Plain rows add nothing here.
    for name in (Dataset.RATINGS_FILE, Dataset.LOGPROBS_FILE):
        with open(folder / name, "rb") as file:
            while block := file.read(1 << 20):
                writer.digest.update(block)
    writer.digest.update(json.dumps(names).encode() if names else b"")
    return counts | {
        "digest": writer.digest.hexdigest(),
        "end_tokens": encoder.end_tokens(),
        "first_dropped": writer.first_dropped,
        "objective": encoder.objective,
        "label_names": names,
    }


class _Writer:
    """It appends rows to the open ``Dataset.FILES``. A row's ``origin`` is its file, number and line."""

    def __init__(self, files: Sequence[IO[bytes]]) -> None:
        self._pairs, self._ends, self._row_ends, self._places, self._ratings, self._logprobs = files
        self.counts = Counter(tokens=0, split_rows=0, dropped=0)
        self.digest, self._documents = hashlib.sha256(), 0
        self.first_dropped: tuple[int, ...] = ()

    def add(self, documents: Iterable[Document], origin: tuple[int, ...], completions: int = 1) -> None:
        first = self._documents
        for document in documents:
            self.counts["tokens"] += len(document)
            labels = document.labels if document.has_labels else np.full(len(document), Dataset.NO_LABELS)
            data = np.stack([document.ids, labels], axis=1, dtype="<i4").tobytes()
            end = struct.pack("<q", self.counts["tokens"])
            self._pairs.write(data)
            self._ends.write(end)
            self.digest.update(data + end + b"+" * (self._documents > first))
            self._documents += 1
        if self._documents > first:
            self._row_ends.write(struct.pack("<q", self._documents))
            self._places.write(struct.pack("<3q", *origin))
            self.counts["split_rows"] += self._documents > first + completions

    def rate(self, completions: Completions, row: RatedRow[list[Document]]) -> None:
        """Write what ``row`` says about its ``completions``, which may have been cut since."""
        for index, documents in enumerate(completions):
            start = -1
            if row.sampler_logprobs:  # Such a completion is always one document.
                start = self._logprobs.tell() // 8
                kept = row.sampler_logprobs[index][: documents[0].targets]
                self._logprobs.write(kept.astype("<f8").tobytes())
            records = [(index, row.ratings[index], start)] * len(documents)
            self._ratings.write(np.array(records, dtype=RATING).tobytes())

    def drop(self, origin: tuple[int, ...]) -> None:
        self.counts["dropped"] += 1
        self.first_dropped = self.first_dropped or origin


def _why_no_target(counts: dict[str, int], seq_len: int | None) -> str:
    if counts["dropped"]:
        return f"--seq-len {seq_len} leaves no row anything to compare"
    if counts["truncated"]:
        return f"--seq-len {seq_len} cuts off every target"
    return "chats need assistant replies"


def _renumber(file: Path, numbers: list[int]) -> None:
    """Replace each class in a file of ratings with its final number."""
    classes, table = np.memmap(file, dtype=RATING, mode="r+")["rating"], np.array(numbers)
    for start in range(0, len(classes), _RATINGS_AT_ONCE):
        some = classes[start : start + _RATINGS_AT_ONCE]
        some[:] = table[some.astype(np.int64)]


def _rows(paths: Sequence[Path], encoder: Encoder, piece: int) -> Iterator[tuple[Place, Encoded]]:
    """Yield each row's place and documents. Each piece of a plain text counts as a row."""
    left = np.empty(0, dtype=np.int64)
    for batch in _batches(paths, encoder):
        for (place, part), documents in zip(batch, encoder.encode([part for _, part in batch]), strict=True):
            if isinstance(documents, RatedRow) or not isinstance(part, TextChunk):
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
