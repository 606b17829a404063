"""Which of a document's tokens can be targets."""

import numpy as np

from isoshard.data.documents import IGNORED, Document
from isoshard.data.model_facts import ModelFacts
from isoshard.errors import InputError
from isoshard.model.hf.tokenizer import MaskTokens


def possible_targets(document: Document, model: ModelFacts) -> int:
    """Count the document's targets, or the tokens that masking can make into targets."""
    if model.causal:
        return document.targets
    is_possible = document.labels != IGNORED if document.has_labels else maskable(document, model.mask_tokens)
    return int(np.count_nonzero(is_possible))


def maskable(document: Document, mask_tokens: MaskTokens | None) -> np.typing.NDArray[np.bool_]:
    if mask_tokens is None:
        raise InputError("the model has no tokenizer with a mask token, so give each row its labels")
    return ~np.isin(document.ids, mask_tokens.special_ids)
