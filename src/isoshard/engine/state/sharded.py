"""A model's weights and gradients, sharded in buckets: one for each unit and set of holders."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from isoshard.engine.state.bucket import ALIGNMENT, BoxRun, Bucket, Piece, Storage
from isoshard.engine.state.gathering import Gathering
from isoshard.kernels.precision import cached_chunks, wide
from isoshard.mesh.mesh import Mesh
from isoshard.mesh.workspace import Workspace
from isoshard.model.network import Stage
from isoshard.parallel.parallelism import Parallelism
from isoshard.parallel.weights import Weight, as_slices


class _Key(NamedTuple):
    """Ranks that share several buckets must come to them in one order, which is that of the keys."""

    unit: int  # It is -1 for a weight that both ends of a pipeline hold.
    is_frozen: bool
    holders: tuple[int, ...]
    shards: tuple[int, ...]
    replicas: tuple[int, ...]


class ShardedState:
    """It holds the weights of a rank's ``stages``, with ZeRO-1's sharding or, on request, ZeRO-3's.

    A weight that several units use belongs to the first, whose backward comes last.
    """

    def __init__(self, stages: Sequence[Stage], parallelism: Parallelism, offload: bool) -> None:
        mesh, dtype, shard_weights = parallelism.mesh, parallelism.dtype, parallelism.is_sharded
        self.mesh, self.dtype, self._is_sequential = mesh, dtype, stages[0].is_sequential
        self.home = torch.device("cpu") if offload else mesh.device  # The masters lie here.
        units = [unit for stage in stages for unit in stage.units()]
        owners: dict[Weight, int] = {}
        contents: dict[_Key, list[BoxRun]] = defaultdict(list)
        for index, unit in enumerate(units):
            for weight in unit.modules():
                if isinstance(weight, Weight) and weight not in owners:
                    owners[weight] = index
                    for run in _runs(weight):
                        contents[_key(run, index, mesh, shard_weights)].append(run)

        keys = sorted(contents)
        axes = iter(mesh.job.axes([ranks for key in keys for ranks in (key.shards, key.replicas)]))
        # A grid's gradients stay in buffers made once. Elsewhere they take the place of freed activations.
        self.workspace = Workspace(mesh.device) if mesh.layout.tp_rows and not shard_weights else None
        storage = Storage(dtype, self.home, self.workspace)
        self.buckets = [Bucket(next(axes), next(axes), contents[key], storage) for key in keys]
        self.trained = [bucket for bucket in self.buckets if not bucket.is_frozen]
        self._gathering = Gathering(list(owners), self.buckets, storage.dtype, mesh.device)

        self._owned: dict[nn.Module, list[Bucket]] = {unit: [] for unit in units}
        for bucket in self.trained:
            self._owned[units[owners[bucket.slots[0].weight]]].append(bucket)
        self._at_both_ends = {bucket for key, bucket in zip(keys, self.buckets, strict=True) if key.unit < 0}
        for stage in (stage.units() for stage in stages):
            for before, unit, after in zip([None, *stage], stage, [*stage[1:], None], strict=False):
                unit.register_forward_pre_hook(partial(self._before_forward, after))
                unit.register_forward_hook(partial(self._after_forward, before))

        own = {
            name: (shape, w.fill if w.is_frozen else None) for w in owners for name, shape in w.shapes.items()
        }
        known = {name: entry for part in mesh.job.gather_objects(own) for name, entry in part.items()}
        self.shapes = {name: shape for name, (shape, _) in known.items()}
        self.frozen = {name: fill for name, (_, fill) in known.items() if fill}
        self._pieces: dict[str, list[tuple[Bucket, Piece]]] = defaultdict(list)
        for bucket in self.trained:
            for piece in bucket.pieces():
                self._pieces[piece.name].append((bucket, piece))
        self.clear_gradient()

    @torch.no_grad()
    def update(self, change: Callable[[Bucket], None], buckets: Sequence[Bucket]) -> None:
        """Let ``change`` rewrite and round the masters of ``buckets``, and tell all their holders."""
        self._gathering.release_all()
        sending = []
        for bucket in buckets:
            change(bucket)
            sending.append(bucket.publish())
        for pending in sending:
            pending.wait()
        self._gathering.refresh()
        self.clear_gradient()

    def clear_gradient(self, micro_batches: int = 1) -> None:
        for bucket in self.trained:
            bucket.clear_gradient(micro_batches)
        self.has_gradient = self._is_last_pass = False
        self._in_backward: nn.Module | None = None
        self._leaving: list[tuple[Bucket, bool]] = []
        self._unscattered = {bucket for bucket in self.trained if bucket.is_sharded}

    @contextmanager
    def backward_pass(self, is_last: bool) -> Iterator[None]:
        """Wrap one stage's backward. In a step's last, each unit's gradients set off once whole."""
        self._is_last_pass = is_last
        yield
        self._end_unit(None)

    def finish_gradient(self) -> None:
        for bucket in self.trained:
            if bucket in self._unscattered:  # Its owner did not run, or another unit's backward came later.
                bucket.scatter()
            bucket.reduce()
        self.has_gradient = True

    def gradient_norm(self) -> Tensor:
        # Row by row, as one fp32 sum over millions of terms would lose digits.
        parts = (
            x for bucket in self.trained for (x,) in cached_chunks(bucket.gradient().view(-1, ALIGNMENT))
        )
        rows = [torch.linalg.vector_norm(x, dim=1, dtype=wide(x.dtype)) for x in parts]
        squares = torch.cat([torch.zeros(1, device=self.mesh.device), *rows]).double().square_()
        return self.mesh.world.sum(squares.sum()).wait().sqrt()

    def whole(self, name: str, share_of: Callable[[Bucket], Tensor], root: int | None = None) -> Tensor:
        """Gather a trained tensor from its owners. Given a ``root``, the other ranks get an empty one."""
        world, pieces = self.mesh.world, self._pieces[name]
        empty = torch.empty(0, dtype=wide(self.dtype), device=self.mesh.device)
        own = torch.cat([empty, *(piece.within(share_of(b)).flatten().to(empty) for b, piece in pieces)])
        regions = self.mesh.job.gather_objects([piece.region for _, piece in pieces])
        sizes = [[math.prod(map(len, region)) for region in held] for held in regions]
        if root is None:
            flat = world.gather(own, list(map(sum, sizes))).wait()
        else:
            sent = [len(own) * (rank == root) for rank in range(world.size)]
            flat = world.exchange(own, sent, [sum(held) * (world.rank == root) for held in sizes]).wait()
            if world.rank != root:
                return empty
        whole = empty.new_empty(self.shapes[name])
        for region, values in zip(chain(*regions), flat.split([*chain(*sizes)]), strict=True):
            whole[as_slices(region)] = values.view(*map(len, region))
        return whole

    def _before_forward(self, following: nn.Module | None, unit: nn.Module, _inputs: object) -> None:
        # If recompute replays a unit, the one whose backward asked for that still needs its weights.
        self._gathering.visit((unit, self._in_backward), following)

    def _after_forward(
        self, earlier: nn.Module | None, unit: nn.Module, _inputs: object, out: Tensor
    ) -> None:
        def before_backward(_grad: Tensor) -> None:
            # Autograd goes from the newest operation to the oldest, so the unit after this one is done.
            self._end_unit(unit)
            self._unscattered.update(self._gathering.visit((unit,), earlier))

        if out.requires_grad:
            out.register_hook(before_backward)

    def _end_unit(self, following: nn.Module | None) -> None:
        """Sums are awaited a unit later: they overlap with its work, and their terms do not pile up."""
        ended, self._in_backward = self._in_backward, following
        leaving, self._leaving = self._leaving, []
        for bucket, is_whole in leaving:
            bucket.settle()
            if is_whole:
                self._reduce(bucket)
        for bucket in self._owned[ended] if ended else ():
            # The other end of the pipeline is still waiting for this rank's gradients.
            is_whole = self._is_last_pass and self._is_sequential and bucket not in self._at_both_ends
            if bucket.is_sharded:
                bucket.scatter()
                self._unscattered.discard(bucket)
                self._leaving.append((bucket, is_whole))
            elif is_whole:
                self._reduce(bucket)

    def _reduce(self, bucket: Bucket) -> None:
        bucket.reduce()
        self._leaving.append((bucket, False))


def _runs(weight: Weight) -> Iterator[BoxRun]:
    row = 0
    for _, alike in groupby(weight.boxes, key=lambda box: (box.holders, box.contributes)):
        boxes = list(alike)
        rows = slice(row, row + sum(box.shape[0] for box in boxes))
        yield BoxRun(weight, boxes, rows)
        row = rows.stop


def _key(run: BoxRun, unit: int, mesh: Mesh, shard_weights: bool) -> _Key:
    layout, scope = mesh.layout, run.weight.scope
    axes = ("ulysses", "cp", "fsdp") if scope == "expert" else ("ulysses", "cp", "fsdp", "ep")
    within = sorted(rank for holder in run.boxes[0].holders for rank in layout.peers(holder, *axes))
    ends = (mesh.pp.ranks[0], mesh.pp.ranks[-1]) if scope == "ends" else (mesh.rank,)
    across = sorted({rank for end in ends for rank in layout.peers(end, "dp")})
    holders = sorted(rank + offset - mesh.rank for rank in within for offset in across)
    shards, replicas = (within, across) if shard_weights else ([mesh.rank], holders)
    return _Key(
        -1 if scope == "ends" else unit, run.weight.is_frozen, tuple(holders), tuple(shards), tuple(replicas)
    )
