"""The bytes that a step sends along each axis, as the average rank's.

The counts of activations are exact for documents of one length, except where routing or a sliding window
decides them. Those of weights leave out biases, norms, shared KV heads and the buffers' padding.
"""

from isoshard.planning.case import Case


def traffic(case: Case, widens: bool = False) -> dict[str, float]:
    """The sums of weights' gradients and their gathers are under ``dp`` and, if sharded, ``fsdp``.

    ``widens`` is the transport's.
    """
    totals = {
        "tp": _tensor(case),
        "ulysses": _ulysses(case),
        "cp": _ring(case),
        "ep": _experts(case),
        "pp": _pipeline(case),
    } | _weights(case, widens)
    return {axis: total / case.layout.ranks for axis, total in totals.items() if total}


def _replays(case: Case) -> bool:
    return case.choice.recompute in ("most", "full") and case.work.is_training


def _tensor(case: Case) -> float:
    arch, work, size = case.arch, case.work, case.layout.tp
    backward, frozen = work.is_training, bool(work.lora_rank)
    whole = work.tokens * arch.hidden * work.narrow * (size - 1)
    targets = work.tokens * work.target_share
    ends = whole * (1 + work.target_share) * (1 + backward) + 2 * work.wide * targets * size * (size - 1)
    # A second run skips the MLP's last product, unless a norm or the experts' shares need its result.
    again = _replays(case)
    feeds_norm = arch.post_norm or arch.names.mlp_out_norm is not None
    last_again = _replays(case) * max(feeds_norm, work.expert_share)
    if case.is_grid:
        return ends + arch.layers * _grid_layer(case, again, last_again) + _grid_ends(case)
    if case.copies > 1:
        attention = 2 + 2 * backward + 2 * again
        mlp = 2 + 2 * backward + 2 * last_again
        saved_inputs = backward and case.choice.recompute != "none"
        return ends + arch.layers * whole * (attention + mlp * work.mlp_rows + saved_inputs)
    block = 2 + backward * (3 - frozen)
    return ends + arch.layers * whole * (block + 2 * again + (block + again + last_again) * work.mlp_rows)


def _grid_layer(case: Case, again: float, last_again: float) -> float:
    arch, work = case.arch, case.work
    width = case.arch.heads * case.arch.head_size
    qkv = width + 2 * case.all_kv_heads * arch.head_size
    passes = 1 + work.is_training * (2 - bool(work.lora_rank))
    mlp_weights = ((case.dense_weights + case.expert_weights) * case.layout.tp) - (
        (case.qkv_width + case.heads * arch.head_size) * arch.hidden * case.columns
    )
    down = mlp_weights / (2 + arch.is_gated)
    early = _summa(
        case,
        work.tokens * (arch.hidden * (1 + work.mlp_rows) + width),
        arch.hidden * (qkv + width) + mlp_weights - down,
    )
    last = _summa(case, work.tokens * work.units, down)
    norms_again = work.is_training and case.choice.recompute != "none" and (again or not arch.post_norm)
    norms = _norm(case, work.tokens, norms_again) + _norm(
        case, work.tokens * bool(arch.names.mlp_out_norm), again
    )
    return early * (passes + again) + last * (passes + last_again) + 2 * norms


def _grid_ends(case: Case) -> float:
    names, work = case.arch.names, case.work
    targets = case.work.tokens * case.work.target_share
    dense = _summa(case, targets * case.arch.hidden, case.arch.hidden**2) * (1 + 2 * work.is_training)
    return _norm(case, targets + work.tokens * bool(names.embedding_norm)) + dense * bool(names.head_dense)


def _summa(case: Case, inputs: float, weights: float) -> float:
    """One pass of products, in which every micro-batch moves the weights."""
    moved = weights * (case.rows - 1) * case.micro_batches * case.holders
    return (inputs * (case.columns - 1) + moved) * case.work.narrow


