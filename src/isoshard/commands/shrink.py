"""A smaller model of the same kind, for checking a layout on a machine that cannot hold the real one."""

from pathlib import Path
from typing import Any

from isoshard.model.hf.config import parse_config
from isoshard.model.hf.folder import ModelFolder

_VOCABULARY, _UNITS, _HEAD_SIZE = 8191, 509, 16  # primes, so that no layout divides them


def shrink(
    model: ModelFolder,
    most_parameters: float,
    least_layers: int,
    scratch: Path,
    vocabulary: int | None = None,
) -> ModelFolder:
    """The smaller model has random weights. It loses layers, then width, but never heads or experts.

    A teacher is given its student's ``vocabulary``.
    """
    config = parse_config(model.path / "config.json")
    arch = model.architecture

    def changed(**values: Any) -> ModelFolder:
        for name, value in values.items():
            if hasattr(config, name):
                setattr(config, name, value)
        config.save_pretrained(scratch)
        return ModelFolder.open(scratch, with_weights=False)

    # Enough layers to have one of each kind.
    layers = min(len(arch.layers), max(least_layers, 2, max(arch.kinds) + 1))
    small = changed(
        num_hidden_layers=layers, layer_types=(getattr(config, "layer_types", None) or [])[:layers] or None
    )
    if vocabulary or small.architecture.parameters > most_parameters:
        widths = ("intermediate_size", "n_inner", "moe_intermediate_size")
        units = {name: min(getattr(config, name, None) or _UNITS, _UNITS) for name in widths}
        special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
        small = changed(vocab_size=vocabulary or min(arch.vocabulary, _VOCABULARY), **units, **special)
    if small.architecture.parameters > most_parameters:
        small = changed(hidden_size=config.num_attention_heads * _HEAD_SIZE, head_dim=_HEAD_SIZE)
    return small
