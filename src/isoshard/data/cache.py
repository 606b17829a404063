"""Tokenising files once, into a cache keyed on all that decides the tokens."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
from filelock import FileLock

from isoshard.data.documents import Dataset, Document
from isoshard.data.encode import Encoder, Text, located
from isoshard.data.objective import possible_targets
from isoshard.data.rows import read_rows, require_readable
from isoshard.errors import InputError
from isoshard.model.folder import ModelFolder

DEFAULT_PIECE = 2048
_FORMAT = 2  # raise it when the same files would give other tokens or targets
_BATCH_CHARACTERS = 1 << 20

Source = str | os.PathLike[str]


def load_data(files: Source | Sequence[Source], model: Source, *, seq_len: int | None = None) -> Dataset:
    """The documents in ``files``, as ``model`` tokenises them. Call it before ``run`` and pass the result."""
    paths = [files] if isinstance(files, str | os.PathLike) else files
    return prepare([Path(path) for path in paths], ModelFolder.open(model, with_weights=False), seq_len)


def prepare(paths: Sequence[Path], model: ModelFolder, seq_len: int | None) -> Dataset:
    piece_length(model, seq_len)
    for path in paths:
        require_readable(path)
    root = cache_root()
    root.mkdir(mode=0o700, parents=True, exist_ok=True)  # the tokens are the user's text
    folder = root / _key(paths, model, seq_len)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            partial.mkdir(mode=0o700, exist_ok=True)
            try:
                _write(partial, paths, model, seq_len)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return Dataset(folder, **json.loads((folder / "counts.json").read_bytes()))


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
    data = [(path.suffix.lower(), _digest(path)) for path in paths]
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
    limit = model.architecture.max_positions
    tokens = targets = truncated = 0
    with open(folder / Dataset.TOKENS_FILE, "wb") as pairs, open(folder / Dataset.ENDS_FILE, "wb") as ends:
        for place, document, is_plain_text in _documents(paths, Encoder(model)):
            with located(place):
                document.require_vocabulary(model.architecture.vocabulary)
            longest = piece_length(model, seq_len) if is_plain_text else seq_len or limit
            if len(document) > longest and not is_plain_text:
                if seq_len is None:
                    raise InputError(
                        f"{place}: {len(document)} tokens are more than the model's {limit} positions; "
                        f"shorten the row, or pass --seq-len {limit} to drop its end"
                    )
                document, truncated = document.part(0, longest), truncated + 1
            for start in range(0, len(document), longest):
                piece = document if len(document) <= longest else document.part(start, start + longest)
                labels = piece.labels if piece.has_labels else np.full(len(piece), Dataset.NO_LABELS)
                pairs.write(np.stack([piece.ids, labels], axis=1, dtype="<i4").data)
                with located(place):
                    tokens, targets = tokens + len(piece), targets + possible_targets(piece, model)
                ends.write(tokens.to_bytes(8, "little"))
    if not targets:
        cause = f"--seq-len {seq_len} cuts off every target" if truncated else "chats need assistant replies"
        raise InputError(f"{', '.join(map(str, paths))}: no row has a target to learn from ({cause})")
    (folder / "counts.json").write_text(
        json.dumps({"tokens": tokens, "targets": targets, "truncated": truncated})
    )


def _documents(paths: Sequence[Path], encoder: Encoder) -> Iterator[tuple[str, Document, bool]]:
    """Each row's place and document, and whether it is plain text."""
    for batch in _batches(paths, encoder):
        for (place, row), document in zip(batch, encoder.encode([row for _, row in batch]), strict=True):
            yield place, document, isinstance(row, Text) and row.targets is None


def _batches(paths: Sequence[Path], encoder: Encoder) -> Iterator[list[tuple[str, Text | Document]]]:
    batch, characters = [], 0
    for path in paths:
        for place, fields in read_rows(path):
            with located(place):
                row = encoder.parse(fields)
            batch.append((place, row))
            characters += 1 + len(row.text if isinstance(row, Text) else row)
            if characters >= _BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
    yield batch
