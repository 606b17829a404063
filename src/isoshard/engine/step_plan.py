"""The plan of a step: which replica takes which items, in which micro-batches.

An item is a document, or a group that must stay together. The plan is a pure function of the items,
so every rank derives the same plan without communicating.
"""

import heapq

import numpy as np


def plan_step(costs: list[int], tokens: list[int], replicas: int, micro_tokens: int) -> list[list[list[int]]]:
    """Return each replica's micro-batches, as indices. All have as many, so the first ones may be empty."""
    plans = [_pack(own, tokens, micro_tokens) for own in _deal(costs, replicas)]
    count = max(1, *map(len, plans))
    return [[[] for _ in range(count - len(plan))] + plan for plan in plans]


def _deal(costs: list[int], replicas: int) -> list[list[int]]:
    """Deal the costliest first to the least loaded replica, and then swap items to relieve the busiest."""
    dealt: list[list[int]] = [[] for _ in range(replicas)]
    heap = [(0, replica) for replica in range(replicas)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, replica = heap[0]
        dealt[replica].append(index)
        heapq.heapreplace(heap, (load + costs[index], replica))

    prices = np.array(costs, dtype=np.float64)
    loads = np.array([prices[own].sum() for own in dealt])
    for _ in range(replicas):
        busiest, idlest = int(loads.argmax()), int(loads.argmin())
        gap = loads[busiest] - loads[idlest]
        # A large gap means few documents, so the table of swaps stays small.
        if gap <= 0.005 * loads[busiest] or not dealt[idlest]:
            break
        given, taken = dealt[busiest][:256], dealt[idlest][:256]
        moved = prices[given][:, None] - prices[taken]
        give, take = divmod(int(np.abs(gap - 2 * moved).argmin()), len(taken))
        if not 0 < moved[give, take] < gap:
            break
        dealt[busiest][give], dealt[idlest][take] = taken[take], given[give]
        loads[busiest] -= moved[give, take]
        loads[idlest] += moved[give, take]
    return dealt


def _pack(items: list[int], tokens: list[int], micro_tokens: int) -> list[list[int]]:
    """Put the longest first, each into the emptiest micro-batch if it fits there, which keeps them even."""
    fewest = min(len(items), -(-sum(min(tokens[item], micro_tokens) for item in items) // micro_tokens))
    batches: list[list[int]] = [[] for _ in range(fewest or bool(items))]
    heap = [(0, index) for index in range(len(batches))]
    for item in sorted(items, key=tokens.__getitem__, reverse=True):
        size, index = heap[0]
        if size and tokens[item] and size + tokens[item] > micro_tokens:
            heapq.heappush(heap, (tokens[item], len(batches)))
            batches.append([item])
        else:
            heapq.heapreplace(heap, (size + tokens[item], index))
            batches[index].append(item)
    return batches
