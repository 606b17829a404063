"""SIGTERM and Ctrl-C as a request to stop at a step's end."""

import signal
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_SIGNALS = signal.SIGINT, signal.SIGTERM
_REPEAT_SECONDS = 1.0  # some tools send one signal twice: to the process, and to its group


class StopRequest:
    """Made by the launching process. A signal to that reaches its ranks as a file."""

    def __init__(self) -> None:
        self._file = Path(tempfile.gettempdir()) / f"isoshard-stop-{uuid.uuid4().hex}"
        self._since: float | None = None

    def is_made(self) -> bool:
        return self._since is not None or self._file.exists()

    @contextmanager
    def listening(self, is_launcher: bool) -> Iterator[None]:
        """For the launcher, a second Ctrl-C ends the job at once."""

        def handle(number: int, _frame: object) -> None:
            if self._since is None:
                self._since = time.monotonic()
                if is_launcher:
                    self._file.touch()
            elif number == signal.SIGINT and time.monotonic() > self._since + _REPEAT_SECONDS:
                raise KeyboardInterrupt

        earlier = [signal.signal(number, handle) for number in _SIGNALS]
        try:
            yield
        finally:
            for number, handler in zip(_SIGNALS, earlier, strict=True):
                signal.signal(number, handler)
            if is_launcher:
                self._file.unlink(missing_ok=True)
