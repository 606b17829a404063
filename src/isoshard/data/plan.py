"""The plan of a step: which replica takes which documents, in which micro-batches.

It is a pure function of the documents, so every rank derives the same plan without communicating.
"""

import heapq
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from isoshard.data.documents import IGNORED, Integers
from isoshard.data.objective import Example
from isoshard.kernels.block import Reach
from isoshard.model.architecture import Architecture
from isoshard.parallel.shards import Shard, attention_work, place
from isoshard.parallel.tokens import Seat, Tokens

MicroBatch = list[Example]


def plan_step(
    examples: Sequence[Example], arch: Architecture, replicas: int, micro_tokens: int
) -> list[list[MicroBatch]]:
    """Each replica's micro-batches. All have as many, and at least one; the first ones may be empty."""
    useful, reaches = [example for example in examples if example.targets], Counter(arch.reaches)
    shares = _deal([_cost(example, arch, reaches) for example in useful], replicas)
    plans = [_pack([useful[index] for index in share], micro_tokens) for share in shares]
    count = max(1, *map(len, plans))
    return [[[] for _ in range(count - len(plan))] + plan for plan in plans]


def to_tokens(
    batch: MicroBatch, arch: Architecture, seat: Seat, step_key: int | None, device: torch.device
) -> Tokens:
    examples, rows = {example.number: example for example in batch}, seat.row.size
    shards = place(
        {n: len(example) for n, example in examples.items()}, seat.cp.size * rows, set(arch.reaches)
    )
    by_row = [
        shard.split(seat.ulysses.size)[seat.ulysses.rank] for shard in shards[seat.cp.rank * rows :][:rows]
    ]
    holders = [held for shard in by_row for held in shard.split(seat.sequence.size)]
    own = seat.row.rank * seat.sequence.size + seat.sequence.rank

    def taken(field: str, *parts: Shard) -> Integers:
        pieces = (getattr(examples[n], field)[start:stop] for part in parts for n, start, stop in part.pieces)
        return np.concatenate([np.empty(0, dtype=np.int64), *pieces])

    answers = [taken("answers", held) for held in holders]
    targets = [wanted[wanted != IGNORED] for wanted in answers]
    ids, target_rows, target_ids = (
        torch.from_numpy(array).to(device, non_blocking=True)
        for array in (
            taken("ids", *holders),
            np.flatnonzero(answers[own] != IGNORED),
            np.concatenate(targets),
        )
    )
    return Tokens(
        ids=ids,
        sizes=list(map(len, holders)),
        held=holders[own],
        positions=by_row[seat.row.rank].coordinates(device)[1],
        shards=shards,
        target_rows=target_rows,
        target_ids=target_ids,
        target_sizes=list(map(len, targets)),
        step_key=step_key,
    )


def _cost(example: Example, arch: Architecture, reaches: Counter[Reach]) -> int:
    """Multiplications in the forward pass."""
    length, width = len(example), arch.heads * arch.head_size
    products = arch.hidden * (2 * width + 2 * arch.kv_heads * arch.head_size + (2 + arch.is_gated) * arch.mlp)
    pairs = sum(layers * attention_work(length, reach) for reach, layers in reaches.items())
    return (
        arch.layers * length * products + 2 * pairs * width + example.targets * arch.hidden * arch.vocabulary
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
