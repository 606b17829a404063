"""Mixtral and Qwen3-MoE: Llama's layers, with a mixture of experts for the MLP."""

from isoshard.errors import InputError
from isoshard.model.architecture import Architecture, Mixture, Names
from isoshard.model.families.llama import attention_bias, decoder, same_window
from isoshard.model.families.settings import Settings
from isoshard.parallel.expert.experts import Routing

MIXTRAL = Names(
    router="block_sparse_moe.gate",
    experts="block_sparse_moe.experts",
    expert_projections=("w1", "w3", "w2"),
    old_endings=(("mlp.gate.weight", "block_sparse_moe.gate.weight"),),
)


def mixtral(config: Settings) -> Architecture:
    config.require("router_jitter_noise", 0)
    windows = same_window(config)
    mixture = Mixture(_routing(config, True), config.size("intermediate_size"), tuple(range(len(windows))))
    return decoder(config, "Mixtral", windows, mixture=mixture, names=MIXTRAL)


def qwen3_moe(config: Settings) -> Architecture:
    # Transformers has applied the one, and ignores the other.
    config.accept("use_sliding_window", "max_window_layers")
    windows, step = same_window(config), config.size("decoder_sparse_step")
    dense = config.get("mlp_only_layers") or ()
    layers = tuple(index for index in range(step - 1, len(windows), step) if index not in dense)
    routing = _routing(config, bool(config.get("norm_topk_prob")))
    mixture = Mixture(routing, config.size("moe_intermediate_size"), layers)
    return decoder(
        config,
        "Qwen3Moe",
        windows,
        mixture=mixture if layers else None,
        qk_norm=True,
        **attention_bias(config),
    )


def _routing(config: Settings, renormalise: bool) -> Routing:
    config.accept("output_router_logits")
    experts = config.size("num_local_experts")
    chosen = config.size("num_experts_per_tok")
    if chosen > experts:
        raise InputError(f"num_experts_per_tok={chosen} is more than the {experts} experts")
    return Routing(experts, chosen, renormalise, max(config.get("router_aux_loss_coef") or 0.0, 0.0))
