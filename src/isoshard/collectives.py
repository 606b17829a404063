"""These collectives communicate along an axis, and autograd differentiates them.

Every call leaves its input untouched and takes uneven and empty shards. Slices follow
``torch.tensor_split``. A call that needs the other ranks' sizes exchanges them, unless given ``sizes=``.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor

from isoshard.errors import InputError
from isoshard.mesh.axis import Axis
from isoshard.mesh.layout import even_sizes

__all__ = ["all_gather", "all_reduce", "all_to_all", "copy", "reduce_scatter", "ring_shift", "split"]

_Map = Callable[[Tensor], Tensor]
_Shape = Sequence[int]
_Call = TypeVar("_Call", bound=Callable[..., Tensor])


def _named(call: _Call) -> _Call:
    """Make an error name this call and its tensor, and not the exchanges that it is made of."""

    @wraps(call)
    def logged(x: Tensor, axis: Axis, *args: Any, **kwargs: Any) -> Tensor:
        axis.log.caller = call.__name__, x.dtype, x.shape
        try:
            return call(x, axis, *args, **kwargs)
        finally:
            axis.log.caller = None

    return cast(_Call, logged)


def copy(x: Tensor, axis: Axis) -> Tensor:
    """Return ``x`` unchanged. Backward all-reduces its gradient. This is Megatron's ``f``."""
    return _pair(x, axis, _identity, lambda grad: axis.sum(grad).wait())


@_named
def all_reduce(x: Tensor, axis: Axis) -> Tensor:
    """Return the sum of the ranks' ``x``. Backward passes the gradient on. This is Megatron's ``g``."""
    return _pair(x, axis, lambda x: axis.sum(x).wait(), _identity)


def split(x: Tensor, axis: Axis, dim: int, *, sizes: Sequence[int] | None = None) -> Tensor:
    """Return this rank's slice of ``x`` along ``dim``. Backward all-gathers."""
    cuts = _slices(x, axis, dim, sizes)
    return _pair(x, axis, lambda x: _own(x, axis, dim, cuts), lambda grad: _gather(grad, axis, dim, cuts))


@_named
def all_gather(
    x: Tensor,
    axis: Axis,
    dim: int,
    grad: Literal["slice", "sum"] = "slice",
    *,
    sizes: Sequence[int] | None = None,
) -> Tensor:
    """Return all ranks' tensors, joined along ``dim``.

    Backward takes this rank's slice (``grad="slice"``, when all ranks use the result alike), or
    reduce-scatters (``grad="sum"``, when each uses it differently).
    """
    if grad not in ("slice", "sum"):
        raise InputError(f"grad={grad!r} is neither 'slice' nor 'sum'")
    cuts = _shards(x, axis, dim, sizes)
    backward = _own if grad == "slice" else _scatter_sum
    return _pair(x, axis, lambda x: _gather(x, axis, dim, cuts), lambda g: backward(g, axis, dim, cuts))


@_named
def reduce_scatter(x: Tensor, axis: Axis, dim: int, *, sizes: Sequence[int] | None = None) -> Tensor:
    """Return this rank's slice, along ``dim``, of the sum of the ranks' ``x``. Backward all-gathers."""
    cuts = _slices(x, axis, dim, sizes)
    return _pair(x, axis, lambda x: _scatter_sum(x, axis, dim, cuts), lambda g: _gather(g, axis, dim, cuts))


@_named
def all_to_all(
    x: Tensor, axis: Axis, split_dim: int, gather_dim: int, *, sizes: Sequence[int] | None = None
) -> Tensor:
    """Send slice r of ``split_dim`` to rank r, and join what arrives along ``gather_dim``.

    Backward makes the reverse exchange. ``sizes`` are the ranks' sizes along ``gather_dim``.
    """
    theirs = tuple(_shards(x, axis, gather_dim, sizes))
    sent, received = _traded(x.shape, theirs, split_dim, gather_dim, axis.rank)
    return _pair(
        x,
        axis,
        lambda x: _exchange(x, axis, split_dim, sent, gather_dim, received),
        lambda grad: _exchange(grad, axis, gather_dim, received, split_dim, sent),
    )


@_named
def ring_shift(x: Tensor, axis: Axis, *, sizes: Sequence[int] | None = None) -> Tensor:
    """Send ``x`` to the next rank, and return the previous rank's. Backward goes the other way round.

    The ranks' shapes may differ in any dimension. With ``sizes`` they differ in the first alone.
    """
    own, previous = x.shape, (axis.rank - 1) % axis.size
    if sizes is None:
        coming = axis.gather_integers(own)[previous]
    else:
        coming = _resized(own, 0, _shards(x, axis, 0, sizes)[previous])
    return _pair(x, axis, lambda x: _shift(x, axis, 1, coming), lambda grad: _shift(grad, axis, -1, own))


class _Adjoints(torch.autograd.Function):
    """This applies one of two linear maps, each of which is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: _Map, backward: _Map) -> Tensor:
        """``x`` may have any shape, and ``forward`` decides the result's."""
        ctx.reversed = backward, forward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Adjoints.apply(grad, *ctx.reversed), None, None


