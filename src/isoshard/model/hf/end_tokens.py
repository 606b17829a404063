"""The tokens at which generation stops, and which of a chat's end tokens a model has never learnt."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch.nn.functional import cosine_similarity

from isoshard.errors import InputError
from isoshard.model.blocks.head import Head
from isoshard.model.hf.folder import ModelFolder

_ALIKE = 0.99  # Rows that were never a target all got the same gradient, and so point the same way.
_ROWS_AT_ONCE = 4096


def stopping_tokens(folder: Path) -> list[int]:
    """Return the ``eos_token_id`` that Transformers generates with."""
    paths = (folder / name for name in ("generation_config.json", "config.json"))
    stated = (read_json(path).get("eos_token_id") for path in paths if path.exists())
    known: int | list[int] = next((ids for ids in stated if ids is not None), [])
    return [known] if isinstance(known, int) else known


def unlearnt(model: ModelFolder, end_tokens: Collection[int]) -> tuple[int, ...]:
    """Return those that the model does not stop at, or whose row of the head is zero or like another's.

    While such a row is frozen, no adapter can make its token the likeliest.
    """
    arch, stops = model.architecture, stopping_tokens(model.path)
    if not isinstance(arch.head, Head):  # A model with a scoring head generates nothing.
        return ()
    name, ids, features = f"{arch.head.words.name}.weight", range(arch.vocabulary), range(arch.hidden)

    def is_untrained(token: int) -> bool:
        row = model.read(name, (ids[token : token + 1], features)).float()
        parts = (model.read(name, (ids[at : at + _ROWS_AT_ONCE], features)) for at in ids[::_ROWS_AT_ONCE])
        return sum(int((cosine_similarity(part.float(), row) > _ALIKE).sum()) for part in parts) != 1

    return tuple(x for x in sorted(end_tokens) if model.stored is None or x not in stops or is_untrained(x))


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"the model's {path.name} cannot be read ({error}); mend it or delete it") from None
