"""Llama, and the families that differ from it in biases, windows and QK-norm."""

from typing import Any

from isoshard.errors import InputError
from isoshard.model.architecture import Architecture
from isoshard.model.families.rotary import read_rotary
from isoshard.model.families.settings import Settings


def llama(config: Settings) -> Architecture:
    windows = (None,) * config.size("num_hidden_layers")
    return decoder(config, "Llama", windows, mlp_bias=bool(config.get("mlp_bias")), **attention_bias(config))


def mistral(config: Settings) -> Architecture:
    return decoder(config, "Mistral", same_window(config))


def qwen2(config: Settings) -> Architecture:
    return decoder(config, "Qwen2", windows_by_layer(config), qkv_bias=True)


def qwen3(config: Settings) -> Architecture:
    return decoder(config, "Qwen3", windows_by_layer(config), qk_norm=True, **attention_bias(config))


def decoder(
    config: Settings,
    family: str,
    windows: tuple[int | None, ...],
    rotary_of: str | None = None,
    **fields: Any,
) -> Architecture:
    config.require("architectures", [f"{family}ForCausalLM"])
    config.require("hidden_act", "silu", "swish")
    config.require("is_causal", True)
    vocabulary = config.size("vocab_size")
    hidden = config.size("hidden_size")
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads")
    head_size = hidden // heads if config.get("head_dim") is None else config.size("head_dim")
    if heads % kv_heads:
        raise InputError(f"num_attention_heads={heads} is not a multiple of num_key_value_heads={kv_heads}")
    return Architecture(
        vocabulary=vocabulary,
        hidden=hidden,
        mlp=config.size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        windows=windows,
        max_positions=config.size("max_position_embeddings"),
        rotary=read_rotary(config, head_size, rotary_of),
        norm_eps=config.get("rms_norm_eps"),
        init_std=config.get("initializer_range"),
        tied=bool(config.get("tie_word_embeddings")),
        padding_id=config.token_id("pad_token_id", vocabulary),
        attention_dropout=config.rate("attention_dropout"),
        **fields,
    )


def attention_bias(config: Settings) -> dict[str, Any]:
    bias = bool(config.get("attention_bias"))
    return {"qkv_bias": bias, "attention_out_bias": bias}


def same_window(config: Settings) -> tuple[int | None, ...]:
    window = None if config.get("sliding_window") is None else config.size("sliding_window")
    return (window,) * config.size("num_hidden_layers")


def windows_by_layer(config: Settings) -> tuple[int | None, ...]:
    # Transformers has folded these into layer_types.
    config.accept("use_sliding_window", "max_window_layers", "sliding_window", "num_hidden_layers")
    kinds = config.get("layer_types")
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise InputError(f"layer_types holds {kind!r}, which is not implemented")
    return tuple(None if kind == "full_attention" else config.size("sliding_window") for kind in kinds)
