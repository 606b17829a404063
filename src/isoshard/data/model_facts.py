"""The few facts about a model that decide its data's tokens."""

from pathlib import Path
from typing import NamedTuple

from isoshard.model.hf.chat_template import ChatTemplates
from isoshard.model.hf.tokenizer import MaskTokens


class ModelFacts(NamedTuple):
    """The readers know a model only by these, whatever its family."""

    tokenizer_folder: Path
    vocabulary: int
    max_positions: int
    causal: bool
    has_token_types: bool
    mask_tokens: MaskTokens | None
    chat_templates: ChatTemplates | None  # These take the place of the tokenizer's own.
