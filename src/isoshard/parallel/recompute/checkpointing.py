"""Activation checkpointing can partition and offload the inputs it keeps (ZeRO-R; Rajbhandari et al. 2020).

PyTorch's non-reentrant checkpointing runs the function again, with the generators and the autocast state
that it first had. What is added here is where its inputs wait.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from isoshard.errors import InputError
from isoshard.kernels.fingerprint import fingerprint
from isoshard.kernels.random import key_of
from isoshard.mesh.axis import Axis
from isoshard.parallel.recompute.stash import Stash
from isoshard.torch_private import tree_flatten, tree_leaves, tree_unflatten

T = TypeVar("T")

_MARK = "isoshard.stash"  # The graph nodes that end a checkpoint have this in their metadata.
_SEARCHED_NODES = 64


def recompute(
    fn: Callable[..., T], /, *args: Any, partition: Axis | None = None, offload: bool = False, **kwargs: Any
) -> T:
    """Return ``fn(*args, **kwargs)``, and keep only its inputs. Backward runs it again.

    With ``partition``, each rank of that axis keeps its shard of every tensor among the arguments, which
    must be the same on all. With ``offload``, what is kept waits in pinned host memory. Parameters stay
    as they are, since a copy would free nothing.
    """
    if not (partition is None or isinstance(partition, Axis)):
        raise InputError(f"partition is {partition!r:.60}, but must be an axis, such as mesh.tp, or None")
    if not torch.is_grad_enabled():
        return fn(*args, **kwargs)
    axis = partition if partition is not None and partition.size > 1 else None
    tensors = {id(x): x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}.values()
    moved = [x for x in tensors if _is_movable(x, axis, offload)]
    if axis is not None:
        _require_alike(moved, axis)
    stash = Stash(moved, axis, partial(_room, offload), _earlier_stash(moved))
    result = checkpoint_call(fn, args, kwargs, moved, stash.fetch)
    for x in tree_leaves(result):
        if isinstance(x, Tensor) and x.grad_fn is not None and moved:
            x.grad_fn.metadata[_MARK] = weakref.ref(stash)  # type: ignore[index]
    return result


def checkpoint_call(
    fn: Callable[..., T],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    moved: Sequence[Tensor],
    fetch: Callable[[], list[Tensor]],
    **options: Any,
) -> T:
    """Checkpoint a call. The second run takes ``moved`` from ``fetch``, the rest as they are.

    ``options`` are those of PyTorch's ``checkpoint``.
    """
    leaves, structure = tree_flatten((args, kwargs))
    tensors = list({id(x): x for x in (*moved, *leaves) if isinstance(x, Tensor)}.values())
    numbers = {id(x): number for number, x in enumerate(tensors)}
    # The closure must not refer to the tensors once the first run is over.
    template = [(numbers[id(x)], None) if isinstance(x, Tensor) else (None, x) for x in leaves]
    first_run = [(args, kwargs)]

    def run(_devices: list[Tensor], *stayed: Tensor) -> T:
        if first_run:
            given, named = first_run.pop()
        else:
            again = [*fetch(), *stayed]
            given, named = tree_unflatten([x if n is None else again[n] for n, x in template], structure)
        return fn(*given, **named)

    devices = [x.new_empty(0) for x in moved]  # These tell PyTorch whose generators to replay.
    stayed = tensors[len(moved) :]
    return checkpoint(run, devices, *stayed, use_reentrant=False, **options)


def _room(offload: bool, shard: Tensor) -> Tensor:
    return torch.empty_like(shard, device="cpu" if offload else None, pin_memory=offload and shard.is_cuda)


def _is_movable(x: Tensor, axis: Axis | None, offload: bool) -> bool:
    if isinstance(x, nn.Parameter) or type(x) is not Tensor or x.layout is not torch.strided or x.is_nested:
        return False
    return (axis is not None and x.device.type == axis.device.type) or (offload and not x.is_cpu)


def _require_alike(tensors: list[Tensor], axis: Axis) -> None:
    """Shards of different tensors would be joined into one that no rank had, and give a wrong gradient."""
    cause = "partition needs tensor inputs that are the same on every rank of its axis, but"
    remedy = "leave partition out, or let the function take what differs from a closure"
    forms = [f"{list(x.shape)} {x.dtype} with strides {list(x.stride())}" for x in tensors]
    # Where a dimension has one element its stride means nothing.
    orders = [[stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1] for x in tensors]
    marks = [
        key_of(str((x.shape, x.dtype, order)), int(fingerprint(x)))
        for x, order in zip(tensors, orders, strict=True)
    ]
    summaries = axis.gather_integers([len(marks), key_of(*marks)])
    if all(summary == summaries[0] for summary in summaries):
        return
    counts = [count for count, _ in summaries]
    if len(set(counts)) > 1:
        raise InputError(f"{cause} their number differs: ranks {list(axis.ranks)} gave {counts}; {remedy}")
    for number, seen in enumerate(zip(*axis.gather_integers(marks), strict=True)):
        for rank, mark in zip(axis.ranks, seen, strict=True):
            if mark != seen[0]:
                raise InputError(
                    f"{cause} tensor {number + 1} of {len(marks)} (here {forms[number]}) differs between "
                    f"ranks {axis.ranks[0]} and {rank}; {remedy}"
                )


def _earlier_stash(tensors: list[Tensor]) -> Stash | None:
    """Find the stash of the nearest checkpoint that the tensors come from, whose backward is likely next."""
    nodes: deque[Any] = deque(x.grad_fn for x in tensors if x.grad_fn is not None)
    for _ in range(_SEARCHED_NODES):
        if not nodes:
            break
        node = nodes.popleft()
        if _MARK in node.metadata:
            return node.metadata[_MARK]()
        nodes.extend(parent for parent, _ in node.next_functions if parent is not None)
    return None
