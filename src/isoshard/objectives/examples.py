"""What a model is to predict: each next token, the tokens that were masked, or a document's scores."""

import zlib
from dataclasses import dataclass

import numpy as np
import torch

from isoshard.data.documents import IGNORED, Document, Integers
from isoshard.data.masking import maskable
from isoshard.errors import InputError
from isoshard.kernels.random import fold, key_of, uniform
from isoshard.model.hf.tokenizer import MaskTokens
from isoshard.model.network import Traits

MASK_RATE = 0.15
_SHOWN_AS_MASK, _SHOWN_AS_RANDOM = 0.8, 0.1  # The other masked tokens are shown as they are.


@dataclass(frozen=True)
class Example:
    """An example has the ids that the model sees, and the id that it must give at each, or -100.

    For a model with a scoring head, the answer is 0 at the one token that is scored.
    """

    number: int  # This is the document's place in its step.
    ids: Integers
    answers: Integers

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.answers != IGNORED))


def to_example(
    document: Document, number: int, traits: Traits, mask_tokens: MaskTokens | None, step_key: int | None
) -> Example:
    """Without a ``step_key``, as in evaluation, a text's masks depend on that text alone."""
    document = Document(document.ids) if traits.labels else document
    require_fit(document, traits)
    if traits.labels:
        is_scored = np.arange(len(document)) == _scored_position(document, traits)
        return Example(number, document.ids, np.where(is_scored, 0, IGNORED))
    if traits.causal:
        return Example(number, document.ids, np.append(document.labels, IGNORED)[1:])
    if document.has_labels:
        return Example(number, document.ids, document.labels)
    origin = (zlib.crc32(document.ids.tobytes()),) if step_key is None else (step_key, number)
    counters = torch.arange(3)[:, None], torch.arange(len(document))
    choice, form, other = uniform(fold(key_of("masking", *origin), *counters)).numpy()
    is_target = maskable(document, mask_tokens) & (choice < MASK_RATE)
    assert mask_tokens is not None
    shown = np.select(
        [~is_target, form < _SHOWN_AS_MASK, form < _SHOWN_AS_MASK + _SHOWN_AS_RANDOM],
        [document.ids, mask_tokens.mask_id, (other * traits.vocabulary).astype(np.int64)],
        document.ids,
    )
    return Example(number, shown, np.where(is_target, document.ids, IGNORED))


def require_fit(document: Document, traits: Traits) -> None:
    document.require_vocabulary(traits.vocabulary)
    if traits.learnt_positions and len(document) > traits.learnt_positions:
        raise InputError(
            f"a document has {len(document)} tokens, "
            f"but the model has learnt only {traits.learnt_positions} positions"
        )


def _scored_position(document: Document, traits: Traits) -> int:
    """Choose as Transformers does, which takes any padding tokens at the end of a document for padding."""
    if not len(document):
        raise InputError("a document has no tokens, so it cannot be scored")
    return int(np.flatnonzero(document.ids != traits.padding_id).max(initial=0)) if traits.causal else 0