def _norm(case: Case, tokens: float, is_repeated: float = 0) -> float:
    sums = (1 + case.arch.layer_norm) * (1 + case.work.is_training + is_repeated)
    return sums * tokens * 2 * (case.columns - 1) * case.work.wide


def _ulysses(case: Case) -> float:
    arch, work, size = case.arch, case.work, case.layout.ulysses
    values = work.tokens * 2 * (arch.heads + case.traded_kv_heads) * arch.head_size * (size - 1) / size
    return arch.layers * values * work.narrow * (1 + work.is_training + _replays(case))


def _ring(case: Case) -> float:
    """Under a causal mask, half of the ranks need only the earlier of another's two pieces."""
    arch, work = case.arch, case.work
    others = case.layout.cp * case.rows - 1
    if not case.cut_documents:
        return 0.0
    rows = work.tokens * case.cut_documents / case.micro_documents * others * (0.75 if arch.causal else 1)
    seen = sum(min(1, 2 * (window or work.length) / work.length) for window in arch.windows)
    bytes_each = work.narrow + work.is_training * (
        work.narrow * (1 + (case.choice.recompute == "full")) + work.wide
    )
    return seen * rows * 2 * case.traded_kv_heads * arch.head_size * bytes_each


def _experts(case: Case) -> float:
    """With even routing."""
    arch, work, size = case.arch, case.work, case.layout.ep
    rows = work.tokens * (work.mlp_rows - 1 + work.expert_share) * case.copies * (size - 1) / size
    return arch.layers * rows * arch.hidden * work.narrow * 2 * (1 + work.is_training + _replays(case))


def _pipeline(case: Case) -> float:
    work = case.work
    links = case.layout.pp * case.choice.interleave - 1 if case.layout.pp > 1 else 0
    return links * work.tokens * case.arch.hidden * work.narrow * case.copies * (1 + work.is_training)


def _weights(case: Case, widens: bool) -> dict[str, float]:
    arch, work, layout, batches = case.arch, case.work, case.layout, case.micro_batches
    table = arch.vocabulary * arch.hidden
    width = 2 * (arch.heads + case.all_kv_heads) * arch.head_size
    mlp = (2 + arch.is_gated) * (1 - work.expert_share) * arch.mlp
    dense = arch.layers * arch.hidden * (width + mlp) + table * (2 - (arch.tied and layout.pp == 1))
    dense += case.position_weights + arch.hidden**2 * bool(arch.names.head_dense)
    experts = arch.layers * case.expert_weights * layout.tp * layout.ep
    trained = arch.layers * case.adapter_weights * layout.tp if work.lora_rank else dense

    def copies(own: float, of_experts: float, holders: int) -> float:
        return own * (holders - 1) + of_experts * max(holders / layout.ep - 1, 0)

    trained_experts = 0 if work.lora_rank else experts
    is_sharded = case.shards > 1
    lone_term = work.wide if widens else work.narrow
    summed = (lone_term if batches == 1 and not is_sharded else work.wide) + work.narrow
    ends = table * summed * (arch.tied and layout.pp > 1 and not work.lora_rank)
    if not is_sharded:
        # Tensor ranks that hold copies of a weight sum its gradient too.
        along_tp = case.position_weights * (case.rows if case.is_grid else layout.tp) - case.position_weights
        shared = copies(trained, trained_experts, case.holders) + along_tp * case.holders * (
            not work.lora_rank
        )
        return {"dp": work.is_training * (shared * summed + ends)}
    # What ends one pass stays whole for the next: the head for backward, and the embedding for forward.
    staying = table * (2 * batches - 1 - 2 * batches * arch.tied) * (layout.pp == 1) * work.is_training
    gathered = copies(dense, experts, case.shards) * batches * (1 + work.is_training) - staying * (
        case.shards - 1
    )
    scattered = copies(trained, trained_experts, case.shards) * batches * work.is_training
    across = work.is_training * ((trained + trained_experts) * (layout.dp - 1) * summed + ends)
    return {"fsdp": (gathered * work.narrow + scattered * lone_term) * layout.dp, "dp": across}
