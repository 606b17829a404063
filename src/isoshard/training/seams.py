"""Which implementation of each seam a layout stands for, and which layouts a model can take."""

from isoshard.errors import InputError
from isoshard.mesh.axis import Axis
from isoshard.mesh.layout import Layout
from isoshard.mesh.mesh import Mesh
from isoshard.model.architecture import Architecture
from isoshard.model.transformer import Seams
from isoshard.parallel.ring import Ring
from isoshard.parallel.segments import Segments
from isoshard.parallel.tensor import TensorLayout
from isoshard.parallel.tensor1d import Tensor1D
from isoshard.parallel.tensor2d import Tensor2D
from isoshard.parallel.tokens import Seat, Share
from isoshard.parallel.ulysses import Ulysses
from isoshard.training.options import Recompute


def choose_seams(
    mesh: Mesh, sequence_parallel: bool, recompute: Recompute, offload: bool
) -> tuple[Seams, Seat]:
    layout: TensorLayout
    if mesh.layout.tp_rows:
        layout, sequence = Tensor2D(mesh.tp, mesh.grid), Share()
    else:
        layout, sequence = (
            Tensor1D(mesh.tp, sequence_parallel),
            _share(mesh.tp) if sequence_parallel else Share(),
        )
    seams = Seams(layout, Ulysses(mesh.ulysses, Ring(mesh.ring)), Segments(recompute, layout.copies, offload))
    return seams, Seat(_share(mesh.cp), _share(mesh.grid.column), _share(mesh.ulysses), sequence)


def require_layout(layout: Layout, arch: Architecture) -> None:
    """Refuse a layout that this model cannot train under, naming some that it can."""
    by_heads = Layout(tp=layout.tp, tp_rows=layout.tp_rows, ulysses=layout.ulysses)
    if layout.ep > 1 or layout.fsdp > 1 or layout.pp > 1:
        cause = "models do not train under ep, fsdp or pp yet"
    elif layout.grid[1] * layout.ulysses > arch.heads:
        cause = f"the model has {arch.heads} query heads, so {by_heads} would leave a rank with none"
    else:
        return
    sizes = [tp for tp in range(min(arch.heads, layout.ranks), 0, -1) if layout.ranks % tp == 0]
    working = [*(Layout(tp=tp, dp=layout.ranks // tp) for tp in sizes[:3]), Layout(cp=layout.ranks)]
    raise InputError(
        f"layout {layout}: {cause}; on {layout.ranks} ranks use {' or '.join(map(str, working))}"
    )


def _share(axis: Axis) -> Share:
    return Share(axis.rank, axis.size)
