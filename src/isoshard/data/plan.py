"""The plan of a step: which replica takes which documents, in which micro-batches.

It is a pure function of the documents, so every rank derives the same plan without communicating.
"""

import heapq
from collections.abc import Sequence

import numpy as np
import torch

from isoshard.data.documents import IGNORED, Document
from isoshard.model.architecture import Architecture
from isoshard.parallel.tokens import Tokens

MicroBatch = list[Document]


def plan_step(
    documents: Sequence[Document], arch: Architecture, replicas: int, micro_tokens: int
) -> list[list[MicroBatch]]:
    """Each replica's micro-batches. All have as many, and at least one; the first ones may be empty."""
    useful = [document for document in documents if document.targets]
    shares = _deal([_cost(document, arch) for document in useful], replicas)
    plans = [_pack([useful[index] for index in share], micro_tokens) for share in shares]
    count = max(1, *map(len, plans))
    return [[[] for _ in range(count - len(plan))] + plan for plan in plans]


def to_tokens(batch: MicroBatch, device: torch.device) -> Tokens:
    nothing = np.empty(0, dtype=np.int64)
    ids = np.concatenate([nothing, *(document.ids for document in batch)])
    positions = np.concatenate([nothing, *(np.arange(len(document)) for document in batch)])
    following = np.concatenate([nothing, *(np.append(document.labels[1:], IGNORED) for document in batch)])
    rows = np.flatnonzero(following != IGNORED)
    ids_, positions_, rows_, targets = (
        torch.from_numpy(array).to(device, non_blocking=True)
        for array in (ids, positions, rows, following[rows])
    )
    return Tokens(ids_, positions_, tuple(map(len, batch)), rows_, targets)


def _cost(document: Document, arch: Architecture) -> int:
    """Multiplications in the forward pass."""
    length, width = len(document), arch.heads * arch.head_size
    products = arch.hidden * (2 * width + 2 * arch.kv_heads * arch.head_size + 3 * arch.mlp)
    return (
        arch.layers * length * (products + length * width) + document.targets * arch.hidden * arch.vocabulary
    )


def _deal(costs: list[int], replicas: int) -> list[list[int]]:
    """Indices for each replica: dearest first to the least loaded, then swaps that relieve the busiest."""
    shares: list[list[int]] = [[] for _ in range(replicas)]
    heap = [(0, replica) for replica in range(replicas)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, replica = heap[0]
        shares[replica].append(index)
        heapq.heapreplace(heap, (load + costs[index], replica))

    prices = np.array(costs, dtype=np.float64)
    loads = np.array([prices[share].sum() for share in shares])
    for _ in range(replicas):
        busiest, idlest = int(loads.argmax()), int(loads.argmin())
        gap = loads[busiest] - loads[idlest]
        # A large gap means few documents, so the table of swaps stays small.
        if gap <= 0.005 * loads[busiest] or not shares[idlest]:
            break
        given, taken = shares[busiest][:256], shares[idlest][:256]
        moved = prices[given][:, None] - prices[taken]
        give, take = divmod(int(np.abs(gap - 2 * moved).argmin()), len(taken))
        if not 0 < moved[give, take] < gap:
            break
        shares[busiest][give], shares[idlest][take] = taken[take], given[give]
        loads[busiest] -= moved[give, take]
        loads[idlest] += moved[give, take]
    return shares


def _pack(documents: list[Document], micro_tokens: int) -> list[MicroBatch]:
    """Longest first, each into the emptiest micro-batch if it fits there, which keeps them even."""
    fewest = min(len(documents), -(-sum(min(len(d), micro_tokens) for d in documents) // micro_tokens))
    batches: list[MicroBatch] = [[] for _ in range(fewest)]
    heap = [(0, index) for index in range(fewest)]
    for document in sorted(documents, key=len, reverse=True):
        size, index = heap[0]
        if size and size + len(document) > micro_tokens:
            heapq.heappush(heap, (len(document), len(batches)))
            batches.append([document])
        else:
            heapq.heapreplace(heap, (size + len(document), index))
            batches[index].append(document)
    return batches
