"""A ring plan lists the attention blocks that one rank computes, and the keys that it sends and receives.

At hop k a rank's keys go straight to the rank k ahead, and only those that its queries see. Nothing that
the mask hides is sent, and it is computed only inside a tile on a diagonal.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import permutations
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isoshard.kernels.attention.interface import EVERYTHING, AttentionBlock, WindowSize
from isoshard.kernels.upload import upload
from isoshard.parallel.context.partition import RingSpans, TokenSpans


class Visit(NamedTuple):
    """A visit is a block whose queries are these rows of the rank's, and whose keys these of a hop's."""

    block: AttentionBlock
    queries: Tensor
    keys: Tensor


class Hop(NamedTuple):
    steps: int
    sent: Tensor  # These are rows of this rank's keys.
    positions: Tensor  # The keys that arrive have these.
    visits: list[Visit]


class RingPlan(NamedTuple):
    own: AttentionBlock  # Every query meets the keys beside it, so that each has a first result.
    hops: list[Hop]  # Hop 0 has what is left of its own keys. If no document is cut, there is no hop.


class _Run(NamedTuple):
    """A run is consecutive positions of a document, from ``row`` of a rank's tokens."""

    positions: range
    row: int

    def rows(self, start: int, stop: int) -> range:
        return range(self.row + start - self.positions.start, self.row + stop - self.positions.start)


class _Patch(NamedTuple):
    queries: range
    keys: range
    window_size: WindowSize


@lru_cache(maxsize=8)
def plan_ring(
    ring_spans: RingSpans, rank: int, window_size: WindowSize, groups: tuple[int, ...], device: torch.device
) -> RingPlan:
    ranks, mine = len(ring_spans), _runs(ring_spans[rank])
    squares, patches = _own_patches(mine.values(), window_size)
    own = AttentionBlock(squares, squares, window_size, groups)
    if not any(span.start for token_spans in ring_spans for span in token_spans.spans):
        return RingPlan(own, [])

    hops, on_device = [], partial(upload, device=device)
    for steps in range(ranks):
        source, wanted = ring_spans[rank - steps], patches
        if steps:
            patches = _patches(mine, _runs(source), window_size)
            wanted = _patches(_runs(ring_spans[(rank + steps) % ranks]), mine, window_size)
        sent, arriving = (np.unique(_rows(patch.keys for patch in some)) for some in (wanted, patches))
        visits = []
        for alike in _without_overlap(patches):
            queries, keys, window_sizes = zip(*alike, strict=True)
            block = AttentionBlock(tuple(map(len, queries)), tuple(map(len, keys)), window_sizes[0], groups)
            key_rows = arriving.searchsorted(_rows(keys))
            visits.append(Visit(block, on_device(_rows(queries)), on_device(key_rows)))
        positions = _rows(range(start, stop) for _, start, stop in source.spans)[arriving]
        hops.append(Hop(steps, on_device(sent), on_device(positions), visits))
    return RingPlan(own, hops)


def _runs(token_spans: TokenSpans) -> dict[int, list[_Run]]:
    runs, row = defaultdict(list), 0
    for document, start, stop in token_spans.spans:
        runs[document].append(_Run(range(start, stop), row))
        row += stop - start
    return runs


def _own_patches(
    documents: Iterable[list[_Run]], window_size: WindowSize
) -> tuple[tuple[int, ...], list[_Patch]]:
    """Return the sizes of the squares on the diagonal, and the patches that they leave."""
    squares, patches = [], []
    for runs in documents:
        extent = runs[-1].positions.stop - runs[0].positions.start
        if all(not side or side >= extent for side in window_size):  # Only the positions' order matters.
            squares.append(sum(len(run.positions) for run in runs))
        else:
            squares += [len(run.positions) for run in runs]
            patches += [patch for q, k in permutations(runs, 2) for patch in _between(q, k, window_size)]
    return tuple(squares), _joined(patches)


def _patches(
    queries: dict[int, list[_Run]], keys: dict[int, list[_Run]], window_size: WindowSize
) -> list[_Patch]:
    pairs = ((q, k) for document, runs in queries.items() for k in keys.get(document, ()) for q in runs)
    return _joined(patch for q, k in pairs for patch in _between(q, k, window_size))


def _between(queries: _Run, keys: _Run, window_size: WindowSize) -> Iterator[_Patch]:
    """Yield what the queries see of keys that lie apart from them: two rectangles and a triangle at most."""
    (a, b), (c, d) = ((run.positions.start, run.positions.stop) for run in (queries, keys))
    side = window_size.left if d <= a else window_size.right
    if side is None:
        found = [(a, b, c, d, EVERYTHING)]
    elif d <= a:
        first, stop = max(a, c + side + 1), min(b, d + side)  # These queries see only the later keys.
        found = [
            (a, min(b, first), c, d, EVERYTHING),
            (first, stop, first - side, stop - side, WindowSize(0, None)),
            (first, stop, stop - side, d, EVERYTHING),
        ]
    else:
        first, stop = max(a, c - side), min(b, d - 1 - side)  # These queries see only the earlier keys.
        found = [
            (first, stop, c, first + side, EVERYTHING),
            (first, stop, first + side, stop + side, WindowSize(None, 0)),
            (max(a, stop), b, c, d, EVERYTHING),
        ]
    for q_start, q_stop, k_start, k_stop, seen in found:
        if q_start < q_stop and k_start < k_stop:
            yield _Patch(queries.rows(q_start, q_stop), keys.rows(k_start, k_stop), seen)


def _joined(patches: Iterable[_Patch]) -> list[_Patch]:
    """Rectangles that touch along a whole side become one."""
    patches = list(patches)
    for _ in ("side by side", "one above the other"):
        joined: list[_Patch] = []
        for patch in sorted(patches, key=lambda p: (p.queries.start, p.queries.stop, p.keys.start)):
            last = joined[-1] if joined else patch
            touches = last == (patch.queries, range(last.keys.start, patch.keys.start), EVERYTHING)
            if touches and patch.window_size == EVERYTHING:
                patch = patch._replace(keys=range(joined.pop().keys.start, patch.keys.stop))
            joined.append(patch)
        patches = [_Patch(keys, queries, window_size) for queries, keys, window_size in joined]
    return patches


def _without_overlap(patches: list[_Patch]) -> list[list[_Patch]]:
    """Sort the patches into lists that have one window size and no query in common."""
    lists: list[list[_Patch]] = []
    for patch in sorted(patches, key=lambda patch: patch.queries.start):
        for alike in lists:
            if alike[-1].window_size == patch.window_size and alike[-1].queries.stop <= patch.queries.start:
                alike.append(patch)
                break
        else:
            lists.append([patch])
    return lists


def _rows(spans: Iterable[range]) -> NDArray[np.int64]:
    return np.concatenate([np.empty(0, np.int64), *(np.arange(span.start, span.stop) for span in spans)])
