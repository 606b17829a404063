"""Each family as settings of the one transformer, keyed by the config's ``model_type``."""

from collections.abc import Callable
from typing import Any

from isoshard.errors import InputError
from isoshard.model.settings import Settings

Fields = dict[str, Any]  # of Architecture, where families differ


def _llama(config: Settings) -> Fields:
    return _attention_bias(config) | {
        "mlp_bias": bool(config.get("mlp_bias")),
        "windows": (None,) * config.size("num_hidden_layers"),
    }


def _mistral(config: Settings) -> Fields:
    window = None if config.get("sliding_window") is None else config.size("sliding_window")
    return {"windows": (window,) * config.size("num_hidden_layers")}


def _qwen2(config: Settings) -> Fields:
    return _windows_by_layer(config) | {"qkv_bias": True}


def _qwen3(config: Settings) -> Fields:
    return _windows_by_layer(config) | _attention_bias(config) | {"qk_norm": True}


def _attention_bias(config: Settings) -> Fields:
    bias = bool(config.get("attention_bias"))
    return {"qkv_bias": bias, "attention_out_bias": bias}


def _windows_by_layer(config: Settings) -> Fields:
    for key in ("use_sliding_window", "max_window_layers", "sliding_window", "num_hidden_layers"):
        config.get(key)  # Transformers has folded these into layer_types
    kinds = config.get("layer_types")
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise InputError(f"layer_types holds {kind!r}, which is not implemented")
    return {"windows": tuple(None if k == "full_attention" else config.size("sliding_window") for k in kinds)}


FAMILIES: dict[str, Callable[[Settings], Fields]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
}
