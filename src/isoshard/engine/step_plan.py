"""The plan of a step: which replica takes which documents, in which micro-batches.

It is a pure function of the documents, so every rank derives the same plan without communicating.
"""

import heapq
from collections.abc import Sequence

import numpy as np

from isoshard.model.architecture import Architecture
from isoshard.model.cost import document_cost
from isoshard.objectives.examples import Example

MicroBatch = list[Example]


def plan_step(
    examples: Sequence[Example], arch: Architecture, replicas: int, micro_tokens: int
) -> list[list[MicroBatch]]:
    """Each replica's micro-batches. All have as many, and at least one; the first ones may be empty."""
    useful = [
        example for example in examples if example.targets or (arch.has_balancing_loss and len(example))
    ]
    shares = _deal([document_cost(arch, len(example), example.targets) for example in useful], replicas)
    plans = [_pack([useful[index] for index in share], micro_tokens) for share in shares]
    count = max(1, *map(len, plans))
    return [[[] for _ in range(count - len(plan))] + plan for plan in plans]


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


def _pack(documents: list[Example], micro_tokens: int) -> list[MicroBatch]:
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
