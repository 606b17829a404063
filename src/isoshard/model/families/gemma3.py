"""Gemma 3's text model (Gemma Team 2025): norms on both sides of a branch, and two kinds of attention."""

from dataclasses import replace
from functools import partial

from isoshard.model.architecture import Architecture
from isoshard.model.blocks.layer import Layer, Residual
from isoshard.model.blocks.mlp import MLP
from isoshard.model.families.llama import (
    attention,
    attention_bias,
    decoder,
    rms_norm,
    windows_by_layer,
    with_qk_norm,
)
from isoshard.model.families.settings import Settings


def gemma3(config: Settings) -> Architecture:
    config.require("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    config.accept("sliding_window_pattern", "cache_implementation")  # The first is in layer_types.
    norm = partial(rms_norm, config, offset=1.0)
    mlp = MLP(config.size("intermediate_size"), "geglu")
    feed_forward = Residual(norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm"))

    def layer(window: int | None, layer_type: str) -> Layer:
        mixer = with_qk_norm(config, attention(config, window, layer_type, **attention_bias(config)), 1.0)
        mixer = replace(mixer, query_scale=(mixer.head_size / config.size("query_pre_attn_scalar")) ** 0.5)
        return Layer(
            (Residual(norm("input_layernorm"), mixer, norm("post_attention_layernorm")), feed_forward)
        )

    arch = decoder(config, ["Gemma3"], map(layer, windows_by_layer(config), config.get("layer_types")))
    embedding = replace(arch.embedding, scale=arch.hidden**0.5)
    return replace(arch, embedding=embedding, head=replace(arch.head, norm=norm("model.norm")))
