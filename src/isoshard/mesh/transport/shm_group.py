"""The shared-memory transport is also a ``torch.distributed`` backend, so ``dist.*`` calls work on it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from isoshard.mesh.calls import make_note
from isoshard.mesh.layout import even_sizes
from isoshard.mesh.transport.shm_transport import Operation, SharedMemoryTransport
from isoshard.torch_private import add_old_method_names

BACKEND = "isoshard_shm"

_OPERATIONS: list[tuple[Any, Operation]] = [
    (dist.ReduceOp.SUM, torch.add),
    (dist.ReduceOp.PRODUCT, torch.mul),
    (dist.ReduceOp.MIN, torch.minimum),
    (dist.ReduceOp.MAX, torch.maximum),
]


class _Done(dist.Work):
    def __init__(self, result: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._result = list(result)

    def wait(self, timeout: Any = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> Any:
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self._result)
        return future


class SharedMemoryGroup(dist.ProcessGroup):
    def __init__(self, options: Any, _backend_options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)
        ranks = list(options.global_ranks_in_group) or list(range(options.group_size))
        self.transport = SharedMemoryTransport(options.store, options.group_rank, ranks, options.timeout)
        self._name, self._description = options.group_id, ""

    def allreduce(self, tensors: Any, opts: Any = None) -> dist.Work:
        with _filling(tensors) as out:
            flat = _flat(tensors)
            self.transport.all_reduce(_note("all_reduce", flat, len(flat)), out, flat, _operation(opts))
            self._average(out, opts)
        return _Done(tensors)

    def broadcast(self, tensors: Any, opts: Any) -> dist.Work:
        with _filling(tensors) as out:
            self.transport.broadcast(
                _note("broadcast", out, len(out), opts.rootRank), out.copy_(_flat(tensors)), opts.rootRank
            )
        return _Done(tensors)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        with _filling(outputs[0]) as out:
            counts = _counts(outputs[0])
            self.transport.all_gather(_note("all_gather", inputs[0], *counts), out, _flat(inputs), counts)
        return _Done(outputs[0])

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        with _filling([output]) as out:
            counts = [input.numel()] * self.size()
            self.transport.all_gather(_note("all_gather", input, *counts), out, _flat([input]), counts)
        return _Done([output])

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        return self._reduce_scatter(outputs, inputs[0], _counts(inputs[0]), opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self._reduce_scatter([output], [input], [output.numel()] * self.size(), opts)

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        with _filling(outputs) as out:
            self.transport.all_to_all(
                _note("all_to_all", out), out, _flat(inputs), _counts(outputs), _counts(inputs)
            )
        return _Done(outputs)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, received: list[int], sent: list[int], opts: Any = None
    ) -> dist.Work:
        return self.alltoall(
            output.split(received or even_sizes(len(output), self.size())),
            input.split(sent or even_sizes(len(input), self.size())),
        )

    def barrier(self, opts: Any = None) -> dist.Work:
        self.transport.barrier(_note("barrier", torch.empty(0)))
        return _Done()

    def shutdown(self) -> None:
        self.transport.close()

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _reduce_scatter(self, outputs: Any, inputs: Any, counts: list[int], opts: Any) -> dist.Work:
        with _filling(outputs) as out:
            self.transport.reduce_scatter(
                _note("reduce_scatter", out, *counts), out, _flat(inputs), counts, _operation(opts)
            )
            self._average(out, opts)
        return _Done(outputs)

    def _average(self, total: Tensor, opts: Any) -> None:
        if opts is not None and opts.reduceOp == dist.ReduceOp.AVG:
            total /= self.size()


def _note(call: str, x: Tensor, *agreed: int) -> bytes:
    return make_note((f"torch.distributed.{call}", x.dtype, x.shape), call, x.dtype, *agreed)


def _operation(opts: Any) -> Operation:
    if opts is None or opts.reduceOp == dist.ReduceOp.AVG:
        return torch.add
    for known, operation in _OPERATIONS:
        if opts.reduceOp == known:
            return operation
    raise NotImplementedError("shared memory reduces by SUM, AVG, PRODUCT, MIN and MAX only")


def _counts(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    parts = [tensor.detach().contiguous().view(-1) for tensor in tensors]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


@contextmanager
def _filling(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield a flat tensor whose contents end up in ``tensors``."""
    if len(tensors) == 1 and tensors[0].is_contiguous():
        yield tensors[0].detach().view(-1)
        return
    out = tensors[0].new_empty(sum(_counts(tensors)))
    yield out
    for tensor, part in zip(tensors, out.split(_counts(tensors)), strict=True):
        tensor.detach().copy_(part.view(tensor.shape))


add_old_method_names(SharedMemoryGroup)
dist.Backend.register_backend(BACKEND, SharedMemoryGroup, extended_api=True, devices=["cpu"])
