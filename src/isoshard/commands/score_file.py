"""A file of the starting model's scores, which grows a row at a time.

A record is a row's number and its count of values as int64, the values as float64, and a CRC-32 of all that
and of the data's digest. All are little-endian.
"""

import os
import struct
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from isoshard.data.documents import Dataset, Floats
from isoshard.errors import RunError
from isoshard.files import sync, writing

_HEAD, _CHECKSUM = struct.Struct("<QQ"), struct.Struct("<I")
_VALUE = np.dtype("<f8")


class ScoreFile:
    """Opening it checks every record. From the first damaged one on, they are dropped with a ``note``."""

    def __init__(self, folder: Path, data: Dataset, note: Callable[[str], None]) -> None:
        self.path, self._seed = folder / f"{data.digest[:16]}.bin", zlib.crc32(data.digest.encode())
        self._offsets = np.full(data.row_count, -1)
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            size = self.path.stat().st_size
            while (start := file.tell()) < size and (record := self._read(file, size)):
                self._offsets[record[0]] = start
        if start < size:
            sound = np.count_nonzero(self._offsets >= 0)
            note(f"{self.path} is damaged after the scores of {sound:,} rows; the rest are worked out again")
            with writing(self.path):
                os.truncate(self.path, start)

    def has(self) -> NDArray[np.bool_]:
        """Tell for each row whether its scores are here."""
        return self._offsets >= 0

    def add(self, scores: Iterable[tuple[int, Floats]]) -> None:
        with writing(self.path):
            self.path.parent.mkdir(exist_ok=True)
            with self.path.open("ab") as file:
                for row, values in scores:
                    self._offsets[row] = file.tell()
                    record = _HEAD.pack(row, len(values)) + values.astype(_VALUE).tobytes()
                    file.write(record + _CHECKSUM.pack(zlib.crc32(record, self._seed)))

    def sync(self) -> None:
        """Put the scores on the disk, so that no checkpoint is ahead of them."""
        with writing(self.path):
            for path in (self.path, self.path.parent):
                sync(path)

    def read(self, rows: Iterable[int]) -> list[Floats]:
        found = []
        with self.path.open("rb") as file:
            size = self.path.stat().st_size
            for row in rows:
                file.seek(self._offsets[row])
                if (record := self._read(file, size)) is None or record[0] != row:
                    raise RunError(f"{self.path} was damaged during the run; the same command mends it")
                found.append(record[1])
        return found

    def _read(self, file: BinaryIO, size: int) -> tuple[int, Floats] | None:
        """Return the next record's row and values, or None if it is damaged. The file has ``size`` bytes."""
        if len(head := file.read(_HEAD.size)) < _HEAD.size:
            return None
        row, count = _HEAD.unpack(head)
        if file.tell() + count * _VALUE.itemsize + _CHECKSUM.size > size:
            return None
        values = file.read(count * _VALUE.itemsize)
        is_sound = file.read(_CHECKSUM.size) == _CHECKSUM.pack(zlib.crc32(head + values, self._seed))
        return (row, np.frombuffer(values, _VALUE)) if is_sound else None
