"""Choosing among layouts, micro-batch sizes and memory options."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

from isoshard.mesh.layout import Layout
from isoshard.options import Recompute, Strategy
from isoshard.planning.case import Case, Choice, Workload
from isoshard.planning.hardware import Hardware
from isoshard.planning.limits import layout_fault
from isoshard.planning.memory import memory_parts
from isoshard.planning.timing import step_seconds
from isoshard.planning.traffic import traffic

USABLE = 0.9  # The rest of a device's memory is the allocator's, the libraries' and the system's.

_MODES: tuple[Recompute, ...] = ("none", "selective", "most", "full")


@dataclass(frozen=True)
class Prediction:
    choice: Choice
    seconds: float
    stages: list[range]  # Each has the layers of one stage of the pipeline.
    memory: dict[str, float]
    traffic: dict[str, float]
    fits: bool

    @property
    def total_memory(self) -> float:
        return sum(self.memory.values())

    @property
    def order(self) -> tuple[bool, float]:
        """The fastest that fits comes first, and of those that do not, the smallest."""
        return not self.fits, self.seconds if self.fits else self.total_memory


def predict(work: Workload, choice: Choice, hardware: Hardware) -> Prediction:
    case = Case(work, choice, hardware.is_gpu)
    sent, memory = traffic(case, widens=hardware.is_gpu), memory_parts(case)
    stages = work.stages(choice.layout.pp, choice.interleave)
    fits = sum(memory.values()) <= USABLE * hardware.memory
    return Prediction(choice, step_seconds(case, sent, hardware), stages, memory, sent, fits)


def best_for(work: Workload, layout: Layout, hardware: Hardware, given: Strategy) -> Prediction:
    """Recompute, sharding and offloading are each added only while the step does not fit."""
    found = []
    for micro_tokens in _micro_sizes(work, layout, hardware, given):
        for choice in _thriftier(_choice(layout, micro_tokens, given), work, hardware, given):
            found.append(predict(work, choice, hardware))
            if found[-1].fits:
                break
    return min(found, key=lambda prediction: prediction.order)


def ranked(work: Workload, ranks: int, hardware: Hardware, given: Strategy, count: int) -> list[Prediction]:
    """Return the ``count`` best layouts of that many ranks, each with its best options."""

    def least_seconds(layout: Layout) -> float:
        """Bound its time from below, as if memory were no object."""
        micro_tokens = _micro_sizes(work, layout, hardware, given)[-1 if layout.pp > 1 else 0]
        case = Case(work, _choice(layout, micro_tokens, given), hardware.is_gpu)
        return step_seconds(case, traffic(case, hardware.is_gpu), hardware) * (0.7 if layout.pp > 1 else 0.98)

    best: list[Prediction] = []
    bounds = {layout: least_seconds(layout) for layout in _layouts(work, ranks, hardware, given.interleave)}
    for layout in sorted(bounds, key=bounds.__getitem__):
        if len(best) == count and (False, bounds[layout]) > best[-1].order:
            break
        smallest = _choice(layout, _micro_sizes(work, layout, hardware, given)[-1], given)
        *_, leanest = _thriftier(smallest, work, hardware, given)
        found = predict(work, leanest, hardware)
        found = best_for(work, layout, hardware, given) if found.fits else found
        best = sorted([*best, found], key=lambda one: one.order)[:count]
    # For a small model, the thriftiest options do not take the least memory.
    return [found for found in best if found.fits] or [best_for(work, best[0].choice.layout, hardware, given)]


def default_micro_tokens(layout: Layout, is_gpu: bool) -> int:
    """Return enough tokens for large products on every rank that splits them."""
    return layout.cp * layout.ulysses * layout.grid[0] * (8192 if is_gpu else 2048)


def _choice(layout: Layout, micro_tokens: int, given: Strategy) -> Choice:
    chosen: dict[str, Any] = {"micro_tokens": micro_tokens, "recompute": given.recompute_mode}
    return Choice(layout=layout, **given.values(Strategy) | chosen)


def _micro_sizes(work: Workload, layout: Layout, hardware: Hardware, given: Strategy) -> list[int]:
    """List the largest first, and none that would make the same micro-batches as a larger one."""
    if given.micro_tokens:
        return [given.micro_tokens]
    most = default_micro_tokens(layout, hardware.is_gpu)
    rows, length = (
        math.ceil(work.rows / (layout.ep * layout.fsdp * layout.dp)),
        work.length * work.row_documents,
    )
    sizes = {min(max(1, size // length), rows): size for size in (most // 8, most // 4, most // 2, most)}
    return sorted(sizes.values(), reverse=True)


def _thriftier(choice: Choice, work: Workload, hardware: Hardware, given: Strategy) -> Iterator[Choice]:
    modes = (
        [given.recompute_mode]
        if given.recompute or given.offload
        else _MODES
        if work.is_training
        else _MODES[:1]
    )
    has_copies = choice.layout.cp * choice.layout.ulysses * choice.layout.ep > 1 and choice.layout.fsdp == 1
    for mode in modes:
        yield (choice := replace(choice, recompute=mode))
        if has_copies and not choice.shard_weights:
            yield replace(choice, shard_weights=True)
    if hardware.is_gpu and work.is_training:
        choice = replace(choice, shard_weights=choice.shard_weights or has_copies)
        yield (choice := replace(choice, offload=choice.recompute != "none"))
        yield replace(choice, offload_optimizer=True)


def _layouts(work: Workload, ranks: int, hardware: Hardware, interleave: int) -> Iterable[Layout]:
    """On many ranks, yield only those that leave each enough work and keep the talkative axes short."""
    arch, is_large = work.arch, ranks > 16
    yield Layout(dp=ranks)
    for tp, ulysses in product(_divisors(ranks), repeat=2):
        if ranks % (tp * ulysses) or (
            is_large and (tp > 64 or (ulysses > 1 and tp * ulysses > hardware.per_node))
        ):
            continue
        grids = [rows for rows in _divisors(tp) if 1 < rows <= tp // rows <= 2 * rows]
        for rows, pp in product([None, *grids], _divisors(ranks // (tp * ulysses))):
            rest = ranks // (tp * ulysses * pp)
            for cp in _divisors(rest):
                replicas = rest // cp
                is_thin = work.length < 512 * cp * ulysses and replicas * 2 <= work.rows
                if is_large and (replicas > work.rows or (cp > 1 and is_thin)):
                    continue
                for ep in _divisors(replicas) if arch.traits.routers else [1]:
                    data = replicas // ep
                    within_node = math.gcd(data, max(1, hardware.per_node // (tp * ulysses * cp * ep)))
                    for fsdp in {1, within_node, math.gcd(data, 64), data}:
                        layout = Layout(tp, ulysses, cp, ep, fsdp, data // fsdp, pp, rows)
                        if layout.dp < ranks and not layout_fault(layout, arch, interleave, work.teacher):
                            yield layout


@cache
def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
