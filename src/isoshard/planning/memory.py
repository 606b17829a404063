"""The most memory that a rank holds in a step, in parts."""

from isoshard.planning.case import Case, PipelineRank

_CPU_SLACK = 0.04  # The heap has gaps.
_CPU_RUNTIME = 228 * 2**20  # This is the interpreter, PyTorch and its kernels.
_CPU_LAUNCHER = 130 * 2**20  # A lone rank is the launching process, which has also loaded Transformers.
_CPU_CHECKPOINTING = 50 * 2**20  # PyTorch's checkpointing imports this much.
_CPU_EXPERTS = 60 * 2**20  # oneDNN builds kernels for groups of every size.


def memory_parts(case: Case) -> dict[str, float]:
    """Return the fullest rank's bytes. A GPU's leave out what waits on the host."""
    return max((_of_rank(case, rank) for rank in case.ranks), key=lambda parts: sum(parts.values()))


def _of_rank(case: Case, rank: PipelineRank) -> dict[str, float]:
    sizes, narrow, wide = case.sizes, case.sizes.compute_bytes, case.sizes.sum_bytes
    (kept, layer), experts = _weights(case, rank), rank.layers.expert_weights.held
    owned, is_away = case.owned(rank), sizes.is_gpu and case.choice.offload_optimizer
    activations = rank.layers.kept * rank.in_flight * narrow * sizes.is_training
    parts = {
        "weights": kept * narrow,
        "optimizer": 0 if is_away else owned * wide * ((narrow < wide) + 2 * sizes.is_training),
        "gradients": _gradients(case, rank, layer, activations) * sizes.is_training,
        "activations": activations,
        "working": _working(case, rank, layer),
    }
    if teacher := case.teacher:
        # Its fullest rank may be this one. Its logits lie beside the student's, and its layers run before.
        parts["weights"] += max(_weights(teacher, theirs)[0] for theirs in teacher.ranks) * narrow
        working = max(_working(teacher, theirs, 0) for theirs in teacher.ranks)
        logits = max(theirs.ends.working_bytes for theirs in teacher.ranks) * rank.has_head
        parts["working"] = max(parts["working"] + logits, working)
    if not sizes.is_gpu:
        parts["runtime"] = _CPU_SLACK * sum(parts.values())
        parts["runtime"] += _CPU_RUNTIME + _CPU_LAUNCHER * (case.layout.ranks == 1)
        parts["runtime"] += _CPU_CHECKPOINTING * sizes.replays + _CPU_EXPERTS * bool(experts)
        parts["snapshot"] = 3 * owned * wide * sizes.is_training
    return parts


def _weights(case: Case, rank: PipelineRank) -> tuple[float, float]:
    """Count the weights that a rank holds at once, and those of its largest layer."""
    dense, experts = rank.layers.weights.held + rank.ends.weights.held, rank.layers.expert_weights.held
    units = [unit.weights.held + unit.expert_weights.held for unit in rank.units]
    layer = max(size for size, unit in zip(units, rank.units, strict=True) if unit.launches)
    if case.shards == 1:
        return dense + experts, layer
    # Under sharding, one unit is whole and the next is on its way.
    return (dense + experts * case.sizes.ep) / case.shards + layer + max(units), layer


def _gradients(case: Case, rank: PipelineRank, layer: float, activations: float) -> float:
    """``layer`` is the number of the largest layer's weights."""
    sizes, narrow, wide = case.sizes, case.sizes.compute_bytes, case.sizes.sum_bytes
    whole = sum(count.held for count in case.trained(rank))
    summed = case.owned(rank) * wide * (case.holders > 1)
    if case.shards > 1:
        total = case.owned(rank) * case.holders / case.shards * wide + layer * narrow * (not sizes.lora_rank)
    elif case.micro_batches > 1:
        total = whole * wide + summed / 2  # The sums partly take the terms' place.
    elif sizes.is_grid:  # Its buffers are kept, and one more for a product's result.
        total = whole * narrow + layer * wide + summed
    else:  # A lone micro-batch's terms are not widened.
        total = summed + layer * narrow if case.holders > 1 else whole * narrow
    if case.micro_batches == 1 and not sizes.is_grid and not rank.layers.routers:
        total -= 0.6 * min(total, activations)  # They come as the activations go.
    return total


def _working(case: Case, rank: PipelineRank, layer_weights: float) -> float:
    """Return what comes and goes: a layer's backward, or the embedding's or the head's."""
    sizes, trains_all = case.sizes, case.sizes.is_training and not case.sizes.lora_rank
    layer = max(unit.working_bytes for unit in rank.units if unit.launches)
    layer += layer_weights * sizes.compute_bytes * (case.shards == 1 and trains_all)
    ends = max((unit.working_bytes for unit in rank.units if not unit.launches), default=0)
    # On a GPU an embedding adds its rows straight to a running sum, and needs no table of terms.
    adds_rows = sizes.is_gpu and not rank.has_head and case.shards == 1 and case.micro_batches > 1
    if ends and trains_all and not adds_rows:
        ends += case.table.held * (sizes.sum_bytes + sizes.compute_bytes)
    # In a heap, one half fits the other's gaps.
    return max(layer, ends) + (not sizes.is_gpu) * min(layer, ends) / 2
