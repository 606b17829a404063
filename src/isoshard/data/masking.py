"""Which of a document's tokens can be targets."""

import numpy as np

from isoshard.data.documents import IGNORED, Document
from isoshard.errors import InputError
from isoshard.model.hf.folder import ModelFolder


def possible_targets(document: Document, model: ModelFolder) -> int:
    """Its targets, or the tokens that masking can make into targets."""
    if model.architecture.causal:
        return document.targets
    return int(
        np.count_nonzero(document.labels != IGNORED if document.has_labels else maskable(document, model))
    )


def maskable(document: Document, model: ModelFolder) -> np.typing.NDArray[np.bool_]:
    if model.mask_tokens is None:
        raise InputError(f"{model.path} has no tokenizer with a mask token, so give each row its labels")
    return ~np.isin(document.ids, model.mask_tokens.special_ids)
