"""Which implementation of each seam a layout stands for, and where a pipeline's layers lie."""

from isoshard.data.objective import MASK_RATE
from isoshard.mesh.axis import Axis
from isoshard.mesh.mesh import Mesh
from isoshard.model.architecture import Architecture
from isoshard.model.cost import head_cost, layer_cost
from isoshard.model.transformer import Seams
from isoshard.parallel.experts import Experts
from isoshard.parallel.layers import Targets
from isoshard.parallel.lora import Lora
from isoshard.parallel.ring import Ring
from isoshard.parallel.segments import Segments
from isoshard.parallel.tensor import TensorLayout
from isoshard.parallel.tensor1d import Tensor1D
from isoshard.parallel.tensor2d import Tensor2D
from isoshard.parallel.tokens import Seat, Share
from isoshard.parallel.ulysses import Ulysses
from isoshard.training.options import Recompute
from isoshard.training.schedule import place_layers

_TYPICAL_LENGTH = 2048  # of a document, for weighing attention against the products
_EMBEDDING_SHARE = 0.02  # of a head's cost: it multiplies nothing, but its table is summed and updated


def choose_seams(
    mesh: Mesh, sequence_parallel: bool, recompute: Recompute, offload: bool, lora: Lora | None, is_fp8: bool
) -> tuple[Seams, Seat]:
    is_grid = mesh.layout.tp_rows is not None
    layout: TensorLayout = Tensor2D(mesh.tp, mesh.grid) if is_grid else Tensor1D(mesh.tp, sequence_parallel)
    seams = Seams(
        layout=layout,
        attend=Ulysses(mesh.ulysses, Ring(mesh.ring)),
        experts=Experts(mesh.ep, mesh.context, layout),
        segments=Segments(recompute, layout, offload),
        targets=Targets(mesh.context),
        lora=lora,
        is_fp8=is_fp8,
    )
    return seams, Seat(*map(_share, (mesh.cp, mesh.grid.column, mesh.ulysses, layout.sequence)))


def stage_layers(arch: Architecture, ranks: int, chunks: int) -> list[range]:
    length = min(_TYPICAL_LENGTH, arch.max_positions)
    layers = [layer_cost(arch, index, length) for index in range(arch.layers)]
    head = head_cost(arch, length)
    return place_layers(
        layers, _EMBEDDING_SHARE * head, head * (1 if arch.causal else MASK_RATE), ranks, chunks
    )


def _share(axis: Axis) -> Share:
    return Share(axis.rank, axis.size)
