"""From ``config.json`` to an ``Architecture``. Transformers supplies the defaults and the old spellings."""

import json
from pathlib import Path
from typing import Any

import torch

from isoshard.errors import InputError
from isoshard.model.architecture import Architecture
from isoshard.model.families import FAMILIES
from isoshard.model.settings import Settings

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_ROTARY_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_LENGTH),
    "yarn": (
        *("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
        _ORIGINAL_LENGTH,
    ),
}


def read_config(path: Path) -> tuple[Architecture, torch.dtype]:
    """The architecture, and the dtype that the config gives for its weights."""
    try:
        config = _parse(path)
        return _architecture(config), config.dtype or torch.float32
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parse(path: Path) -> Any:
    from transformers import CONFIG_MAPPING  # slow to import, and a rank that is handed its model never does

    try:
        values = json.loads(path.read_bytes())
        family = values.get("model_type")
        if family in FAMILIES:
            return CONFIG_MAPPING[family].from_dict(values)
    except Exception as error:  # Transformers' validators raise many kinds
        raise InputError(f"cannot be read: {' '.join(str(error).split())}") from None
    raise InputError(f"model_type={family!r} is not implemented; isoshard takes {', '.join(FAMILIES)}")


def _architecture(config: Any) -> Architecture:
    settings = Settings(config.to_dict())
    settings.require("architectures", [type(config).__name__.replace("Config", "ForCausalLM")])
    settings.require("hidden_act", "silu", "swish")
    settings.require("attention_dropout", 0)
    settings.require("is_causal", True)
    settings.require("partial_rotary_factor", 1)

    vocabulary, hidden = settings.size("vocab_size"), settings.size("hidden_size")
    heads, kv_heads = settings.size("num_attention_heads"), settings.size("num_key_value_heads")
    head_size = hidden // heads if settings.get("head_dim") is None else settings.size("head_dim")
    if heads % kv_heads:
        raise InputError(f"num_attention_heads={heads} is not a multiple of num_key_value_heads={kv_heads}")
    if head_size % 2:
        raise InputError(f"head_dim={head_size} is odd, but rotary positions turn features in pairs")
    frequencies, scale = _rotary(config, head_size)
    padding_id = settings.get("pad_token_id")

    architecture = Architecture(
        vocabulary=vocabulary,
        hidden=hidden,
        mlp=settings.size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        max_positions=settings.size("max_position_embeddings"),
        rotary_frequencies=tuple(frequencies.tolist()),
        rotary_scale=scale,
        norm_eps=settings.get("rms_norm_eps"),
        init_std=settings.get("initializer_range"),
        tied=bool(settings.get("tie_word_embeddings")),
        padding_id=vocabulary + padding_id if padding_id and padding_id < 0 else padding_id,
        **FAMILIES[config.model_type](settings),
    )
    settings.refuse_unread(read_elsewhere=("rope_parameters", _ORIGINAL_LENGTH))
    return architecture


def _rotary(config: Any, head_size: int) -> tuple[torch.Tensor, float]:
    """The frequencies, in fp32 as the model learnt them, and the factor on cosines and sines."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rotary = Settings(config.rope_parameters, prefix="rope_parameters.")
    rotary.require("rope_type", *_ROTARY_KEYS)
    rotary.require("partial_rotary_factor", 1)
    kind, theta = rotary.get("rope_type"), rotary.get("rope_theta")
    rotary.refuse_unread(read_elsewhere=("type", *_ROTARY_KEYS[kind]))
    if kind == "default":
        return 1 / theta ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size), 1.0
    return ROPE_INIT_FUNCTIONS[kind](config)
