"""A step's seconds: products, attention, passes over memory, the host's overhead and communication."""

import math
from collections.abc import Mapping

from isoshard.mesh.layout import AXES
from isoshard.model.blocks.block import Footprint
from isoshard.planning.case import Case, PipelineRank
from isoshard.planning.hardware import Hardware

_HOST_LINK = 20e9  # This many bytes a second pass between a GPU and its host, and through the host's AdamW.
_UNEVEN_LENGTHS = 1.02  # Real documents differ in length, so a ring cuts some.
_OVERLAPPED = {"cp": 0.7, "fsdp": 0.8, "dp": 0.5, "pp": 0.5, "tp": 0.2}  # A GPU hides these fractions.


def step_seconds(case: Case, traffic: Mapping[str, float], hardware: Hardware) -> float:
    work, layout, batches = case.work, case.layout, case.micro_batches
    compute = sum(_compute_seconds(model, hardware) for model in (case, case.teacher) if model)
    is_away = hardware.is_gpu and case.choice.offload_optimizer
    updated = max(map(case.owned, case.ranks)) * work.is_training * 10 * case.sizes.sum_bytes
    seconds = compute + updated / (_HOST_LINK * 2 if is_away else hardware.bandwidth)
    collectives = vars(case.ranks[0].layers.collectives) | {"fsdp": 3 * case.ranks[0].layer_count}
    for axis, size in traffic.items():
        axis_size = max(layout.sizes[axis], 2)
        spanned = math.prod(layout.sizes[name] for name in AXES[: AXES.index(axis) + 1])
        is_local = spanned <= hardware.per_node
        rate = hardware.link if is_local else hardware.network
        if not is_local and axis in ("fsdp", "dp", "tp"):  # A node's ranks cross over together.
            rate = min(hardware.link, rate * max(1, hardware.per_node * axis_size // spanned))
        hops = axis_size - 1 if axis == "cp" else math.log2(axis_size)
        wire = size / rate + collectives.get(axis, 0) * batches * hops * hardware.latency
        seconds += wire - hardware.is_gpu * min(wire * _OVERLAPPED.get(axis, 0), compute / 2)
    return seconds


def _compute_seconds(case: Case, hardware: Hardware) -> float:
    work, batches = case.work, case.micro_batches
    # Where documents differ in length, the replicas can be dealt equal work.
    is_uneven = work.data is not None and work.data.length < 0.9 * work.length
    documents = max(work.row_documents, work.documents / case.replicas) if is_uneven else case.documents
    filled = documents / (batches * case.micro_documents)
    passes = [_pass_seconds(case, rank, hardware) * filled for rank in case.ranks]
    # The pipeline fills and drains once.
    all_ranks = sum(seconds * rank.alike for seconds, rank in zip(passes, case.ranks, strict=True))
    compute = batches * max(passes) + (all_ranks - max(passes)) / case.choice.interleave
    return compute * (_UNEVEN_LENGTHS if case.layout.cp > 1 else 1)


def _pass_seconds(case: Case, rank: PipelineRank, hardware: Hardware) -> float:
    """Return the time of one micro-batch, forward and backward."""
    narrow, wide = case.sizes.compute_bytes, case.sizes.sum_bytes

    def seconds(work: Footprint) -> float:
        products = work.product_flops / hardware.products + work.attention_flops / hardware.attention
        return products + work.touched * narrow / hardware.bandwidth

    layers, is_summing = (
        rank.layers,
        case.micro_batches > 1 and case.work.is_training and not case.work.lora_rank,
    )
    summed = (layers.weights.held + layers.expert_weights.held) * (narrow + 2 * wide) * is_summing
    device, host = seconds(layers) + summed / hardware.bandwidth, layers.launches * hardware.launch
    return (max(device, host) if hardware.is_gpu else device + host) + seconds(rank.ends)
