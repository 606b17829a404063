"""Which implementation of each seam a layout stands for, and where a pipeline's layers lie."""

from isoshard.kernels.choice import KernelChoice
from isoshard.mesh.axis import Axis
from isoshard.mesh.mesh import Mesh
from isoshard.model.architecture import Architecture
from isoshard.model.cost import head_cost, layer_cost
from isoshard.model.transformer import Parallelism
from isoshard.objectives.examples import MASK_RATE
from isoshard.options import Recompute
from isoshard.parallel.context.ring import Ring
from isoshard.parallel.context.ulysses import Ulysses
from isoshard.parallel.expert.experts import Experts
from isoshard.parallel.pipeline.schedule import place_layers
from isoshard.parallel.recompute.policy import RecomputePolicy
from isoshard.parallel.tensor.interface import TensorParallel
from isoshard.parallel.tensor.layers import Targets
from isoshard.parallel.tensor.lora import Lora
from isoshard.parallel.tensor.megatron import TensorParallel1D
from isoshard.parallel.tensor.optimus import TensorParallel2D
from isoshard.parallel.tokens import AxisPosition, TokenSplit

_TYPICAL_LENGTH = 2048  # of a document, for weighing attention against the products
_EMBEDDING_SHARE = 0.02  # of a head's cost: it multiplies nothing, but its table is summed and updated


def choose_parallelism(
    mesh: Mesh,
    sequence_parallel: bool,
    recompute: Recompute,
    offload: bool,
    lora: Lora | None,
    is_fp8: bool,
    kernels: KernelChoice,
) -> tuple[Parallelism, TokenSplit]:
    is_grid = mesh.layout.tp_rows is not None
    tp: TensorParallel = (
        TensorParallel2D(mesh.tp, mesh.grid, kernels)
        if is_grid
        else TensorParallel1D(mesh.tp, kernels, sequence_parallel)
    )
    parallelism = Parallelism(
        kernels=kernels,
        tp=tp,
        attend=Ulysses(mesh.ulysses, Ring(mesh.ring, kernels)),
        experts=Experts(mesh.ep, mesh.context, tp),
        recompute=RecomputePolicy(recompute, tp, offload),
        targets=Targets(mesh.context),
        lora=lora,
        is_fp8=is_fp8,
    )
    return parallelism, TokenSplit(*map(_share, (mesh.cp, mesh.grid.column, mesh.ulysses, tp.sequence)))


def stage_layers(arch: Architecture, ranks: int, chunks: int) -> list[range]:
    length = min(_TYPICAL_LENGTH, arch.max_positions)
    layers = [layer_cost(arch, index, length) for index in range(arch.layers)]
    head = head_cost(arch, length)
    return place_layers(
        layers, _EMBEDDING_SHARE * head, head * (1 if arch.causal else MASK_RATE), ranks, chunks
    )


def _share(axis: Axis) -> AxisPosition:
    return AxisPosition(axis.rank, axis.size)
