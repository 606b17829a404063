"""From ``config.json`` to an ``Architecture``. Transformers supplies the defaults and the old spellings."""

import json
from pathlib import Path
from typing import Any

import torch

from isoshard.errors import InputError
from isoshard.model.architecture import Architecture
from isoshard.model.families import FAMILIES
from isoshard.model.families.settings import Settings


def read_config(path: Path) -> tuple[Architecture, torch.dtype]:
    """The architecture, and the dtype that the config gives for its weights."""
    try:
        config = parse_config(path)
        settings = Settings(config.to_dict(), original=config)
        architecture = FAMILIES[config.model_type](settings)
        settings.accept_unused()
        settings.refuse_unread()
        return architecture, config.dtype or torch.float32
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_config(path: Path) -> Any:
    from transformers import CONFIG_MAPPING  # slow to import, and a rank that is handed its model never does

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
