"""One rank of a large job, run by itself: it makes all its calls, and nothing travels."""

import torch

from isoshard.mesh.axis import Axis
from isoshard.mesh.job import Job
from isoshard.mesh.layout import Layout
from isoshard.mesh.mesh import Mesh
from isoshard.mesh.transport.interface import GroupTransport


def lone_mesh(layout: Layout, device: str, rank: int = 0, fills: bool = True) -> Mesh:
    """Without ``fills``, what is received is whatever lay in the buffer, and costs no time."""
    return Mesh(layout, LoneRank(torch.device(device), rank, layout.ranks, fills))


class LoneRank(Job):
    def __init__(self, device: torch.device, rank: int, size: int, fills: bool) -> None:
        super().__init__(device)
        self.rank, self.size, self._fills = rank, size, fills

    def gather_objects(self, value):
        return [value]

    def axes(self, wanted):
        return [self._silent_axis(ranks) for ranks in wanted]

    def links(self, purpose, pairs):
        return self.axes([tuple(sorted(pair)) for pair in pairs])

    def _silent_axis(self, ranks: tuple[int, ...]) -> Axis:
        rank = ranks.index(self.rank)
        transport = Silent(_Echo(rank, self._fills)) if ranks[1:] else None
        return Axis(rank, len(ranks), ranks, self.device, None, transport, self.log)


class Silent(GroupTransport):
    """NCCL's transport, and so the copies that it makes, over a group that has no other members."""

    def __init__(self, group: "_Echo") -> None:
        self._group, self._is_gloo = group, False


class _Held(list):
    """It keeps its tensors until it is awaited, which is the longest that NCCL's work does."""

    wait = list.clear


class _Echo:
    """A process group whose other members have what this one has or, where sizes differ, noise."""

    def __init__(self, rank: int, fills: bool) -> None:
        self._rank, self._fills = rank, fills

    def allreduce(self, tensors):
        # Made-up activations can overflow, and the optimizer refuses a norm that is not finite.
        return _Held([tensors[0].nan_to_num_(1.0, 1.0, -1.0)])

    def _allgather_base(self, out, x):
        return self.allgather([out.split(len(x))], [x])

    def allgather(self, outs, inputs):
        return self._arrive(outs[0], inputs[0])

    def _reduce_scatter_base(self, out, x, _):
        return self.reduce_scatter([out], [x.split(len(out))])

    def reduce_scatter(self, outs, inputs):
        return self._arrive(outs, inputs[0][self._rank])

    def alltoall_base(self, out, x, *_):
        return self._arrive([out], x)

    def broadcast(self, x, root):
        return _Held([x]) if root == self._rank else self._arrive([x], None)

    def reduce(self, x, _):
        return _Held([x])

    def send(self, tensors, *_):
        return _Held(tensors)

    def recv(self, tensors, *_):
        return self._arrive(tensors, None)

    def _arrive(self, outs, own) -> _Held:
        for out in outs if self._fills else ():
            if own is not None and own.shape == out.shape:
                out.data.copy_(own)
            else:
                out.data.normal_(std=0.02) if out.is_floating_point() else out.data.zero_()
        return _Held([*outs, own])
