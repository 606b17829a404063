"""From ``config.json`` to an ``Architecture``. Transformers supplies the defaults and the old spellings."""

import json
from pathlib import Path
from typing import Any

import torch

from isoshard.errors import InputError
from isoshard.model.architecture import Architecture
from isoshard.model.families import FAMILIES
from isoshard.model.families.settings import Settings

_SCORING = "ForSequenceClassification"


def read_config(path: Path) -> tuple[Architecture, torch.dtype]:
    """Return the architecture, and the dtype that the config gives for its weights."""
    try:
        config = parse_config(path)
        is_scoring = [name.endswith(_SCORING) for name in config.architectures or ()] == [True]
        settings = Settings(
            config.to_dict() | ({"architectures": None} if is_scoring else {}), original=config
        )
        architecture = FAMILIES[config.model_type](settings)
        settings.accept_unused()
        settings.refuse_unread()
        if is_scoring:
            architecture = architecture.with_scoring_head(_label_names(config.id2label), config.pad_token_id)
        return architecture, config.dtype or torch.float32
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def scoring_class(config: Any) -> str:
    """Name the class in which Transformers has this config's model with a scoring head."""
    return type(config).__name__.removesuffix("Config") + _SCORING


def _label_names(id2label: dict[int, str]) -> tuple[str, ...]:
    if not id2label or sorted(id2label) != list(range(len(id2label))):
        raise InputError(f"id2label={id2label!r:.80} must name the scoring head's outputs, from 0 on")
    return tuple(str(name) for _, name in sorted(id2label.items()))


def parse_config(path: Path) -> Any:
    from transformers import CONFIG_MAPPING  # This is slow, and a rank that is handed its model is spared it.

    try:
        values = json.loads(path.read_bytes())
        family = values.get("model_type")
        if family == "mistral" and "layer_types" in values:  # Transformers reads it so too.
            family = values["model_type"] = "ministral"
        if family in FAMILIES:
            return CONFIG_MAPPING[family].from_dict(values)
    except Exception as error:  # Transformers' validators raise many kinds
        raise InputError(f"cannot be read: {' '.join(str(error).split())}") from None
    raise InputError(f"model_type={family!r} is not implemented; isoshard takes {', '.join(FAMILIES)}")
