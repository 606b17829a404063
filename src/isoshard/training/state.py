"""A model's weights and gradients, sharded in buckets: one for each unit and set of holders."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from isoshard.kernels.precision import wide
from isoshard.mesh.mesh import REPLICA_AXES, Mesh
from isoshard.mesh.workspace import Workspace
from isoshard.parallel.weights import Box, Weight, as_slices
from isoshard.training.bucket import ALIGNMENT, Bucket, Piece, Run, Slot


class ShardedState:
    def __init__(self, units: Sequence[nn.Module], mesh: Mesh, dtype: torch.dtype) -> None:
        """A weight that several units share belongs to the first, whose backward comes last."""
        self.mesh, self.dtype = mesh, dtype
        self._slots: dict[Weight, list[Slot]] = {}
        contents: dict[tuple[int, tuple[int, ...]], list[Run]] = defaultdict(list)
        for index, unit in enumerate(units):
            for weight in unit.modules():
                if isinstance(weight, Weight) and weight not in self._slots:
                    self._slots[weight] = []
                    for run in _runs(weight):
                        contents[index, self._all_holders(run.boxes[0])].append(run)

        keys = sorted(contents)  # ranks that share several buckets must come to them in one order
        axes = mesh.job.axes([holders for _, holders in keys])
        # A grid's gradients stay in buffers made once. Elsewhere they take the place of freed activations.
        self.workspace = Workspace(mesh.device) if mesh.layout.tp_rows else None
        self.buckets = [
            Bucket(axis, contents[key], dtype, self.workspace) for key, axis in zip(keys, axes, strict=True)
        ]
        self._unit_buckets: dict[nn.Module, list[Bucket]] = {unit: [] for unit in units}
        for (index, _), bucket in zip(keys, self.buckets, strict=True):
            self._unit_buckets[units[index]].append(bucket)

        for slot in sorted(
            (slot for b in self.buckets for slot in b.slots), key=lambda slot: slot.rows.start
        ):
            self._slots[slot.weight].append(slot)
        for weight, slots in self._slots.items():
            weight.sinks = [slot for slot in slots if slot.boxes[0].contributes]
        self.shapes = {name: shape for weight in self._slots for name, shape in weight.shapes.items()}
        self._pieces: dict[str, list[tuple[Bucket, Piece]]] = defaultdict(list)
        for bucket in self.buckets:
            for piece in bucket.pieces():
                self._pieces[piece.name].append((bucket, piece))
        self.has_gradient = False

    @torch.no_grad()
    def update(self, change: Callable[[Bucket], None]) -> None:
        """Let ``change`` rewrite each bucket's master, and bring all ranks' weights up to date."""
        sending = []
        for bucket in self.buckets:
            change(bucket)
            sending.append(bucket.publish())
        for pending in sending:
            pending.wait()
        for weight, slots in self._slots.items():
            weight.value = self._value(weight, slots).requires_grad_()
        self.clear_gradient()

    def clear_gradient(self, micro_batches: int = 1) -> None:
        for bucket in self.buckets:
            bucket.clear_gradient(micro_batches)
        self.has_gradient = False

    @contextmanager
    def reducing(self) -> Iterator[None]:
        """Wraps a step's last forward and backward: a unit's gradients set off as soon as they are whole."""
        hooks = [unit.register_forward_pre_hook(self._reduce_after_backward) for unit in self._unit_buckets]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        for bucket in self.buckets:
            bucket.reduce()
        self.has_gradient = True

    def gradient_norm(self) -> float:
        # Row by row, as one fp32 sum over millions of terms would lose digits.
        rows = [torch.linalg.vector_norm(b.gradient().view(-1, ALIGNMENT), dim=1) for b in self.buckets]
        return self.mesh.world.sum(torch.cat(rows).double().square_().sum()).wait().sqrt().item()

    def whole(self, name: str, share_of: Callable[[Bucket], Tensor]) -> Tensor:
        """A global tensor, put together on every rank from the owners' shares."""
        whole = torch.zeros(self.shapes[name], dtype=wide(self.dtype), device=self.mesh.device)
        for bucket, piece in self._pieces[name]:
            whole[as_slices(piece.region)] = piece.within(share_of(bucket))
        return self.mesh.world.sum(whole, in_place=True).wait()

    def _all_holders(self, box: Box) -> tuple[int, ...]:
        return tuple(
            sorted(rank for holder in box.holders for rank in self.mesh.layout.peers(holder, *REPLICA_AXES))
        )

    def _value(self, weight: Weight, slots: list[Slot]) -> Tensor:
        """A view of the bucket where the weight lies in one, and otherwise a copy."""
        if not slots:
            return torch.empty(weight.shape, dtype=self.dtype, device=self.mesh.device)
        parts = [slot.bucket.values[slot.span] for slot in slots]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(weight.shape).detach()

    def _reduce_after_backward(self, unit: nn.Module, inputs: tuple[Any, ...]) -> None:
        # Autograd goes from the newest operation to the oldest, so the unit is done before its input.
        if isinstance(inputs[0], Tensor):
            inputs[0].register_hook(partial(_reduce, self._unit_buckets[unit]))


def _runs(weight: Weight) -> Iterator[Run]:
    row = 0
    for _, alike in groupby(weight.boxes, key=lambda box: (box.holders, box.contributes)):
        boxes = list(alike)
        rows = slice(row, row + sum(box.shape[0] for box in boxes))
        yield Run(weight, boxes, rows)
        row = rows.stop


def _reduce(buckets: list[Bucket], _grad: Tensor) -> None:
    for bucket in buckets:
        bucket.reduce()
