"""Files to rows, each with the place to name if it turns out wrong. Nothing reads a whole file at once."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple

from isoshard.data.documents import Place
from isoshard.data.formats.fields import FIELDS
from isoshard.errors import InputError

MAX_ROW_CHARACTERS = 1 << 26
MAX_NESTING = 100
LOCK_FILE = ".isoshard-lock"  # Every run's folder has one.

_BLOCK = 1 << 16
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # The latter stand for bytes that are not UTF-8.
_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters; split it"
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"

RowStream = Iterator[tuple[Place, Any]]


class LongText(NamedTuple):
    """A text file is one row, which is read in blocks."""

    blocks: Iterator[str]


def require_readable(file: Path) -> None:
    if file_kind(file).removesuffix(".gz") not in _READERS:
        raise InputError(f"{file}: data files must end in {', '.join(_READERS)}, with or without .gz")
    if not file.is_file():
        raise InputError(f"{file} is not a regular file, and data is read more than once")


def require_row_length(characters: int) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise InputError(_TOO_LONG)


def file_kind(path: Path) -> str:
    return "".join(path.suffixes[-2 if path.suffix.lower() == ".gz" else -1 :]).lower()


def read_rows(path: Path) -> RowStream:
    empty = True
    for row in _READERS[file_kind(path).removesuffix(".gz")](path):
        empty = False
        yield row
    if empty:
        raise InputError(f"{path} is empty")


def _open(path: Path) -> IO[bytes]:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # type: ignore[return-value]


def _read(path: Path, take: Callable[[io.TextIOWrapper], str]) -> Iterator[tuple[int, str]]:
    """Yield each stretch of text that ``take`` reads, and the line on which it starts."""
    line = 1
    try:
        with io.TextIOWrapper(_open(path), "utf-8-sig", errors="surrogateescape") as file:
            while text := take(file):
                if wrong := _NOT_TEXT.search(text):
                    line += text.count("\n", 0, wrong.start())
                    raise InputError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8")
                yield line, text
                line += text.count("\n")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(
            f"{path}, after line {line - 1}: the gzip file is damaged or cut off ({error})"
        ) from None


def _blocks(path: Path) -> Iterator[str]:
    return (text for _, text in _read(path, lambda file: file.read(_BLOCK)))


def _text(path: Path) -> RowStream:
    if any(block.strip() for block in _blocks(path)):
        yield Place(path), LongText(_blocks(path))


def _json(path: Path) -> RowStream:
    """Read a row on each line, an array of rows, or rows spread over lines, under either extension."""
    start = next((block.lstrip() for block in _blocks(path) if block.strip()), "")
    if re.match(r"\[|\{[ \t]*\n", start):
        yield from _Values(path).rows()
        return
    for number, line in _read(path, lambda file: file.readline(MAX_ROW_CHARACTERS + 1)):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path}, line {number}: {_TOO_LONG}")
        if text := line.removeprefix("\ufeff").rstrip():  # Joined files have a mark each.
            place = Place(path, line=number)
            try:
                yield place, _checked(partial(json.loads, text), place)
            except json.JSONDecodeError as error:
                raise InputError(f"{place}: not valid JSON at column {error.colno}: {error.msg}") from None


class _Values:
    """It streams a file's JSON values. Unlike ijson, it knows their lines and reads NaN."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._blocks = _blocks(path)
        self._decode = json.JSONDecoder().raw_decode
        self._text, self._at, self._line = "", 0, 1

    def rows(self) -> RowStream:
        is_array = self._takes("[")
        has_more = not (is_array and self._takes("]"))
        for number in count(1):
            if not has_more:
                break
            if not self._peek():
                self._fail("Expecting value")
            place = Place(self._path, number, self._line)
            yield place, self._value(place)
            has_more = self._takes(",") if is_array else bool(self._peek())
            if is_array and not has_more and not self._takes("]"):
                self._fail("Expecting ',' or ']'")
        if self._peek():
            self._fail("Extra data")

    def _value(self, place: Place) -> Any:
        while True:
            try:
                value, end = _checked(partial(self._decode, self._text, self._at), place)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if len(self._text) - self._at > MAX_ROW_CHARACTERS:
                    raise InputError(f"{place}: {_TOO_LONG}") from None
                if not (may_go_on and self._extend()):
                    self._advance(error.pos)
                    self._fail(error.msg)
            else:
                if end - self._at > MAX_ROW_CHARACTERS:
                    raise InputError(f"{place}: {_TOO_LONG}")
                self._advance(end)
                return value

    def _peek(self) -> str:
        while True:
            found = re.compile(r"\S").search(self._text, self._at)
            self._advance(found.start() if found else len(self._text))
            if found or not self._extend():
                return found[0] if found else ""

    def _takes(self, mark: str) -> bool:
        is_next = self._peek() == mark
        self._at += is_next
        return is_next

    def _advance(self, to: int) -> None:
        self._line = self._line + self._text.count("\n", self._at, to)
        self._at = to

    def _extend(self) -> bool:
        """Double the buffer, so that a long row is parsed only a few times."""
        rest = self._text[self._at :]
        more = "".join(block for _, block in zip(range(len(rest) // _BLOCK + 1), self._blocks, strict=False))
        if more:
            self._text, self._at = rest + more, 0
        return bool(more)

    def _fail(self, message: str) -> str:
        raise InputError(f"{self._path}, line {self._line}: not valid JSON: {message}")


def _checked(decode: Callable[[], Any], place: Place) -> Any:
    try:
        result = decode()
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise InputError(f"{place}: {_TOO_DEEP}") from None
    except ValueError as error:
        raise InputError(f"{place}: cannot be read as JSON: {error}") from None
    level = [result[0] if isinstance(result, tuple) else result]
    for _ in range(MAX_NESTING + 1):
        members = (x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list))
        level = [x for values in members if not _CONTAINERS.isdisjoint(map(type, values)) for x in values]
        if not level:
            return result
    raise InputError(f"{place}: {_TOO_DEEP}")


def _parquet(path: Path) -> RowStream:
    import pyarrow.parquet

    try:
        with (
            _open(path) as stream,
            pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False) as file,
        ):
            columns = [name for name in file.schema_arrow.names if name in FIELDS] or None
            nested = [field.name for field in file.schema_arrow if re.search("struct<|map<", str(field.type))]
            batches = file.iter_batches(64, columns=columns)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                yield (
                    Place(path, number),
                    row | {name: _without_nulls(row[name]) for name in nested if name in row},
                )
    except (pyarrow.ArrowException, OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object every key that any object of its column has, with a null for a value."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # A map comes as pairs.
        value = dict(value)
    if isinstance(value, dict):
        return {name: _without_nulls(member) for name, member in value.items() if member is not None}
    return [_without_nulls(member) for member in value] if isinstance(value, list) else value


_CONTAINERS = {dict, list}
_READERS: dict[str, Callable[[Path], RowStream]] = {
    ".jsonl": _json,
    ".json": _json,
    ".parquet": _parquet,
    ".txt": _text,
}
