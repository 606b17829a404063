"""Gemma 3's text model (Gemma Team 2025): norms on both sides of a branch, and two kinds of attention."""

from dataclasses import replace

from isoshard.model.architecture import Architecture, Names
from isoshard.model.families.llama import attention_bias, decoder, windows_by_layer
from isoshard.model.families.rotary import read_rotary
from isoshard.model.families.settings import Settings

NAMES = Names(
    attention_out_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out_norm="post_feedforward_layernorm",
)


def gemma3(config: Settings) -> Architecture:
    config.require("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    config.accept("sliding_window_pattern", "cache_implementation")  # the first is in layer_types
    windows = windows_by_layer(config)
    arch = decoder(config, "Gemma3", windows, rotary_of="full_attention", **attention_bias(config))
    return replace(
        arch,
        windowed_rotary=read_rotary(config, arch.head_size, "sliding_attention"),
        embedding_scale=arch.hidden**0.5,
        query_scale=(arch.head_size / config.size("query_pre_attn_scalar")) ** 0.5,
        activation="geglu",
        qk_norm=True,
        norm_offset=1.0,
        names=NAMES,
    )
