"""A config's rotary settings, as frequencies. Transformers works out the scaled kinds."""

import torch

from isoshard.errors import InputError
from isoshard.model.blocks.attention import Rotary
from isoshard.model.families.settings import Settings

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_LENGTH),
    "yarn": (
        *("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
        _ORIGINAL_LENGTH,
    ),
}


def read_rotary(config: Settings, head_size: int, layer_type: str | None = None) -> Rotary:
    """Return the frequencies, of one ``layer_type`` if they differ, in fp32 as the model learnt them."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if head_size % 2:
        raise InputError(f"head_dim={head_size} is odd, but rotary positions turn features in pairs")
    config.require("partial_rotary_factor", 1)
    config.accept(_ORIGINAL_LENGTH)
    values = config.get("rope_parameters")
    rotary = Settings(values[layer_type] if layer_type else values, prefix="rope_parameters.")
    rotary.require("rope_type", *_KEYS)
    rotary.require("partial_rotary_factor", 1)
    kind, theta = rotary.get("rope_type"), rotary.get("rope_theta")
    rotary.accept("type", *_KEYS[kind])
    rotary.refuse_unread()
    if kind == "default":
        exponents = torch.arange(0, head_size, 2, dtype=torch.float32) / head_size
        frequencies, scale = 1 / theta**exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config.original, layer_type=layer_type)
    return Rotary(tuple(frequencies.tolist()), scale)
