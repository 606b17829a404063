"""The most memory that a rank holds in a step, in parts."""

from isoshard.kernels.attention.tiles import KEPT_KEYS
from isoshard.parallel.recompute.policy import TILE_TOKENS
from isoshard.parallel.tensor.loss import chunk_rows
from isoshard.planning.case import Case, PipelineRank

_CPU_SLACK = 0.04  # gaps in the heap
_CPU_RUNTIME = 228 * 2**20  # the interpreter, PyTorch and its kernels
_CPU_LAUNCHER = 130 * 2**20  # a lone rank is the launching process, which has also loaded Transformers
_CPU_CHECKPOINTING = 50 * 2**20  # what PyTorch's checkpointing imports
_CPU_EXPERTS = 60 * 2**20  # oneDNN's kernels for groups of every size


def memory_parts(case: Case, is_gpu: bool) -> dict[str, float]:
    """In bytes. A GPU's leave out what waits on the host."""
    stages = (_of_stage(case, stage, is_gpu) for stage in _as_placed(case))
    return max(stages, key=lambda parts: sum(parts.values()))


def _as_placed(case: Case) -> list[PipelineRank]:
    """Layers that do not divide never go to a pipeline's first rank, which also has the embedding."""
    if case.layout.pp < 3:
        return case.stages
    first, last = case.stages
    fewer = (case.arch.layers - last.layers) // (case.layout.pp - 1)
    waiting = first.in_flight - (first.in_flight >= case.layout.pp)
    return [first._replace(layers=fewer), PipelineRank(first.layers, False, False, waiting), last]


def _of_stage(case: Case, stage: PipelineRank, is_gpu: bool) -> dict[str, float]:
    work, choice, narrow, wide = case.work, case.choice, case.work.narrow, case.work.wide
    tables = case.tables(stage)
    layer = case.dense_weights + case.expert_weights
    dense = stage.layers * case.dense_weights + tables
    experts = stage.layers * case.expert_weights
    # Experts have fewer holders, since those along ep have other ones.
    spread = dense + experts * case.layout.ep
    kept = (
        spread / case.shards + layer + max(layer, min(tables, case.table_weights))
        if case.shards > 1
        else dense + experts
    )
    trained = stage.layers * case.adapter_weights if work.lora_rank else spread
    share = trained / case.holders
    is_away = is_gpu and choice.offload_optimizer
    parts = {
        "weights": kept * narrow,
        "optimizer": 0 if is_away else share * wide * ((narrow < wide) + 2 * work.is_training),
        "gradients": 0.0,
        "activations": 0.0,
        "working": _working(case, stage, is_gpu),
    }
    if work.is_training:
        whole = trained if work.lora_rank else dense + experts
        parts["activations"] = _activations(case, stage, is_gpu)
        summed = share * wide * (case.holders > 1)
        if case.shards > 1:
            parts["gradients"] = trained / case.shards * wide + layer * narrow * (not work.lora_rank)
        elif case.micro_batches > 1:
            parts["gradients"] = whole * wide + summed / 2  # the sums partly take the terms' place
        elif case.is_grid:  # its buffers are kept, and one more for a product's
            parts["gradients"] = whole * narrow + layer * wide + summed
        else:  # a lone micro-batch's terms are not widened
            parts["gradients"] = summed + layer * narrow if case.holders > 1 else whole * narrow
        if case.micro_batches == 1 and not case.is_grid and not experts:  # they come as activations go
            parts["gradients"] -= 0.6 * min(parts["gradients"], parts["activations"])
    if not is_gpu:
        parts["runtime"] = _CPU_SLACK * sum(parts.values())
        parts["runtime"] += _CPU_RUNTIME + _CPU_LAUNCHER * (case.layout.ranks == 1)
        parts["runtime"] += _CPU_CHECKPOINTING * (choice.recompute in ("most", "full"))
        parts["runtime"] += _CPU_EXPERTS * bool(experts)
        parts["snapshot"] = 3 * share * wide * work.is_training
    return parts


def _layer_values(case: Case, mode: str, is_gpu: bool) -> float:
    """What one layer keeps of a micro-batch, besides its input."""
    arch, work, tokens, hidden = case.arch, case.work, case.inner_tokens, case.hidden_values
    attended = tokens * case.heads * (arch.head_size + 2 * work.wide / work.narrow)
    if mode in ("most", "full"):
        return attended * (mode == "most")
    values = (
        attended
        + tokens * (case.qkv_width + (1 + arch.is_gated) * case.units)
        + hidden * (1 + arch.post_norm + 2 * bool(arch.names.mlp_out_norm))
    )
    values += tokens * arch.qk_norm * (case.qkv_width - case.kv_heads * arch.head_size)
    values += hidden * 2 * (work.mlp_rows - 1 + 2 * work.expert_share)
    if mode == "selective":
        return values
    values += tokens * case.units + hidden * (2 - arch.post_norm)
    if not is_gpu and not case.cut_documents and (arch.causal or work.length <= KEPT_KEYS):
        keys = min(work.length, KEPT_KEYS)  # the attention weights that the CPU's kernel keeps
        values += tokens / work.length * case.heads * keys * keys * (0.625 if arch.causal else 1)
    return values


def _activations(case: Case, stage: PipelineRank, is_gpu: bool) -> float:
    mode = case.choice.recompute_mode
    inputs = (
        case.hidden_values / (1 if mode == "none" else case.copies) * (not (is_gpu and case.choice.offload))
    )
    return (inputs + _layer_values(case, mode, is_gpu)) * stage.layers * stage.in_flight * case.work.narrow


def _working(case: Case, stage: PipelineRank, is_gpu: bool) -> float:
    """What comes and goes: a layer's backward, and the loss."""
    arch, work, tokens = case.arch, case.work, case.inner_tokens
    scale = 4 if is_gpu else 1
    is_replayed = case.choice.recompute in ("most", "full")
    tile = min(1, TILE_TOKENS * scale / tokens) if is_replayed and not arch.mixture else 1
    mlp = tokens * tile * (2 + arch.is_gated) * case.units * (1 + is_replayed)
    attention = (
        tokens * (case.qkv_width + case.heads * arch.head_size) * (2 + is_replayed + work.wide / work.narrow)
    )
    whole_rows = tokens * arch.hidden * work.mlp_rows * (not case.is_grid) * (1 + 2 * work.expert_share)
    layer = (mlp + attention + 2 * whole_rows + 6 * case.hidden_values) * work.narrow
    if case.shards == 1 and not work.lora_rank and work.is_training:
        layer += (case.dense_weights + case.expert_weights) * work.narrow
    logits = tokens * case.rows * work.target_share * arch.vocabulary / case.layout.tp * stage.predicts
    words = arch.vocabulary / case.layout.tp
    chunk = min(logits, words * chunk_rows(words, arch.hidden, is_gpu))
    table = case.table_weights * (stage.embeds or stage.predicts) * (work.is_training and not work.lora_rank)
    if is_gpu and not stage.predicts and case.shards == 1 and case.micro_batches > 1:
        table = 0  # an embedding adds its rows straight to the running sum
    table_bytes = work.wide + work.narrow * (1 + (logits > chunk))
    loss = chunk * work.narrow + table * table_bytes + 4 * case.hidden_values * work.wide
    return max(layer, loss) + (not is_gpu) * min(layer, loss) / 2  # in a heap, one half fits the other's gaps
