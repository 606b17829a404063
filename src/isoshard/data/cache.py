"""Tokenising files once, into a cache keyed on all that decides the tokens."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from itertools import chain
from pathlib import Path

import numpy as np
from filelock import FileLock

from isoshard.data.documents import Dataset, Document, Place
from isoshard.data.files import Split, find_files
from isoshard.data.formats.encode import Encoder, Part, located
from isoshard.data.formats.rows import file_kind, read_rows
from isoshard.data.formats.windows import Window
from isoshard.data.masking import possible_targets
from isoshard.errors import InputError
from isoshard.files import commit, writing
from isoshard.model.hf.folder import ModelFolder

DEFAULT_PIECE = 2048
_FORMAT = 5  # raise it when the same files would give other tokens or targets
_BATCH_CHARACTERS = 1 << 20
_ROW_CHARACTERS = 64  # what a row costs besides its text

Source = str | os.PathLike[str]


def load_data(files: Source | Sequence[Source], model: Source, *, seq_len: int | None = None) -> Dataset:
    """The documents in ``files``, as ``model`` tokenises them. Call it before ``run`` and pass the result."""
    paths = [files] if isinstance(files, str | os.PathLike) else files
    return prepare([Path(path) for path in paths], ModelFolder.open(model, with_weights=False), seq_len)


def prepare(
    paths: Sequence[Path], model: ModelFolder, seq_len: int | None, split: Split = "train"
) -> Dataset:
    piece_length(model, seq_len)
    paths, skipped = find_files(paths, split)
    root = cache_root()
    root.mkdir(mode=0o700, parents=True, exist_ok=True)  # the tokens are the user's text
    folder = root / _key(paths, model, seq_len)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            partial.mkdir(mode=0o700, exist_ok=True)
            try:
                with writing(folder):
                    _write(partial, paths, model, seq_len)
                    commit(partial, folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    counts = json.loads((folder / "counts.json").read_bytes())
    counts["end_tokens"] = tuple(counts["end_tokens"])
    return Dataset(folder, **counts, seq_len=seq_len, files=paths, skipped_files=skipped)


def piece_length(model: ModelFolder, seq_len: int | None) -> int:
    """The length into which plain text is cut."""
    limit = model.architecture.max_positions
    if seq_len is not None and not 2 <= seq_len <= limit:
        raise InputError(
            f"--seq-len is {seq_len}, but must be from 2 to the model's limit of {limit} positions"
        )
    return seq_len or min(DEFAULT_PIECE, limit)


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "isoshard"


def _key(paths: Sequence[Path], model: ModelFolder, seq_len: int | None) -> str:
    data = [(file_kind(path), _digest(path)) for path in paths]
    tokenizer = [(file.name, _digest(file)) for file in model.description_files()]
    key = _FORMAT, version("transformers"), version("tokenizers"), data, tokenizer, seq_len
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _write(folder: Path, paths: Sequence[Path], model: ModelFolder, seq_len: int | None) -> None:
    tokens = targets = truncated = 0
    digest = hashlib.sha256()
    limit = seq_len or model.architecture.max_positions
    encoder, numbers = Encoder(model), {path: number for number, path in enumerate(paths)}
    with (
        open(folder / Dataset.TOKENS_FILE, "wb") as pairs,
        open(folder / Dataset.ENDS_FILE, "wb") as ends,
        open(folder / Dataset.PLACES_FILE, "wb") as places,
    ):
        for place, document in _documents(paths, encoder, piece_length(model, seq_len)):
            with located(place):
                document.require_vocabulary(model.architecture.vocabulary)
                if len(document) > limit and seq_len is None:
                    raise InputError(
                        f"{len(document)} tokens are more than the model's {limit} positions; "
                        f"shorten the row, or pass --seq-len {limit} to drop its end"
                    )
                if len(document) > limit:
                    document, truncated = document.part(0, limit), truncated + 1
                tokens = tokens + len(document)
                targets = targets + possible_targets(document, model)
            if len(document):
                labels = document.labels if document.has_labels else np.full(len(document), Dataset.NO_LABELS)
                data = np.stack([document.ids, labels], axis=1, dtype="<i4").tobytes()
                end = tokens.to_bytes(8, "little")
                pairs.write(data)
                ends.write(end)
                places.write(np.array([numbers[place.file], place.row, place.line], "<i8").tobytes())
                digest.update(data + end)  # run folders keep this, so what goes into it can never change
    if not targets:
        cause = f"--seq-len {seq_len} cuts off every target" if truncated else "chats need assistant replies"
        raise InputError(f"{', '.join(map(str, paths)):.300}: no row has a target to learn from ({cause})")
    counts = {"tokens": tokens, "targets": targets, "truncated": truncated, "digest": digest.hexdigest()}
    (folder / "counts.json").write_text(json.dumps(counts | {"end_tokens": encoder.end_tokens()}))


def _documents(paths: Sequence[Path], encoder: Encoder, piece: int) -> Iterator[tuple[Place, Document]]:
    """Each row's place and document. Plain text gives one for each ``piece`` tokens."""
    left = np.empty(0, dtype=np.int64)
    for batch in _batches(paths, encoder):
        for (place, part), document in zip(batch, encoder.encode([part for _, part in batch]), strict=True):
            if not isinstance(part, Window):
                yield place, document
                continue
            ids = np.concatenate([left, document.ids])
            end = len(ids) if part.is_last else len(ids) // piece * piece
            yield from ((place, Document(ids[start : start + piece])) for start in range(0, end, piece))
            left = ids[end:]


def _batches(paths: Sequence[Path], encoder: Encoder) -> Iterator[list[tuple[Place, Part]]]:
    batch, characters = [], 0
    for place, row in chain.from_iterable(map(read_rows, paths)):
        for part in _parts(encoder, row, place):
            batch.append((place, part))
            characters += _ROW_CHARACTERS + len(part if isinstance(part, Document) else part.text)
            if characters >= _BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
    yield batch


def _parts(encoder: Encoder, row: object, place: Place) -> Iterator[Part]:
    with located(place):
        yield from encoder.parse(row)
