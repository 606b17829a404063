"""The order in which each rank of a pipeline works (Narayanan et al. 2021).

The layers are cut into ``ranks * chunks`` stages, and stage s lies on rank ``s % ranks``. With one chunk
the schedule is 1F1B (one forward, one backward), and with more it is interleaved 1F1B.
"""

from bisect import bisect_right
from collections import deque
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from isoshard.mesh.layout import even_sizes


class Pass(NamedTuple):
    is_forward: bool
    chunk: int
    micro_batch: int


def schedule(rank: int, ranks: int, chunks: int, micro_batches: int, is_training: bool = True) -> list[Pass]:
    """Take forward passes until the first gradient can be back, and then one of each in turn."""
    forwards, backwards = (
        _in_rounds(is_forward, ranks, chunks, micro_batches) for is_forward in (True, False)
    )
    if not is_training:
        return forwards
    ahead = min(in_flight(rank, ranks, chunks, micro_batches) - 1, len(forwards))
    steady = [one for pair in zip(forwards[ahead:], backwards, strict=False) for one in pair]
    return forwards[:ahead] + steady + backwards[len(forwards) - ahead :]


@lru_cache(maxsize=64)
def arrivals(rank: int, ranks: int, chunks: int, micro_batches: int, is_training: bool) -> list[list[Pass]]:
    """List, for each of the rank's passes, those whose inputs it must have begun to receive by then.

    If all ranks took their passes in ticks, those are the inputs sent in earlier ticks. A GPU at times
    waits for all its sends and receives, and under any other rule two ranks could so wait for each other.
    """

    def source(rank: int, own: Pass) -> tuple[int, Pass] | None:
        stage = own.chunk * ranks + rank + (-1 if own.is_forward else 1)
        return (stage % ranks, own._replace(chunk=stage // ranks)) if 0 <= stage < ranks * chunks else None

    left = [deque(schedule(other, ranks, chunks, micro_batches, is_training)) for other in range(ranks)]
    passes, ticks = list(left[rank]), dict[tuple[int, Pass] | None, int]({None: -1})
    for tick in range(sum(map(len, left))):
        for other, queue in enumerate(left):
            if queue and ticks.get(source(other, queue[0]), tick) < tick:
                ticks[other, queue.popleft()] = tick
        if not any(left):
            break
    own_ticks, due = [ticks[rank, own] for own in passes], [list[Pass]() for _ in passes]
    for own in passes:
        if sender := source(rank, own):
            due[bisect_right(own_ticks, ticks[sender])].append(own)
    return due


def in_flight(rank: int, ranks: int, chunks: int, micro_batches: int) -> int:
    """Count the most forward passes whose activations wait on ``rank`` at once."""
    return (ranks - 1 - rank) * min(chunks, 2) + (chunks - 1) * _rounds(ranks, micro_batches)[0] + 1


def _rounds(ranks: int, micro_batches: int) -> list[int]:
    """A round's micro-batches pass one chunk before the next. With as many as ranks, none has to wait."""
    return even_sizes(micro_batches, max(1, micro_batches // ranks))


def _in_rounds(is_forward: bool, ranks: int, chunks: int, micro_batches: int) -> list[Pass]:
    return [
        Pass(is_forward, chunk, micro_batch)
        for start, stop in pairwise(accumulate(_rounds(ranks, micro_batches), initial=0))
        for chunk in range(chunks)[:: 1 if is_forward else -1]
        for micro_batch in range(start, stop)
    ]
