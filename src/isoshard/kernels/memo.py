"""Dear results, kept from a segment's first run so that its second run need not compute them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

from torch import Tensor

Kind = Literal["product", "attention", "routing"]
Results = tuple[Tensor, ...]


class Memo:
    """Keeps the results of the ``kinds`` given. Nothing may change such a result in place."""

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
        with _setting(_memo, self):
            yield

    def results(self, kind: Kind, compute: Callable[[], Results]) -> Results:
        if kind not in self._kinds and not _unread.get():
            return compute()
        if self._replay is not None:
            return tuple(result.detach() for result in next(self._replay))
        results = compute()
        # Detached, or the graph and this memo would keep each other alive.
        self._results.append(tuple(_hollow(x) if _unread.get() else x.detach() for x in results))
        return results


_memo: ContextVar[Memo | None] = ContextVar("memo", default=None)
_unread = ContextVar("unread", default=False)


def remembered(kind: Kind, compute: Callable[[], Results]) -> Results:
    """For use in the forward of an autograd Function, around the part that backward can do without."""
    memo = _memo.get()
    return compute() if memo is None else memo.results(kind, compute)


def is_recomputed() -> bool:
    """Whether this code is under recompute, and so should keep no more than it must."""
    return _memo.get() is not None


@contextmanager
def unread_by_backward(is_so: bool = True) -> Iterator[None]:
    """No gradient depends on the values that the dear calls in here return, so a second run skips them."""
    with _setting(_unread, is_so):
        yield


@contextmanager
def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _hollow(x: Tensor) -> Tensor:
    return x.new_zeros(()).expand(x.shape)
