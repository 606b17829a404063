"""The watchdog is a thread that ends a job which is stuck, and says who waits for whom.

A rank that has made no new call for a second puts its log in the job's store. A rank that is waiting reads
the others'. Ranks that wait for each other in a circle can never go on, so they get no more time.
"""

import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from isoshard.errors import InputError, RunError
from isoshard.mesh.calls import Call, Log, words_of

_TICK_SECONDS = 1.0
_NAMED_RANKS = 4

State = dict[str, Any]
_States = Callable[[int], State | None]  # A rank has none while it is busy making calls.


def timeout_seconds() -> float:
    """Return how long a rank waits for one that does not come."""
    text = os.environ.get("ISOSHARD_TIMEOUT", "600")
    try:
        if 0 < float(text) < 1e6:
            return float(text)
    except ValueError:
        pass
    raise InputError(f"ISOSHARD_TIMEOUT is {text!r}, but must be a number of seconds from above 0 to 1e6")


def say(text: object) -> None:
    """Print a line on standard error, unless that has gone with the terminal or the launcher."""
    with suppress(OSError):
        print(f"isoshard: {text}", file=sys.stderr, flush=True)


class Watchdog:
    """``fail`` is called on this thread, while the rank's own is blocked, and must end the process."""

    def __init__(self, log: Log, rank: int, store: Any, fail: Callable[[RunError], None]) -> None:
        self._log, self._rank, self._store, self._fail = log, rank, store, fail
        self._timeout, self._stopping = timeout_seconds(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        seen, published, since, has_warned = None, "", time.monotonic(), False
        circle: str | None = None
        while not self._stopping.wait(_TICK_SECONDS):
            now = self._log.latest, self._log.waiting
            if now != seen:
                seen, since, circle, has_warned = now, time.monotonic(), None, False
            waited = time.monotonic() - since
            text = json.dumps(self._state()) if waited >= _TICK_SECONDS else ""
            try:
                if text != published:
                    self._store.set(f"isoshard/log/{self._rank}", published := text)
                if not text or now[1] is None:
                    continue
                states = cache(self._read)
                # Seen twice, so that a log that was just about to change cannot end a healthy job.
                earlier, circle = circle, _circle(self._rank, states)
                if circle and circle == earlier:
                    self._fail(RunError(f"ranks wait for each other: {circle}"))
                if waited >= self._timeout:
                    self._fail(
                        RunError(f"{_delay(self._rank, states, waited)}; ISOSHARD_TIMEOUT allows more")
                    )
                if waited >= self._timeout / 10 and not has_warned and _speaks(self._rank, states):
                    has_warned = True
                    say(_delay(self._rank, states, waited))
            except RuntimeError:  # The store has gone with a rank, and the transport will say so.
                return

    def _state(self) -> State:
        latest, waiting = (_plain(call) for call in (self._log.latest, self._log.waiting))
        return {"counts": dict(self._log.counts), "latest": latest, "waiting": waiting}

    def _read(self, rank: int) -> State | None:
        key = f"isoshard/log/{rank}"
        return json.loads(self._store.get(key) or "null") if self._store.check([key]) else None


def _plain(call: Call | None) -> State | None:
    return call and call._asdict() | {"note": words_of(call.note)}


def _waiting(state: State | None) -> State | None:
    return state["waiting"] if state else None


def _absent(rank: int, states: _States) -> list[int]:
    """Return the ranks that have not come to the call that ``rank`` waits in."""
    if (call := _waiting(states(rank))) is None:
        return []
    counts = {other: (states(other) or {"counts": {}})["counts"] for other in call["ranks"]}
    return [other for other, made in counts.items() if made.get(call["axis"], 0) < call["number"]]


def _circle(rank: int, states: _States) -> str | None:
    paths, reached = [[rank]], set()
    for path in paths:
        for other in _absent(path[-1], states):
            if other == rank:
                return ", ".join(_position(member, states) for member in path)
            if other not in reached:
                reached.add(other)
                paths.append([*path, other])
    return None


def _position(rank: int, states: _States) -> str:
    if call := _waiting(state := states(rank)):
        return f"rank {rank} is in {call['note']} with ranks {call['ranks']!s:.60}"
    if state is None:
        return f"rank {rank} is making other calls, or is stopped"
    return f"rank {rank} " + (
        f"last called {state['latest']['note']}" if state["latest"] else "has made no call"
    )


def _delay(rank: int, states: _States, seconds: float) -> str:
    absent = _absent(rank, states)
    others = "; ".join(_position(other, states) for other in absent[:_NAMED_RANKS])
    return (
        f"{_position(rank, states)} and has waited {math.floor(seconds)} s for ranks {absent!s:.60}; {others}"
    )


def _speaks(rank: int, states: _States) -> bool:
    """Return whether ``rank`` is the first of those that wait in its call, and so the one to warn."""
    call, absent = _waiting(states(rank)), _absent(rank, states)
    return call is not None and rank == min(set(call["ranks"]) - set(absent))
