"""Notes and progress, on standard error."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn


class _ErrorStream:
    """This is standard error until writing to it fails, and the null device from then on.

    A terminal can close, a pipe's reader can end and a log's disk can fill, and none of them may end a run.
    """

    def __init__(self) -> None:
        self._stream = sys.stderr

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            with open(os.devnull, "w") as null:
                os.dup2(null.fileno(), self._stream.fileno())


def _console() -> Console:
    return Console(file=cast(IO[str], _ErrorStream()))


class Terminal:
    def __init__(self) -> None:
        self._bar_console: Console | None = None  # Only the console that draws a bar can write above it.

    def note(self, message: str) -> None:
        """Control characters are spelt out, since a message can quote the user's files."""
        shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in message)
        (self._bar_console or _console()).out(shown, highlight=False)

    @contextmanager
    def progress(
        self, steps: int, done: int = 0, label: str = "step"
    ) -> Iterator[Callable[[float | None, int, float], None]]:
        """Show a bar on a terminal, and a line for each step in a log."""
        console = _console()
        started = time.monotonic()
        numbers = count(done + 1)
        columns = TextColumn(label), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        with Progress(*columns, console=console, auto_refresh=False, disable=not console.is_terminal) as bar:
            task = bar.add_task("", total=steps, completed=done)

            def show(loss: float | None, tokens: int, seconds: float) -> None:
                step = next(numbers)
                left = timedelta(seconds=round((time.monotonic() - started) / (step - done) * (steps - step)))
                shown = "" if loss is None else f"loss {loss:.4f}  "
                status = f"{shown}{tokens / seconds:,.0f} tokens/s  {left} left"
                if console.is_terminal:
                    bar.update(task, advance=1, description=status, refresh=True)
                else:
                    self.note(f"{label} {step}/{steps}  {status}")

            self._bar_console = console
            try:
                yield show
            finally:
                self._bar_console = None
