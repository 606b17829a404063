"""Writing files and folders that appear whole or not at all."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from isoshard.errors import RunError

Json = dict[str, Any]


def is_used(path: Path) -> bool:
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name ``path`` in a failure to write, since the error of a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def appearing_whole(out: Path, outdated: str = "") -> Iterator[Path]:
    """Give a folder to fill, which then becomes ``out``.

    The files of an earlier ``out`` are kept, but for those written anew and those that match ``outdated``.
    """
    partial = scratch_path(out)
    try:
        with writing(out):
            partial.mkdir(parents=True)
            yield partial
            for extra in out.iterdir() if out.exists() else ():
                if (partial / extra.name).exists() or re.fullmatch(outdated, extra.name):
                    continue
                if extra.is_dir() and not extra.is_symlink():
                    shutil.copytree(extra, partial / extra.name, symlinks=True)
                else:
                    shutil.copy2(extra, partial / extra.name, follow_symlinks=False)
            commit(partial, out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def replace_file(path: Path, contents: bytes) -> None:
    partial = scratch_path(path)
    try:
        with writing(path):
            partial.write_bytes(contents)
            commit(partial, path)
    finally:
        partial.unlink(missing_ok=True)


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
