"""Tokenising files once, into a cache keyed on all that decides the tokens."""

import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

from filelock import FileLock

from isoshard.data.documents import Dataset
from isoshard.data.files import Split, find_files
from isoshard.data.formats.encode import Encoder
from isoshard.data.formats.rows import file_kind
from isoshard.data.model_facts import ModelFacts
from isoshard.data.store import write_dataset
from isoshard.errors import InputError
from isoshard.files import commit, writing
from isoshard.model.hf.folder import ModelFolder

DEFAULT_PIECE = 2048
_FORMAT = 7  # Raise it when the same files would give other tokens or targets.
_TOTALS_FILE = "totals.json"

Source = str | os.PathLike[str]


def load_data(
    files: Source | Sequence[Source],
    model: Source,
    *,
    seq_len: int | None = None,
    chat_template: Source | None = None,
    objective: str = "auto",
    label_names: Sequence[str] = (),
) -> Dataset:
    """Return the documents in ``files``, as ``model`` tokenises them. Call it before ``run``.

    ``chat_template`` is a Jinja file or another model, whose template takes the place of the model's own.
    ``objective`` is what the rows must suit. ``label_names`` fixes the classes of "classify" and their order.
    """
    paths = [files] if isinstance(files, str | os.PathLike) else files
    folder = ModelFolder.open(model, with_weights=False).with_chat_template(chat_template)
    return prepare(
        [Path(path) for path in paths], folder, seq_len, objective=objective, label_names=label_names
    )


def prepare(
    paths: Sequence[Path],
    model: ModelFolder,
    seq_len: int | None,
    split: Split = "train",
    *,
    objective: str = "auto",
    label_names: Sequence[str] = (),
) -> Dataset:
    """Return the documents of ``paths``, from the cache if it has them. A folder gives its ``split``."""
    piece = piece_length(model, seq_len)
    paths, skipped = find_files(paths, split)
    root = cache_root()
    root.mkdir(mode=0o700, parents=True, exist_ok=True)  # the tokens are the user's text
    label_names = tuple(label_names or model.label_names) if objective == "classify" else ()
    folder = root / _key(paths, model, seq_len, objective, label_names)
    with FileLock(folder.with_suffix(".lock")):
        if (totals := _sound_totals(folder)) is None:
            partial = folder.with_suffix(".partial")
            partial.mkdir(mode=0o700, exist_ok=True)
            try:
                with writing(folder):
                    totals = write_dataset(
                        partial, paths, _facts(model), seq_len, piece, objective, label_names
                    )
                    checked = totals | {"checksum": _checksum(partial, totals)}
                    (partial / _TOTALS_FILE).write_text(json.dumps(checked))
                    commit(partial, folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    for name in ("end_tokens", "first_dropped", "label_names"):
        totals[name] = tuple(totals[name])
    return Dataset(folder, **totals, seq_len=seq_len, files=paths, skipped_files=skipped)


def template_end_tokens(model: ModelFolder) -> list[int]:
    """Return the ids that end a plain reply under the model's chat template, if it has one."""
    encoder, chat = Encoder(_facts(model)), [{"role": role, "content": "a"} for role in ("user", "assistant")]
    with suppress(InputError):
        list(chain.from_iterable(encoder.encode(list(encoder.parse({"messages": chat})))))
    return encoder.end_tokens()


def piece_length(model: ModelFolder, seq_len: int | None) -> int:
    """Return the length into which plain text is cut."""
    limit = model.architecture.max_positions
    if seq_len is not None and not 2 <= seq_len <= limit:
        raise InputError(
            f"--seq-len is {seq_len}, but must be from 2 to the model's limit of {limit} positions"
        )
    return seq_len or min(DEFAULT_PIECE, limit)


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "isoshard"


def _facts(model: ModelFolder) -> ModelFacts:
    arch = model.architecture
    return ModelFacts(
        model.path,
        arch.vocabulary,
        arch.max_positions,
        arch.causal,
        bool(arch.token_types),
        model.mask_tokens,
        model.chat_templates,
    )


def _key(paths: Sequence[Path], model: ModelFolder, *settings: object) -> str:
    data = [(file_kind(path), _digest(path)) for path in paths]
    tokenizer = [(file.name, _digest(file)) for file in model.description_files()]
    key = (
        _FORMAT,
        version("transformers"),
        version("tokenizers"),
        data,
        tokenizer,
        model.chat_templates,
        settings,
    )
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _sound_totals(folder: Path) -> dict[str, Any] | None:
    """Return the totals of a cache entry, unless it is missing or any of its files is damaged."""
    try:
        totals = json.loads((folder / _TOTALS_FILE).read_bytes())
        return totals if totals.pop("checksum") == _checksum(folder, totals) else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _checksum(folder: Path, totals: dict[str, Any]) -> int:
    """A CRC reads the tokens faster than the key's hash reads the text that they came from."""
    checksum = zlib.crc32(json.dumps(totals).encode())
    for name in Dataset.FILES:
        with (folder / name).open("rb") as file:
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
    return checksum
