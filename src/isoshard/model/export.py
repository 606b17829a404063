"""Writing folders that appear whole or not at all, and safetensors files one tensor at a time."""

import hashlib
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from isoshard.errors import RunError
from isoshard.model.folder import DTYPES, WEIGHTS, WEIGHTS_INDEX

FILE_BYTES = 5 * 10**9
_WEIGHT_FILES = re.compile(r"model\.safetensors(\.index\.json)?|model-\d{5}-of-\d{5}\.safetensors")
CODES = {dtype: code for code, dtype in DTYPES.items()}


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """The error of a full disk names no file by itself."""
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def appearing_whole(out: Path) -> Iterator[Path]:
    """A folder to fill, which then becomes ``out``. Of an earlier ``out``, only others' files are kept."""
    partial = scratch_path(out)
    try:
        with writing(out):
            partial.mkdir(parents=True)
            yield partial
            for extra in out.iterdir() if out.exists() else ():
                if (partial / extra.name).exists() or _WEIGHT_FILES.fullmatch(extra.name):
                    continue
                if extra.is_dir() and not extra.is_symlink():
                    shutil.copytree(extra, partial / extra.name, symlinks=True)
                else:
                    shutil.copy2(extra, partial / extra.name, follow_symlinks=False)
            commit(partial, out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def scratch_path(path: Path, unique: str | None = None) -> Path:
    return path.with_name(f".{path.name}-{unique or uuid.uuid4().hex[:8]}.partial")


def commit(partial: Path, out: Path) -> None:
    """Put a file or folder in its place once it is on the disk, and only then let the old one go."""
    for path in (*partial.rglob("*"), partial):
        if not path.is_symlink():
            sync(path)
    old = scratch_path(out)
    if out.is_dir() and any(out.iterdir()):
        out.rename(old)
    partial.replace(out)
    sync(out.parent)
    shutil.rmtree(old, ignore_errors=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_weights(folder: Path, entries: Mapping[str, Entry], tensor_of: Callable[[str], Tensor]) -> None:
    """In one file or several, as Hugging Face has them. The tensors are fetched in order."""
    parts: list[dict[str, Entry]] = [{}]
    used = 0
    for name, entry in entries.items():
        if used and used + entry.size > FILE_BYTES:
            parts.append({})
            used = 0
        parts[-1][name], used = entry, used + entry.size
    files: dict[str, str] = {}
    for number, part in enumerate(parts, start=1):
        file = WEIGHTS if len(parts) == 1 else f"model-{number:05}-of-{len(parts):05}.safetensors"
        files |= dict.fromkeys(part, file)
        write_safetensors(folder / file, part, tensor_of)
    if len(parts) > 1:
        index = {
            "metadata": {"total_size": sum(entry.size for entry in entries.values())},
            "weight_map": files,
        }
        (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2))


def write_safetensors(path: Path, entries: Mapping[str, Entry], tensor_of: Callable[[str], Tensor]) -> str:
    """Returns the file's SHA-256. The library writes only from memory, and so needs room for it all."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    used, digest = 0, hashlib.sha256()
    for name, entry in entries.items():
        header[name] = {
            "dtype": CODES[entry.dtype],
            "shape": entry.shape,
            "data_offsets": (used, used + entry.size),
        }
        used += entry.size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as stream:

        def write(data: bytes | memoryview) -> None:
            stream.write(data)
            digest.update(data)

        write(len(text).to_bytes(8, "little") + text)
        for name, entry in entries.items():
            write(tensor_of(name).to("cpu", entry.dtype).contiguous().view(-1).view(torch.uint8).numpy().data)
        stream.flush()
        os.fsync(stream.fileno())
    return digest.hexdigest()
