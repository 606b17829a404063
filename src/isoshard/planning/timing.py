"""A step's seconds: products, attention, passes over memory, the host's overhead and communication."""

import math
from collections.abc import Mapping
from functools import lru_cache

from isoshard.mesh.layout import AXES
from isoshard.parallel.context.partition import attention_work
from isoshard.planning.case import Case, PipelineRank, Workload
from isoshard.planning.hardware import Hardware

_HOST_LINK = 20e9  # bytes a second between a GPU and its host, and through the host's AdamW
_UNEVEN_LENGTHS = 1.02  # real documents differ in length, so a ring cuts some
_CALLS = {"tp": 10, "ulysses": 4, "cp": 3, "ep": 5, "fsdp": 3}  # collectives in a layer, for a micro-batch
_HIDDEN = {"cp": 0.7, "fsdp": 0.8, "dp": 0.5, "pp": 0.5, "tp": 0.2}  # the share that a GPU overlaps


def step_seconds(case: Case, traffic: Mapping[str, float], hardware: Hardware) -> float:
    layout, batches = case.layout, case.micro_batches
    documents = max(1, case.work.documents / case.replicas) if case.work.is_uneven else case.documents
    filled = documents / (batches * case.micro_documents)
    passes = [_pass_seconds(case, stage, hardware) * filled for stage in case.stages]
    # The pipeline fills and drains once.
    compute = batches * max(passes) + (layout.pp - 1) * min(passes) / case.choice.interleave
    compute *= _UNEVEN_LENGTHS if layout.cp > 1 else 1
    seconds = compute + max(_update_seconds(case, stage, hardware) for stage in case.stages)
    for axis, size in traffic.items():
        axis_size = max(layout.sizes[axis], 2)
        spanned = math.prod(layout.sizes[name] for name in AXES[: AXES.index(axis) + 1])
        is_local = spanned <= hardware.per_node
        rate = hardware.link if is_local else hardware.network
        if not is_local and axis in ("fsdp", "dp", "tp"):  # a node's ranks share the crossing
            rate = min(hardware.link, rate * max(1, hardware.per_node * axis_size // spanned))
        calls = (
            _CALLS.get(axis, 0)
            * batches
            * case.stages[0].layers
            * (3 if axis == "tp" and case.is_grid else 1)
        )
        wire = size / rate + calls * hardware.latency * (
            axis_size - 1 if axis == "cp" else math.log2(axis_size)
        )
        seconds += wire - hardware.is_gpu * min(wire * _HIDDEN.get(axis, 0), compute / 2)
    return seconds


def _pass_seconds(case: Case, stage: PipelineRank, hardware: Hardware) -> float:
    """One micro-batch, forward and backward."""
    arch, work, mode, tokens = case.arch, case.work, case.choice.recompute_mode, case.inner_tokens
    products = 1 + work.is_training * (1 if work.lora_rank else 2)
    again = work.is_training * (mode in ("most", "full"))

    # A product with few rows, or few columns, waits for its weights.
    half_speed = 256 if hardware.is_gpu else 40
    thin = 1 + half_speed / tokens + half_speed / 2 / max(case.qkv_width, 1)
    attention = arch.hidden * (case.qkv_width + case.heads * arch.head_size) * thin
    expert_rows = tokens * work.mlp_rows / max(case.experts, 1)
    mlp = (
        arch.hidden
        * (2 + arch.is_gated)
        * case.units
        * (
            _uneven(case) + half_speed / expert_rows + 2 * half_speed * work.mlp_rows / case.units
            if case.experts
            else thin
        )
    )
    layer = 2 * tokens * (attention + mlp) * (products + 0.75 * again) / hardware.products

    heads = math.ceil(case.heads / case.layout.ulysses) * case.layout.ulysses
    pairs = tokens * heads * _keys_a_query(work)
    layer += (
        pairs * 4 * arch.head_size * (1 + work.is_training * (2.5 + (mode == "full"))) / hardware.attention
    )

    touched = 60 * case.hidden_values * work.mlp_rows + tokens * (20 * case.qkv_width + 14 * case.units)
    reordered = tokens * arch.hidden * work.mlp_rows * work.expert_share * (not case.is_grid)
    touched += 24 * reordered
    touched += tokens * heads * _keys_a_query(work) * 8 * bool(arch.attention_dropout)
    touched *= 1 + work.is_training * {"none": 0, "selective": 0.25}.get(mode, 0.35)
    terms = (case.dense_weights + case.expert_weights) * (case.micro_batches > 1 and not work.lora_rank)
    layer += (touched * work.narrow + terms * (work.narrow + 2 * work.wide)) / hardware.bandwidth
    launch = hardware.launch * (1 + again / 2 + (mode != "none") / 4 + work.expert_share)
    layer = max(layer, launch) if hardware.is_gpu else layer + launch

    logits = tokens * case.rows * work.target_share * arch.vocabulary / case.layout.tp * stage.predicts
    head = logits * (2 * arch.hidden * products / hardware.products + 6 * work.wide / hardware.bandwidth)
    return stage.layers * layer + head


def _update_seconds(case: Case, stage: PipelineRank, hardware: Hardware) -> float:
    work = case.work
    weights = stage.layers * (case.dense_weights + case.expert_weights * case.layout.ep) + case.tables(stage)
    share = (
        (stage.layers * case.adapter_weights if work.lora_rank else weights) / case.holders * work.is_training
    )
    is_away = hardware.is_gpu and case.choice.offload_optimizer
    return share * 10 * work.wide / (_HOST_LINK * 2 if is_away else hardware.bandwidth)


def _uneven(case: Case) -> float:
    """Rows are padded, and under ``ep`` all ranks wait for the one whose experts are popular."""
    return 1.1 if case.layout.ep == 1 else 1.3


@lru_cache(maxsize=16)
def _keys_a_query(work: Workload) -> float:
    """In the average layer, with what a tile on the diagonal wastes."""
    pairs = sum(attention_work(work.length, window_size) for window_size in work.arch.window_sizes)
    return pairs / work.length / work.arch.layers + min(64, work.length / 4)
