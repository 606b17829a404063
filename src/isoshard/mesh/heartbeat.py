"""Heartbeats through the job's store tell a rank that is busy from one that has died or is stopped.

Each rank counts its beats and listens to the next rank's alone, so the store's load grows only linearly. The
first to miss its neighbour finds out who else is silent, and posts a verdict that ends every rank.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from isoshard.errors import RunError
from isoshard.mesh.watchdog import say, timeout_seconds

_GRACE_SECONDS = 5.0
_RETIRED = -(2**62)  # This is added to the beats of a rank whose work is done.

Fail = Callable[[RunError], None]


class Heartbeat:
    """No other thread may wait on ``store``, since a connection serves one call at a time."""

    def __init__(self, store: Any, rank: int, size: int, longest_period: float = 30.0) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout_seconds()
        self._period = min(longest_period, self._timeout / 20)
        self._is_beating = False
        self._store_silence = 0.0

    @contextmanager
    def beating(self, fail: Fail | None) -> Iterator[None]:
        """Beat while in here. Given ``fail``, listen too: another thread may call it to end the process."""
        if self._is_beating:
            yield
            return
        stopping, self._is_beating, self._store_silence = threading.Event(), True, 0.0
        beater = threading.Thread(target=self._beat, args=(stopping, fail), daemon=True)
        beater.start()
        if fail is not None:
            threading.Thread(target=self._time_store, args=(stopping, fail), daemon=True).start()
        try:
            yield
        finally:
            stopping.set()
            beater.join(_GRACE_SECONDS)
            self._is_beating = False

    def retire(self) -> None:
        """Tell the others that this rank's silence from now on means nothing."""
        self._store.add(f"beats/{self._rank}", _RETIRED)

    def missing(self) -> list[int]:
        """Listen to all ranks for a few beats, and return those that are silent."""
        before = [self._beats(rank) for rank in range(self._size)]
        for _ in range(max(3, round(2 / self._period))):
            self._store.add(f"beats/{self._rank}", 1)
            time.sleep(self._period)
        return [rank for rank, beats in enumerate(before) if 0 <= beats == self._beats(rank)]

    def post_verdict(self, verdict: str) -> str:
        """End the other ranks with ``verdict``, unless there is an earlier one. Return the one that holds."""
        return self._store.compare_set("verdict", "", verdict).decode()

    def claim_report(self) -> bool:
        """Return whether this rank is its machine's first to ask, and so the one to print the verdict."""
        return self._store.add(f"reported/{os.environ.get('GROUP_RANK', self._rank)}", 1) == 1

    def _beats(self, rank: int) -> int:
        return self._store.add(f"beats/{rank}", 0)

    def _beat(self, stopping: threading.Event, fail: Fail | None) -> None:
        neighbour, heard, quiet_beats = (self._rank + 1) % self._size, None, 0
        try:
            while True:
                self._store.add(f"beats/{self._rank}", 1)
                self._store_silence = 0.0
                if fail is not None:
                    earlier, heard = heard, self._beats(neighbour)
                    quiet_beats = quiet_beats + 1 if 0 <= heard == earlier else 0
                    self._judge(neighbour, quiet_beats)
                    # All but one rank of a machine wait, for the launcher ends them once that has reported.
                    if self._store.check(["verdict"]) and (self.claim_report() or not stopping.wait(10)):
                        fail(RunError(self._store.get("verdict").decode()))
                if stopping.wait(self._period):
                    return
        except RuntimeError:  # The store has gone. That is harmless only if this rank is about to finish.
            self._store_silence = self._timeout

    def _judge(self, neighbour: int, quiet_beats: int) -> None:
        allowed = round(self._timeout / self._period)  # In beats, so that a suspended job loses no time.
        seconds = f"{quiet_beats * self._period:.0f} s"
        if quiet_beats == allowed // 10 and quiet_beats * self._period >= _GRACE_SECONDS:
            say(f"rank {neighbour} has given no sign of life for {seconds}")
        if quiet_beats >= allowed and (missing := self.missing()):
            self.post_verdict(
                f"ranks {missing!s:.60} have given no sign of life for {seconds}: they did not start, have "
                "ended or are stopped; see their output, or allow more with ISOSHARD_TIMEOUT"
            )

    def _time_store(self, stopping: threading.Event, fail: Fail) -> None:
        """A call to a store whose machine has lost power never returns, so another thread times it."""
        while not stopping.wait(1.0):
            self._store_silence += 1.0
            if self._store_silence > self._timeout + _GRACE_SECONDS:
                fail(RunError("the job's store does not answer: rank 0's machine has ended or is cut off"))
