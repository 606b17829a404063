"""A product and its collective overlap if they take one rank's rows at a time (Wang et al. 2023)."""

from collections.abc import Callable

from torch import Tensor

from isoshard.mesh.axis import Axis

Multiply = Callable[..., Tensor]  # It takes some rows and, as ``out``, perhaps a place for their product.


def gather_and_multiply(
    axis: Axis, x: Tensor, sizes: list[int], multiply: Multiply, width: int
) -> tuple[Tensor, Tensor]:
    """Return all ranks' rows and their product. This rank's own are multiplied while the others arrive."""
    whole = x.new_empty(sum(sizes), x.shape[1])
    out = x.new_empty(sum(sizes), width)
    parts, places = whole.split(sizes), out.split(sizes)
    parts[axis.rank].copy_(x)
    arriving = [axis.broadcast(part, rank) for rank, part in enumerate(parts)]
    multiply(x, out=places[axis.rank])
    for rank, (pending, place) in enumerate(zip(arriving, places, strict=True)):
        part = pending.wait()
        if rank != axis.rank:
            multiply(part, out=place)
    return whole, out


def multiply_and_scatter(axis: Axis, x: Tensor, sizes: list[int], multiply: Multiply) -> Tensor:
    """Return this rank's rows of the summed products. Each rank's leave while the next one's are formed."""
    terms = enumerate(map(multiply, x.split(sizes)))
    leaving = [axis.reduce(term, rank, term) for rank, term in terms]
    return [pending.wait() for pending in leaving][axis.rank]
