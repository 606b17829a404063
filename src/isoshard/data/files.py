"""Finding the data files that the user's paths stand for."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from isoshard.data.formats.rows import LOCK_FILE, require_readable
from isoshard.errors import InputError

Split = Literal["train", "held-out"]

_DOCUMENTATION = re.compile(r"(?i)(readme|licen[sc]e)(\.txt|\.rst)?|.*\.md|thumbs\.db|desktop\.ini")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


class DataFiles(NamedTuple):
    """The ``skipped`` files are those of a folder that belong to another split."""

    used: tuple[Path, ...]
    skipped: tuple[Path, ...]


def find_files(paths: Sequence[Path], split: Split) -> DataFiles:
    """A file stands for itself, and a folder for the files of ``split`` in and below it, by name."""
    used: list[Path] = []
    skipped: list[Path] = []
    for path in paths:
        if not path.exists():
            raise InputError(f"data file {path} does not exist")
        if not path.is_dir():
            used.append(path)
            continue
        splits = _splits(path, list(_walk(path, ())))
        wanted = _wanted(path, set(splits.values()), split)
        for file, its_split in splits.items():
            (used if its_split in wanted else skipped).append(file)
    for file in used:
        require_readable(file)
    return DataFiles(tuple(used), tuple(skipped))


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if folder.resolve() in above:
        raise InputError(f"{folder} is a link to a folder that holds it; remove the link")
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "_")) or (path / LOCK_FILE).exists():  # It is hidden, or a run.
            continue
        if path.is_dir():
            yield from _walk(path, (*above, folder.resolve()))
        elif not _DOCUMENTATION.fullmatch(path.name):
            yield path


def _splits(folder: Path, files: Sequence[Path]) -> dict[Path, str | None]:
    """Return the split that each file's path names, if it names one.

    Beside a train split, any word of the path counts. Otherwise a name must say nothing else, so that a
    corpus keeps its "test-pilots.txt".
    """
    names = {file: [_words(part) for part in file.relative_to(folder).parts] for file in files}
    splits = {file: _first_split(parts) for file, parts in names.items()}
    if "train" in splits.values():
        return splits
    return {
        file: _first_split([words for words in parts if len(words) == 1]) for file, parts in names.items()
    }


def _words(name: str) -> list[str]:
    """Return the words of a name, without its shard's number and its extension."""
    return re.findall(r"[^\W\d_]+", re.sub(r"\d-of-\d.*|\.\w+(\.gz)?$", "", name.lower()))


def _first_split(parts: list[list[str]]) -> str | None:
    return next((_SPLIT_WORDS[word] for words in parts for word in words if word in _SPLIT_WORDS), None)


def _wanted(folder: Path, present: set[str | None], split: Split) -> set[str | None]:
    if not present:
        raise InputError(f"the folder {folder} has no data files")
    choices: list[set[str | None]] = (
        [{"train", None}] if split == "train" else [{"validation"}, {"test"}, {None}]
    )
    for choice in choices:
        if choice & present:
            return choice
    names = " and a ".join(sorted(map(str, present)))
    raise InputError(
        f"the folder {folder} has only a {names} split; name its files to use them as {split} data"
    )
