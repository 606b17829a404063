"""Giving each weight its value: always, or under sharding only around the unit that uses it.

A value is a view that stays valid while its memory is let go and taken again, so autograd may refer to it.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import torch
from torch import nn

from isoshard.engine.state.bucket import Bucket, Slot, let_go, take_back
from isoshard.parallel.weights import Weight


class Gathering:
    def __init__(
        self, weights: Sequence[Weight], buckets: Sequence[Bucket], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._buckets, self._held = buckets, set[Bucket]()
        self._slots: dict[Weight, list[Slot]] = defaultdict(list)
        for slot in sorted((slot for b in buckets for slot in b.slots), key=lambda slot: slot.rows.start):
            self._slots[slot.weight].append(slot)
        # A weight that lies in several buckets is a copy, joined from them.
        self._joined = [weight for weight in weights if len(self._slots[weight]) > 1]
        self._passing = {w for w in self._joined if any(slot.bucket.is_sharded for slot in self._slots[w])}
        self._fresh = set[Weight]()
        self._needs = cache(self._find_needs)
        for weight in weights:
            slots = self._slots[weight]
            weight.sinks = [slot for slot in slots if slot.boxes[0].contributes and not weight.is_frozen]
            value = (
                slots[0].value if len(slots) == 1 else torch.empty(weight.shape, dtype=dtype, device=device)
            )
            weight.value = value.requires_grad_()
            if weight in self._passing:
                let_go(weight.value)

    def refresh(self) -> None:
        """Join the weights again, after the buckets' values have changed."""
        for weight in self._joined:
            if weight not in self._passing:
                self._join(weight)

    def visit(self, units: tuple[nn.Module | None, ...], following: nn.Module | None) -> list[Bucket]:
        """Make the ``units``' weights whole, start on ``following``'s, and free the rest.

        Return the sharded buckets that the ``units`` use.
        """
        buckets, weights = self._needs(*units)
        next_buckets, _ = self._needs(following)
        self._keep({*buckets, *next_buckets}, weights)
        for bucket in (*buckets, *next_buckets):
            bucket.gather()
        for bucket in buckets:
            bucket.gather().wait()
        for weight in weights - self._fresh:
            self._join(weight)
        self._fresh = weights
        return buckets

    def release_all(self) -> None:
        self._keep(set(), set())

    def _keep(self, buckets: set[Bucket], weights: set[Weight]) -> None:
        for bucket in self._held - buckets:
            bucket.release()
        for weight in self._fresh - weights:
            let_go(weight.value)
        self._held, self._fresh = buckets, self._fresh & weights

    def _find_needs(self, *units: nn.Module | None) -> tuple[list[Bucket], set[Weight]]:
        weights = {x for unit in units if unit is not None for x in unit.modules() if isinstance(x, Weight)}
        used = {slot.bucket for weight in weights for slot in self._slots[weight]}
        return [
            bucket for bucket in self._buckets if bucket in used and bucket.is_sharded
        ], weights & self._passing

    @torch.no_grad()
    def _join(self, weight: Weight) -> None:
        take_back(weight.value)
        torch.cat([slot.value for slot in self._slots[weight]], out=weight.value.data)
