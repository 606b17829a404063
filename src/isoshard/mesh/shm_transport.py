"""Collectives between the CPU ranks of one machine.

Every collective is a series of rounds: each rank writes a chunk to its own outbox, all meet, and each
reads the others' outboxes. Rounds alternate between two sets of outboxes, so one barrier a round is
enough: nobody writes a set again before everyone has come to the next barrier, done with reading it.
"""

import itertools
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from isoshard.mesh.layout import even_sizes
from isoshard.mesh.shm_link import Link, make_note
from isoshard.mesh.transport import Work

OUTBOX_BYTES = 1 << 20  # small enough to stay in cache between the write and the read
_DIRECT_BYTES = 1 << 17  # below this, a second barrier costs more than every rank summing everything

Operation = Callable[..., Tensor]


class SharedMemoryTransport:
    """The copying is the calling core's own work, so each call is complete when it returns."""

    def __init__(self, store: Any, rank: int, ranks: list[int], timeout: timedelta) -> None:
        self.rank, self.size = rank, len(ranks)
        self._others = [member for member in range(self.size) if member != rank]
        self._link = Link(store, rank, ranks, 2 * self.size * OUTBOX_BYTES, timeout)
        self._outboxes = self._link.memory.view(2, self.size, OUTBOX_BYTES)
        self._turns = itertools.cycle((0, 1))
        self._lane_bytes = OUTBOX_BYTES // max(self.size - 1, 1) // 64 * 64
        # Making a view takes as long as copying a small tensor.
        self._view = lru_cache(maxsize=4096)(self._make_view)

    def all_reduce(self, out: Tensor, x: Tensor, operation: Operation = torch.add) -> Sequence[Work]:
        count = x.numel()
        if self.size > 2 and x.nbytes * self.size > _DIRECT_BYTES:
            counts = even_sizes(count, self.size)
            mine = out.split(counts)[self.rank]
            self.reduce_scatter(mine, x, counts, operation)
            return self.all_gather(out, mine, counts)
        note, step = _note("all_reduce", x.dtype, count), OUTBOX_BYTES // x.itemsize
        for start in range(0, count or 1, step):
            turn, chunk = next(self._turns), _chunk(x, start, step)
            parts = [self._view(turn, member, 0, x.dtype, chunk.numel()) for member in range(self.size)]
            parts[self.rank].copy_(chunk)
            self._link.meet(note)
            parts[self.rank] = chunk
            _combine(_chunk(out, start, step), parts, operation)
        return ()

    def all_gather(self, out: Tensor, x: Tensor, counts: list[int]) -> Sequence[Work]:
        note, step = _note("all_gather", x.dtype, *counts), OUTBOX_BYTES // x.itemsize
        parts = out.split_with_sizes(counts)
        in_place = parts[self.rank].data_ptr() == x.data_ptr()
        for start in range(0, max(counts) or 1, step):
            turn, chunk = next(self._turns), _chunk(x, start, step)
            self._view(turn, self.rank, 0, x.dtype, chunk.numel()).copy_(chunk)
            if not in_place:
                _chunk(parts[self.rank], start, step).copy_(chunk)
            self._link.meet(note)
            for member in self._others:
                chunk = _chunk(parts[member], start, step)
                chunk.copy_(self._view(turn, member, 0, x.dtype, chunk.numel()))
        return ()

    def reduce_scatter(
        self, out: Tensor, x: Tensor, counts: list[int], operation: Operation = torch.add
    ) -> Sequence[Work]:
        note, step = _note("reduce_scatter", x.dtype, *counts), self._lane_bytes // x.itemsize
        parts = x.split_with_sizes(counts)
        for start in range(0, max(counts) or 1, step):
            turn = self._post(parts, start, step)
            self._link.meet(note)
            mine = _chunk(parts[self.rank], start, step)
            terms = [self._lane(turn, member, self.rank, mine) for member in self._others]
            terms.insert(self.rank, mine)
            _combine(_chunk(out, start, step), terms, operation)
        return ()

    def all_to_all(self, out: Tensor, x: Tensor, received: list[int], sent: list[int]) -> Sequence[Work]:
        step, longest = self._lane_bytes // x.itemsize, max(sent)
        parts, places = x.split_with_sizes(sent), out.split_with_sizes(received)
        if sent[self.rank]:
            places[self.rank].copy_(parts[self.rank])
        # A rank knows only its own counts, so the notes say how long to go on.
        start, more = 0, True
        while more:
            turn = self._post(parts, start, step)
            more = self._link.meet(_note("all_to_all", x.dtype, more=start + step < longest))
            for member in self._others:
                if start < received[member]:
                    chunk = _chunk(places[member], start, step)
                    chunk.copy_(self._lane(turn, member, self.rank, chunk))
            start += step
        return ()

    def barrier(self) -> None:
        self._link.meet(make_note("barrier"))

    def close(self) -> None:
        self._link.close()

    def _post(self, parts: Sequence[Tensor], start: int, step: int) -> int:
        """Begin a round by writing each other member's next chunk to its lane of our outbox."""
        turn = next(self._turns)
        for member in self._others:
            if start < parts[member].numel():
                chunk = _chunk(parts[member], start, step)
                self._lane(turn, self.rank, member, chunk).copy_(chunk)
        return turn

    def _lane(self, turn: int, sender: int, receiver: int, like: Tensor) -> Tensor:
        offset = (receiver - (receiver > sender)) * self._lane_bytes
        return self._view(turn, sender, offset, like.dtype, like.numel())

    def _make_view(self, turn: int, member: int, offset: int, dtype: torch.dtype, count: int) -> Tensor:
        return self._outboxes[turn, member, offset : offset + count * dtype.itemsize].view(dtype)


@lru_cache(maxsize=1024)
def _note(call: str, dtype: torch.dtype, *counts: int, more: bool = False) -> bytes:
    return make_note(f"{call}({', '.join(map(str, (dtype, *counts)))})", more)


def _chunk(x: Tensor, start: int, step: int) -> Tensor:
    return x if start == 0 and x.numel() <= step else x[start : start + step]


def _combine(out: Tensor, terms: list[Tensor], operation: Operation) -> None:
    """Reduce in rank order, so that every rank gets the same bits, rounding 16-bit sums only once."""
    total = terms[0]
    if out.dtype is not total.dtype:
        total = out.copy_(total)
    elif len(terms) > 2 and out.is_floating_point() and out.itemsize < 4:
        total = total.float()
    for term in terms[1:-1]:
        total = operation(total, term)
    if len(terms) == 1:
        out.copy_(total)
    else:
        operation(total, terms[-1], out=out)
