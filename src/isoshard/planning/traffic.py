"""The bytes that a step sends along each axis, as the average rank's.

The blocks state their activations' traffic. This adds the pipeline's, and the weights' without any padding.
"""

from isoshard.model.blocks.block import ByAxis, WeightCount
from isoshard.planning.case import Case


def traffic(case: Case, widens: bool = False) -> dict[str, float]:
    """The sums of weights' gradients and their gathers are under ``dp`` and, if sharded, ``fsdp``.

    ``widens`` says that the transport sends every gradient in the dtype of its sum.
    """
    sizes, stages = case.sizes, case.work.stages(case.layout.pp, case.choice.interleave)
    teacher = traffic(case.teacher, widens) if case.teacher else {}
    blocks = sum(((rank.layers.sent + rank.ends.sent) * rank.alike for rank in case.ranks), ByAxis())
    residual_stream = sizes.step_tokens * sizes.hidden * sizes.compute_bytes * sizes.copies
    pipeline = (len(stages) - 1) * residual_stream * (1 + sizes.is_training)
    totals = vars(blocks) | {"pp": pipeline} | _weights(case, widens)
    sent = {axis: total / case.layout.ranks + teacher.get(axis, 0) for axis, total in totals.items()}
    return {axis: size for axis, size in sent.items() if size}


def _weights(case: Case, widens: bool) -> dict[str, float]:
    sizes, layout, batches = case.sizes, case.layout, case.micro_batches
    narrow, wide, is_tied = sizes.compute_bytes, sizes.sum_bytes, case.work.arch.embedding.words.is_tied
    every = [(x.alike, x.layers.weights + x.ends.weights, x.layers.expert_weights) for x in case.ranks]
    trained = [(rank.alike, *case.trained(rank)) for rank in case.ranks]

    def spare_copies(counts: list[tuple[int, WeightCount, WeightCount]], holders: int) -> float:
        """Count the copies beyond the first. Each rank of ``ep`` has other experts."""
        return sum(
            alike * ((dense + experts).copies * holders - dense.distinct - experts.distinct * layout.ep)
            for alike, dense, experts in counts
        )

    lone_term = wide if widens else narrow
    summed = (lone_term if batches == 1 and case.shards == 1 else wide) + narrow
    ends = case.table.distinct * (is_tied and layout.pp > 1 and not sizes.lora_rank)
    if case.shards == 1:
        return {"dp": sizes.is_training * (spare_copies(trained, case.holders) + ends) * summed}
    # What ends one pass stays whole for the next: the head for backward, and the embedding for forward.
    tables = 1 if case.work.arch.label_names else 2
    stays = (tables * batches - 1 - 2 * batches * is_tied) * (layout.pp == 1) * sizes.is_training
    gathered = spare_copies(every, case.shards) * batches * (1 + sizes.is_training)
    gathered -= stays * case.table.distinct * (case.shards - 1)
    scattered = spare_copies(trained, case.shards) * batches * sizes.is_training
    distinct = sum(n * (dense.distinct + experts.distinct * layout.ep) for n, dense, experts in trained)
    across = sizes.is_training * (distinct * (layout.dp - 1) + ends) * summed
    return {"fsdp": (gathered * narrow + scattered * lone_term) * layout.dp, "dp": across}
