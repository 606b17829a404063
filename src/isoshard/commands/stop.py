"""SIGTERM, SIGHUP and Ctrl-C as a request to stop at a step's end."""

import signal
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from isoshard.mesh.mesh import Mesh

_REPEAT_SECONDS = 1.0  # Some tools send one signal twice: to the process, and to its group.


class StoppedError(Exception):
    """A request to stop came during work that has nothing to save."""


class StopRequest:
    """The launching process makes this, and a signal to it reaches its ranks as a file."""

    def __init__(self) -> None:
        self._file = Path(tempfile.gettempdir()) / f"isoshard-stop-{uuid.uuid4().hex}"
        self._since: float | None = None

    def is_made(self) -> bool:
        return self._since is not None or self._file.exists()

    def leave_if_made(self, mesh: Mesh) -> None:
        """Raise ``StoppedError`` on every rank if any has the request."""
        if [True] in mesh.world.gather_integers([self.is_made()]):
            raise StoppedError

    @contextmanager
    def listening(self, is_launcher: bool) -> Iterator[None]:
        """Take the signals as a request. For the launcher, a second Ctrl-C ends the job at once."""

        def handle(number: int, _frame: object) -> None:
            if self._since is None:
                self._since = time.monotonic()
                if is_launcher:
                    self._file.touch()
            elif number == signal.SIGINT and time.monotonic() > self._since + _REPEAT_SECONDS:
                raise KeyboardInterrupt

        # Under nohup a closing terminal is to stop nothing.
        hangup = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
        numbers = signal.SIGINT, signal.SIGTERM, *hangup
        earlier = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)
            if is_launcher:
                self._file.unlink(missing_ok=True)
