"""A memo keeps costly results of a layer's forward pass, so that recompute need not form them again."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

from torch import Tensor

Kind = Literal["attention", "routing"]
Results = tuple[Tensor, ...]


class Memo:
    """It keeps the results of the ``kinds`` given. Nothing may change such a result in place."""

    def __init__(self, kinds: Collection[Kind]) -> None:
        self._kinds = kinds
        self._results: list[Results] = []
        self._replay: Iterator[Results] | None = None
        self._has_run = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """The first run records, and every later one replays."""
        self._replay = iter(self._results) if self._has_run else None
        self._has_run = True
        token = _memo.set(self)
        try:
            yield
        finally:
            _memo.reset(token)

    def results(self, kind: Kind, compute: Callable[[], Results]) -> Results:
        if kind not in self._kinds:
            return compute()
        if self._replay is not None:
            return tuple(result.detach() for result in next(self._replay))
        results = compute()
        # They are detached, or the graph and this memo would keep each other alive.
        self._results.append(tuple(x.detach() for x in results))
        return results


_memo: ContextVar[Memo | None] = ContextVar("memo", default=None)


def remembered(kind: Kind, compute: Callable[[], Results]) -> Results:
    """Return ``compute()``, or in a replay what it gave at first. It must save nothing for backward."""
    memo = _memo.get()
    return compute() if memo is None else memo.results(kind, compute)


def is_recomputed() -> bool:
    """Return whether this code is under recompute, and so should keep no more than it must."""
    return _memo.get() is not None
