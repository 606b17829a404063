"""The CPU ranks of one machine run their collectives through shared memory.

Every collective is a series of rounds: each rank writes a chunk to its own outbox, all meet, and each
reads the others' outboxes. Rounds alternate between two sets of outboxes, so one barrier a round is
enough: nobody writes a set again before everyone has come to the next barrier, done with reading it.

Copies go through ``memoryview``, which is quicker than a tensor both to slice and to copy.
"""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Work

from isoshard.errors import RunError
from isoshard.mesh.layout import even_sizes
from isoshard.mesh.transport.shm_link import Link

OUTBOX_BYTES = 1 << 20  # This much stays in the cache between the write and the read.
_DIRECT_BYTES = 1 << 17  # Below this, a second barrier costs more than every rank summing everything.

Operation = Callable[..., Tensor]
_Memory = ctypes.c_ubyte * (1 << 46)  # Making a type is slow, so this one serves all tensors.


class SharedMemoryTransport:
    """The copying is the calling core's own work, so each call is complete when it returns."""

    overlaps = widens = False

    def __init__(self, store: Any, rank: int, ranks: list[int], timeout: timedelta) -> None:
        self.rank, self.size = rank, len(ranks)
        self._others = [member for member in range(self.size) if member != rank]
        self._link = Link(store, rank, ranks, 2 * self.size * OUTBOX_BYTES, timeout)
        self._memory = _bytes(self._link.memory)
        self._turns = itertools.cycle((0, 1))
        self._lane_bytes = OUTBOX_BYTES // max(self.size - 1, 1) // 64 * 64
        self._tensor = lru_cache(maxsize=4096)(self._make_tensor)

    def all_reduce(
        self, note: bytes, out: Tensor, x: Tensor, operation: Operation = torch.add
    ) -> Sequence[Work]:
        if self.size > 2 and x.nbytes * self.size > _DIRECT_BYTES:
            counts = even_sizes(x.numel(), self.size)
            mine = out.split(counts)[self.rank]
            self.reduce_scatter(note, mine, x, counts, operation)
            return self.all_gather(note, out, mine, counts)
        source = _bytes(x)
        for start in range(0, len(source) or 1, OUTBOX_BYTES):
            turn = next(self._turns)
            self._write(self._outbox(turn, self.rank), source[start : start + OUTBOX_BYTES])
            self._link.meet(note)
            places = [self._outbox(turn, member) for member in self._others]
            self._reduce(out, x, start, OUTBOX_BYTES, places, operation)
        return ()

    def all_gather(self, note: bytes, out: Tensor, x: Tensor, counts: list[int]) -> Sequence[Work]:
        source, parts = _bytes(x), _parts(out, counts)
        in_place = x.data_ptr() == out.data_ptr() + sum(counts[: self.rank]) * x.itemsize
        for start in range(0, max(map(len, parts)) or 1, OUTBOX_BYTES):
            turn, chunk = next(self._turns), slice(start, start + OUTBOX_BYTES)
            self._write(self._outbox(turn, self.rank), source[chunk])
            if not in_place:
                parts[self.rank][chunk] = source[chunk]
            self._link.meet(note)
            for member in self._others:
                self._read(self._outbox(turn, member), parts[member][chunk])
        return ()

    def reduce_scatter(
        self, note: bytes, out: Tensor, x: Tensor, counts: list[int], operation: Operation = torch.add
    ) -> Sequence[Work]:
        parts = _parts(x, counts)
        mine = x.narrow(0, sum(counts[: self.rank]), counts[self.rank])
        for start in range(0, max(map(len, parts)) or 1, self._lane_bytes):
            turn = self._post(parts, start)
            self._link.meet(note)
            places = [self._lane(turn, member, self.rank) for member in self._others]
            self._reduce(out, mine, start, self._lane_bytes, places, operation)
        return ()

    def all_to_all(
        self, note: bytes, out: Tensor, x: Tensor, received: list[int], sent: list[int]
    ) -> Sequence[Work]:
        parts, places = _parts(x, sent), _parts(out, received)
        places[self.rank][:] = parts[self.rank]
        # A rank knows only its own counts, so the notes say how long to go on.
        start, more, longest = 0, True, max(map(len, parts))
        while more:
            turn, stop = self._post(parts, start), start + self._lane_bytes
            more = self._link.meet(note, stop < longest)
            for member in self._others:
                self._read(self._lane(turn, member, self.rank), places[member][start:stop])
            start = stop
        return ()

    def broadcast(self, note: bytes, x: Tensor, root: int) -> Sequence[Work]:
        return self.all_gather(note, x, x if self.rank == root else x[:0], self._only(root, len(x)))

    def reduce(self, note: bytes, out: Tensor, x: Tensor, root: int) -> Sequence[Work]:
        return self.reduce_scatter(note, out if self.rank == root else out[:0], x, self._only(root, len(x)))

    def send(self, note: bytes, x: Tensor, member: int) -> Sequence[Work]:
        self._link.post(member, note, _bytes(x))
        return ()

    def receive(self, note: bytes, out: Tensor, member: int) -> Sequence[Work]:
        self._link.collect(member, note, _bytes(out))
        return ()

    def barrier(self, note: bytes) -> None:
        self._link.meet(note)

    def close(self) -> None:
        self._link.close()

    def _only(self, root: int, count: int) -> list[int]:
        return [count * (member == root) for member in range(self.size)]

    def _post(self, parts: Sequence[memoryview], start: int) -> int:
        """Begin a round by writing each other member's next chunk to its lane of our outbox."""
        turn = next(self._turns)
        for member in self._others:
            self._write(self._lane(turn, self.rank, member), parts[member][start : start + self._lane_bytes])
        return turn

    def _reduce(
        self, out: Tensor, mine: Tensor, start: int, length: int, places: list[int], operation: Operation
    ) -> None:
        """Combine ``length`` bytes of ``mine``, from ``start``, with the other members' at ``places``."""
        if start or mine.nbytes > length:
            chunk = slice(start // mine.itemsize, (start + length) // mine.itemsize)
            out, mine = out[chunk], mine[chunk]
        terms = [self._tensor(place, mine.nbytes, mine.dtype) for place in places]
        terms.insert(self.rank, mine)
        _combine(out, terms, operation)

    def _outbox(self, turn: int, member: int) -> int:
        return (turn * self.size + member) * OUTBOX_BYTES

    def _lane(self, turn: int, sender: int, receiver: int) -> int:
        return self._outbox(turn, sender) + (receiver - (receiver > sender)) * self._lane_bytes

    def _write(self, place: int, chunk: memoryview) -> None:
        self._memory[place : place + len(chunk)] = chunk

    def _read(self, place: int, chunk: memoryview) -> None:
        chunk[:] = self._memory[place : place + len(chunk)]

    def _make_tensor(self, place: int, length: int, dtype: torch.dtype) -> Tensor:
        return self._link.memory[place : place + length].view(dtype)


def _bytes(x: Tensor) -> memoryview:
    """Return a flat tensor's memory, valid while the tensor lives. ``numpy()`` would forbid resizing it."""
    if not (x.is_cpu and x.is_contiguous()) or x.is_conj() or x.is_neg():
        raise RunError(
            f"shared memory carries only plain, dense CPU tensors, which this {x.device} one is not"
        )
    if not x.nbytes:
        return memoryview(bytearray())
    return memoryview(_Memory.from_address(x.data_ptr())).cast("B")[: x.nbytes]


def _parts(x: Tensor, counts: list[int]) -> list[memoryview]:
    memory, width, start, parts = _bytes(x), x.itemsize, 0, []
    for count in counts:
        parts.append(memory[start : start + count * width])
        start += count * width
    if start != len(memory):
        raise RunError(f"counts {counts} do not add up to the tensor's {x.numel()} elements")
    return parts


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
