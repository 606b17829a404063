"""``metrics.jsonl`` and the run's other logs. A failure of any of them is noted, and the run goes on."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from isoshard.commands.charts import TensorBoardLog, plot
from isoshard.commands.run_folder import RunFolder
from isoshard.files import Json, replace_file


class Metrics:
    """Rank 0 keeps a line for each step. Lines that cannot be written wait for the next attempt.

    Making one drops the lines after step ``done``, as those steps are to be taken again.
    """

    def __init__(self, folder: RunFolder, done: int, note: Callable[[str], None]) -> None:
        self._path, self._note, self._failed = folder.metrics, note, set[str]()
        self._tensorboard = TensorBoardLog(folder.path / "tensorboard", done)
        self._picture = folder.path / "metrics.png"
        self._is_plotted = self._picture.exists()
        self._unwritten: list[Json] = []
        self._last: Json = {}
        self._size = sys.maxsize  # Any bytes past this many are outdated or garbled, and get cut off.
        with self._tolerating(self._path.name):
            found, kept = self._read(), [line for line in self._lines() if line["step"] <= done]
            self._size, contents = len(found), _encode(kept)
            if not found.startswith(contents):
                replace_file(self._path, contents)
            self._size, self._last = len(contents), kept[-1] if kept else {}
            if found != contents:
                self._write()

    def has(self, step: int, name: str) -> bool:
        """Tell whether the newest line is that of ``step``, and has ``name``."""
        return self._last.get("step") == step and name in self._last

    def add(self, line: Json, charted: Json) -> None:
        """Add a step's line. The ``charted`` figures go to TensorBoard alone."""
        self._unwritten.append(line)
        self._last = line
        self._write()
        self._chart(line | charted)

    def amend(self, step: int, figures: Json) -> None:
        """Add ``figures`` to the newest line, which is that of ``step`` unless that was lost."""
        if self._last.get("step") == step:
            if not self._unwritten:
                self._size -= len(_encode([self._last]))
                self._unwritten.append(self._last)
            self._last |= figures
            self._write()
        self._chart({"step": step} | figures)

    def sync(self) -> None:
        """Put the lines on the disk, so that no checkpoint is ahead of them."""
        self._write(is_durable=True)

    def plot(self, figures: Sequence[str]) -> None:
        """Draw the loss, the objective's ``figures`` and the speed."""
        if not self._is_plotted:
            with self._tolerating(self._picture.name):
                plot(self._lines(), figures, self._picture)

    def _read(self) -> bytes:
        return self._path.read_bytes() if self._path.is_file() else b""

    def _lines(self) -> list[Json]:
        """Return each step's last sound line. A crash can leave rubbish before one, or in its place."""
        by_step = {}
        for text in self._read().splitlines():
            with suppress(ValueError, KeyError, TypeError, OverflowError):
                line = json.loads(text[max(text.rfind(b'{"step"'), 0) :])
                if line["step"] == (step := int(line["step"])):
                    by_step[step] = line
        return list(by_step.values())

    def _write(self, is_durable: bool = False) -> None:
        with self._tolerating(self._path.name), self._path.open("ab") as file:
            if file.tell() > self._size:
                file.truncate(self._size)
            file.write(_encode(self._unwritten))
            file.flush()
            self._size, self._unwritten = os.fstat(file.fileno()).st_size, []
            if is_durable:
                os.fsync(file.fileno())

    def _chart(self, line: Json) -> None:
        self._is_plotted = False
        with self._tolerating("TensorBoard's log"):
            self._tensorboard.add(line)

    @contextmanager
    def _tolerating(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if what not in self._failed:
                self._failed.add(what)
                self._note(f"cannot write {what} ({error}); the run goes on")


def _encode(lines: list[Json]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in lines).encode()
