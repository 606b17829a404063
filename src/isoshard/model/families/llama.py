"""Llama, and the families that differ from it in biases, windows and QK-norm."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from isoshard.errors import InputError
from isoshard.kernels.attention.interface import WindowSize
from isoshard.model.architecture import Architecture
from isoshard.model.blocks.attention import Attention
from isoshard.model.blocks.block import Block
from isoshard.model.blocks.embedding import Embedding, Table
from isoshard.model.blocks.head import Head
from isoshard.model.blocks.layer import Layer, Residual
from isoshard.model.blocks.mlp import MLP
from isoshard.model.blocks.norm import Norm
from isoshard.model.families.rotary import read_rotary
from isoshard.model.families.settings import Settings


def llama(config: Settings) -> Architecture:
    feed_forward = MLP(config.size("intermediate_size"), bias=bool(config.get("mlp_bias")))
    same = layer(config, attention(config, None, **attention_bias(config)), feed_forward)
    return decoder(config, ["Llama"], [same] * config.size("num_hidden_layers"))


def mistral(config: Settings) -> Architecture:
    return decoder(config, ["Mistral"], [layer(config, attention(config, x)) for x in same_window(config)])


def ministral(config: Settings) -> Architecture:
    layers = [layer(config, attention(config, window)) for window in windows_by_layer(config)]
    return decoder(config, ["Ministral", "Mistral"], layers)


def qwen2(config: Settings) -> Architecture:
    layers = [layer(config, attention(config, x, qkv_bias=True)) for x in windows_by_layer(config)]
    return decoder(config, ["Qwen2"], layers)


def qwen3(config: Settings) -> Architecture:
    mixers = (attention(config, window, **attention_bias(config)) for window in windows_by_layer(config))
    return decoder(config, ["Qwen3"], [layer(config, with_qk_norm(config, mixer)) for mixer in mixers])


def decoder(config: Settings, classes: list[str], layers: Iterable[Layer], **more: Any) -> Architecture:
    config.require("architectures", *([f"{name}ForCausalLM"] for name in classes))
    config.require("hidden_act", "silu", "swish")
    config.require("is_causal", True)
    words, head_words = tables(config, "model.embed_tokens", "lm_head")
    return Architecture(
        hidden=config.size("hidden_size"),
        embedding=Embedding(words=words, padding_id=config.token_id("pad_token_id", words.vocabulary)),
        layers=tuple(layers),
        head=Head(words=head_words, norm=rms_norm(config, "model.norm")),
        max_positions=config.size("max_position_embeddings"),
        init_std=config.get("initializer_range"),
        **more,
    )


def tables(config: Settings, embedding_name: str, head_name: str) -> tuple[Table, Table]:
    """Return the embedding's table and the head's, which are one if the config ties them."""
    words = Table(embedding_name, config.size("vocab_size"), bool(config.get("tie_word_embeddings")))
    return words, words if words.is_tied else replace(words, name=head_name)


def layer(config: Settings, mixer: Block, feed_forward: Block | None = None) -> Layer:
    feed_forward = feed_forward or MLP(config.size("intermediate_size"))
    first, second = (rms_norm(config, name) for name in ("input_layernorm", "post_attention_layernorm"))
    return Layer((Residual(first, mixer), Residual(second, feed_forward)))


def rms_norm(config: Settings, name: str, **more: Any) -> Norm:
    return Norm(name, config.get("rms_norm_eps"), **more)


def attention(config: Settings, window: int | None, layer_type: str | None = None, **more: Any) -> Attention:
    heads, kv_heads = config.size("num_attention_heads"), config.size("num_key_value_heads")
    size = config.size("hidden_size") // heads if config.get("head_dim") is None else config.size("head_dim")
    if heads % kv_heads:
        raise InputError(f"num_attention_heads={heads} is not a multiple of num_key_value_heads={kv_heads}")
    return Attention(
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        window_size=WindowSize.of(True, window),
        rotary=read_rotary(config, size, layer_type),
        dropout=config.rate("attention_dropout"),
        **more,
    )


def with_qk_norm(config: Settings, block: Attention, offset: float = 0.0) -> Attention:
    query, key = (
        rms_norm(config, f"self_attn.{x}_norm", offset=offset, head_size=block.head_size) for x in "qk"
    )
    return replace(block, query_norm=query, key_norm=key)


def attention_bias(config: Settings) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "out_bias"), bool(config.get("attention_bias")))


def same_window(config: Settings) -> list[int | None]:
    window = None if config.get("sliding_window") is None else config.size("sliding_window")
    return [window] * config.size("num_hidden_layers")


def windows_by_layer(config: Settings) -> list[int | None]:
    # Transformers has folded these into layer_types.
    config.accept("use_sliding_window", "max_window_layers", "sliding_window", "num_hidden_layers")
    kinds = config.get("layer_types")
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise InputError(f"layer_types holds {kind!r}, which is not implemented")
    return [None if kind == "full_attention" else config.size("sliding_window") for kind in kinds]