def _pair(x: Tensor, axis: Axis, forward: _Map, backward: _Map) -> Tensor:
    if axis.size == 1:
        return x
    return _Adjoints.apply(x, forward, backward) if x.requires_grad else forward(x)


def _slices(x: Tensor, axis: Axis, dim: int, sizes: Sequence[int] | None) -> list[int]:
    """Return the sizes into which ``x``, whole along ``dim``, is to be cut."""
    if sizes is None:
        return even_sizes(x.shape[dim], axis.size)
    if len(sizes) != axis.size or sum(sizes) != x.shape[dim] or min(sizes) < 0:
        raise InputError(f"sizes={list(sizes)} must be {axis.size} sizes that add up to {x.shape[dim]}")
    return list(sizes)


def _shards(x: Tensor, axis: Axis, dim: int, sizes: Sequence[int] | None) -> list[int]:
    """Return the size along ``dim`` of every rank's ``x``."""
    if sizes is not None:
        if len(sizes) != axis.size or sizes[axis.rank] != x.shape[dim] or min(sizes) < 0:
            raise InputError(
                f"sizes={list(sizes)} must be {axis.size} sizes, with {x.shape[dim]} at index {axis.rank}"
            )
        return list(sizes)
    shapes = axis.gather_integers(x.shape)
    if any(_resized(shape, dim, 0) != _resized(shapes[0], dim, 0) for shape in shapes):
        raise InputError(f"the ranks' shapes {shapes} may differ in dimension {dim} only")
    return [shape[dim] for shape in shapes]


@lru_cache(maxsize=256)  # Working them out takes as long as a small exchange.
def _traded(
    shape: torch.Size, sizes: tuple[int, ...], split_dim: int, gather_dim: int, rank: int
) -> tuple[list[_Shape], list[_Shape]]:
    """Return the shapes that an all-to-all sends to each rank, and those that it receives from each."""
    ranks = len(sizes)
    theirs = [_resized(shape, gather_dim, size) for size in sizes]
    return (
        [_resized(shape, split_dim, size) for size in even_sizes(shape[split_dim], ranks)],
        [_resized(other, split_dim, even_sizes(other[split_dim], ranks)[rank]) for other in theirs],
    )


def _resized(shape: _Shape, dim: int, size: int) -> list[int]:
    resized = list(shape)
    resized[dim] = size
    return resized


def _identity(x: Tensor) -> Tensor:
    return x.view_as(x)


def _own(x: Tensor, axis: Axis, dim: int, sizes: list[int]) -> Tensor:
    part = x.narrow(dim, sum(sizes[: axis.rank]), sizes[axis.rank])
    return part.clone(memory_format=torch.contiguous_format)


def _gather(x: Tensor, axis: Axis, dim: int, sizes: list[int]) -> Tensor:
    if dim == 0:
        return axis.gather(x, sizes).wait()
    shapes = [_resized(x.shape, dim, size) for size in sizes]
    return _unpack(axis.gather(x.flatten(), _counts(shapes)).wait(), dim, shapes)


def _scatter_sum(x: Tensor, axis: Axis, dim: int, sizes: list[int]) -> Tensor:
    if dim == 0:
        return axis.scatter_sum(x, sizes).wait()
    shapes = [_resized(x.shape, dim, size) for size in sizes]
    return _shaped(axis.scatter_sum(_pack(x, dim, shapes), _counts(shapes)).wait(), shapes[axis.rank])


def _exchange(
    x: Tensor, axis: Axis, split_dim: int, sent: Sequence[_Shape], gather_dim: int, received: Sequence[_Shape]
) -> Tensor:
    flat = axis.exchange(_pack(x, split_dim, sent), _counts(sent), _counts(received)).wait()
    return _unpack(flat, gather_dim, received)


def _shift(x: Tensor, axis: Axis, step: int, coming: _Shape) -> Tensor:
    return _shaped(axis.shift(x.flatten(), step, math.prod(coming)).wait(), coming)


def _counts(shapes: Sequence[_Shape]) -> list[int]:
    return [math.prod(shape) for shape in shapes]


def _pack(x: Tensor, dim: int, shapes: Sequence[_Shape]) -> Tensor:
    """Lay the slices of ``x`` along ``dim``, which have ``shapes``, end to end in a flat tensor."""
    if dim == 0:
        return x.flatten()
    flat = x.new_empty(x.numel())
    slices = x.split_with_sizes([shape[dim] for shape in shapes], dim)
    for place, part in zip(flat.split_with_sizes(_counts(shapes)), slices, strict=True):
        place.view(part.shape).copy_(part)
    return flat


def _unpack(flat: Tensor, dim: int, shapes: Sequence[_Shape]) -> Tensor:
    if dim == 0:
        return _shaped(flat, _resized(shapes[0], 0, sum(shape[0] for shape in shapes)))
    parts = flat.split_with_sizes(_counts(shapes))
    return torch.cat([part.view(*shape) for part, shape in zip(parts, shapes, strict=True)], dim)


def _shaped(fresh: Tensor, shape: _Shape) -> Tensor:
    """Reshape without ``view``, as autograd forbids changing in place a view that a Function returned."""
    return fresh if len(shape) == 1 else fresh.resize_(shape)
