"""A partition says which of a micro-batch's tokens each rank of a ring takes, so all have the same work.

It is a pure function of the documents' lengths, so every rank derives the same one without communicating.
"""

import heapq
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from isoshard.kernels.attention.interface import WindowSize
from isoshard.kernels.upload import upload
from isoshard.mesh.layout import even_sizes

TOLERANCE = 1.03  # The busiest rank's tokens, and its attention work, may be this times the mean.


class DocumentSpan(NamedTuple):
    """A span is the positions ``start`` to ``stop`` of the document that has this number in its step."""

    document: int
    start: int
    stop: int


@dataclass(frozen=True)
class TokenSpans:
    """These spans lie end to end. Those of one document stand together and in order, and none is empty."""

    spans: tuple[DocumentSpan, ...]

    def __len__(self) -> int:
        return sum(stop - start for _, start, stop in self.spans)

    def split(self, parts: int) -> list["TokenSpans"]:
        """Cut the tokens into ``parts``, as ``torch.tensor_split`` does."""
        cuts, left = [], list(reversed(self.spans))
        for room in even_sizes(len(self), parts):
            taken = []
            while room:
                document, start, stop = left.pop()
                taken.append(DocumentSpan(document, start, min(stop, start + room)))
                if start + room < stop:
                    left.append(DocumentSpan(document, start + room, stop))
                room -= taken[-1].stop - start
            cuts.append(TokenSpans(tuple(taken)))
        return cuts

    def coordinates(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return each token's document and its position, both as ``[tokens]``."""
        return _coordinates(self, device)


RingSpans = tuple[TokenSpans, ...]  # Each rank of the ring has one.


@lru_cache(maxsize=64)
def _coordinates(token_spans: TokenSpans, device: torch.device) -> tuple[Tensor, Tensor]:
    documents, starts, stops = np.array(token_spans.spans, dtype=np.int64).reshape(-1, 3).T
    counts = stops - starts
    positions = np.arange(counts.sum()) + np.repeat(stops - counts.cumsum(), counts)
    both = upload(np.stack([np.repeat(documents, counts), positions]), device)
    return both[0], both[1]


def place(lengths: Mapping[int, int], ranks: int, window_sizes: Collection[WindowSize]) -> RingSpans:
    """Return each rank's spans of the documents of ``lengths``, given the layers' ``window_sizes``.

    A whole document needs no transfer, so only as many of the longest are cut as it takes to even out.
    """
    order = sorted((document for document in lengths if lengths[document]), key=lambda d: -lengths[d])
    work = {d: sum(attention_work(lengths[d], window_size) for window_size in window_sizes) for d in order}
    cut = 0
    while (owners := _deal_whole(order[cut:], lengths, work, ranks)) is None:
        cut += 1 + cut // 8
    spans: list[list[DocumentSpan]] = [[] for _ in range(ranks)]
    for document, length in lengths.items():
        if document in owners:
            spans[owners[document]].append(DocumentSpan(document, 0, length))
            continue
        for rank, start, stop in _zigzag(length, ranks, window_sizes):
            # Turning by the document spreads the tokens that do not divide.
            own = spans[(rank + document) % ranks]
            if own and own[-1].document == document and own[-1].stop == start:
                start = own.pop().start
            own.append(DocumentSpan(document, start, stop))
    return tuple(TokenSpans(tuple(own)) for own in spans)


def attention_work(length: int, window_size: WindowSize) -> int:
    """Count the pairs of a query and a key that it sees, in one document."""
    sides = (length - 1 if side is None else min(side, length - 1) for side in window_size)
    return length + sum(side * length - side * (side + 1) // 2 for side in sides)


def _deal_whole(
    documents: list[int], lengths: Mapping[int, int], work: Mapping[int, int], ranks: int
) -> dict[int, int] | None:
    """Give each of ``documents`` a rank. Return None if that is too uneven even with all the others cut."""
    all_tokens, all_work = sum(lengths.values()), sum(work.values()) or 1
    loads = [(0.0, rank, 0.0, 0.0) for rank in range(ranks)]  # The last two are fractions of all.
    owners = {}
    for document in documents:
        _, owners[document], tokens, pairs = loads[0]
        tokens = tokens + lengths[document] / all_tokens
        pairs = pairs + work[document] / all_work
        heapq.heapreplace(loads, (tokens + pairs, owners[document], tokens, pairs))
    fractions = np.array(loads)[:, 2:]
    return owners if (fractions.max(0) - fractions.mean(0)).max() * ranks <= TOLERANCE - 1 else None


def _zigzag(length: int, ranks: int, window_sizes: Collection[WindowSize]) -> Iterator[tuple[int, int, int]]:
    """Yield the rank, start and stop of 2n spans, dealt from rank 0 up to n - 1 and back down.

    That evens out any work that is linear in the position. A long window bends the line, so each
    straight stretch is dealt by itself.
    """
    bends = {0, length}
    for before, after in window_sizes:
        bends |= {before} if before and length / 32 < before < length else set()
        bends |= {length - after} if after and length / 32 < after < length else set()
    for first, last in pairwise(sorted(bends)):
        edges = (first + (last - first) * index // (2 * ranks) for index in range(2 * ranks + 1))
        for index, (start, stop) in enumerate(pairwise(edges)):
            if start < stop:
                yield min(index, 2 * ranks - 1 - index), start, stop
