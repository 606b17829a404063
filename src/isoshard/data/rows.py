"""Files to rows, each with the place to name if it turns out wrong."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from isoshard.errors import InputError

Rows = Iterator[tuple[str, Any]]

_ENCODING = "utf-8-sig"
_COLUMNS: tuple[str, ...] = ("text", "messages", "tools", "prompt", "completion", "input_ids", "labels")
_COLUMNS += ("attention_mask", "token_type_ids")


def require_readable(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"data file {path} {'is a folder' if path.is_dir() else 'does not exist'}")
    if path.suffix.lower() not in _READERS:
        raise InputError(f"{path}: data files must end in {', '.join(_READERS)}")


def read_rows(path: Path) -> Rows:
    empty = True
    try:
        for row in _READERS[path.suffix.lower()](path):
            empty = False
            yield row
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 ({error.reason}); save it as UTF-8") from None
    if empty:
        raise InputError(f"{path} is empty")


def _json_lines(path: Path) -> Rows:
    with path.open(encoding=_ENCODING) as lines:
        for number, line in enumerate(lines, start=1):
            if line.strip():
                yield f"{path}, line {number}", _decode(line.rstrip(), path, number)


def _json(path: Path) -> Rows:
    """An array of rows, or a row on each line. People save both under both extensions."""
    with path.open(encoding=_ENCODING) as file:
        is_array = file.read(4096).lstrip().startswith("[")
    if not is_array:
        yield from _json_lines(path)
        return
    for number, row in enumerate(_decode(path.read_text(_ENCODING), path, 1), start=1):
        yield f"{path}, row {number}", row


def _decode(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(
            f"{path}, line {line}: not valid JSON at column {error.colno}: {error.msg}"
        ) from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}, line {first_line}: cannot be read as JSON: {error}") from None


def _parquet(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            columns = [name for name in file.schema_arrow.names if name in _COLUMNS] or None
            rows = (row for batch in file.iter_batches(1024, columns=columns) for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def _text(path: Path) -> Rows:
    if text := path.read_text(_ENCODING):
        yield str(path), {"text": text}


_READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _json,
    ".json": _json,
    ".parquet": _parquet,
    ".txt": _text,
}
