"""Notes and progress, on standard error."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import count

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C also ends a ``tee`` that we write to, and the run must still get to save."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


class Terminal:
    def note(self, message: str) -> None:
        """Control characters are spelt out, since a message can quote the user's files."""
        shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in message)
        _Console(stderr=True).out(shown, highlight=False)

    @contextmanager
    def progress(self, steps: int, done: int = 0) -> Iterator[Callable[[float | None, int, float], None]]:
        """A bar on a terminal, and a line for each step in a log."""
        console = _Console(stderr=True)
        started = time.monotonic()
        numbers = count(done + 1)
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        with Progress(*columns, console=console, auto_refresh=False, disable=not console.is_terminal) as bar:
            task = bar.add_task("", total=steps, completed=done)

            def show(loss: float | None, tokens: int, seconds: float) -> None:
                step = next(numbers)
                left = timedelta(seconds=round((time.monotonic() - started) / (step - done) * (steps - step)))
                shown = "-" if loss is None else f"{loss:.4f}"
                status = f"loss {shown}  {tokens / seconds:,.0f} tokens/s  {left} left"
                if console.is_terminal:
                    bar.update(task, advance=1, description=status, refresh=True)
                else:
                    self.note(f"step {step}/{steps}  {status}")

            yield show
