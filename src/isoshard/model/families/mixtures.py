"""Mixtral and Qwen3-MoE: Llama's layers, with a mixture of experts for the MLP."""

from isoshard.errors import InputError
from isoshard.model.architecture import Architecture, Names
from isoshard.model.blocks.mixture import MixtureOfExperts
from isoshard.model.blocks.mlp import MLP
from isoshard.model.families.llama import attention, attention_bias, decoder, layer, same_window, with_qk_norm
from isoshard.model.families.settings import Settings
from isoshard.parallel.expert.experts import Routing

MIXTRAL = Names(
    experts="block_sparse_moe.experts",
    expert_projections=("w1", "w3", "w2"),
    old_endings=(("mlp.gate.weight", "block_sparse_moe.gate.weight"),),
)


def mixtral(config: Settings) -> Architecture:
    config.require("router_jitter_noise", 0)
    windows = same_window(config)
    expert = MLP(config.size("intermediate_size"), names=MIXTRAL.expert_projections)
    routing = _routing(config, renormalise=True, layers=len(windows))
    mixture = MixtureOfExperts(routing, expert, "block_sparse_moe.gate", MIXTRAL.experts)
    layers = [layer(config, attention(config, window), mixture) for window in windows]
    return decoder(config, ["Mixtral"], layers, names=MIXTRAL)


def qwen3_moe(config: Settings) -> Architecture:
    # Transformers has applied the first, and ignores the second. The third is for dense layers.
    config.accept("use_sliding_window", "max_window_layers", "intermediate_size")
    windows, step = same_window(config), config.size("decoder_sparse_step")
    sparse = set(range(step - 1, len(windows), step)) - set(config.get("mlp_only_layers") or ())
    expert = MLP(config.size("moe_intermediate_size"), names=Names.expert_projections)
    mixture = MixtureOfExperts(_routing(config, bool(config.get("norm_topk_prob")), len(sparse)), expert)
    mixer = with_qk_norm(config, attention(config, windows[0], **attention_bias(config)))
    layers = [layer(config, mixer, mixture if index in sparse else None) for index in range(len(windows))]
    return decoder(config, ["Qwen3Moe"], layers)


def _routing(config: Settings, renormalise: bool, layers: int) -> Routing:
    config.accept("output_router_logits")
    experts, chosen = config.size("num_local_experts"), config.size("num_experts_per_tok")
    if chosen > experts:
        raise InputError(f"num_experts_per_tok={chosen} is more than the {experts} experts")
    return Routing(experts, chosen, renormalise, max(config.get("router_aux_loss_coef") or 0.0, 0.0), layers)
