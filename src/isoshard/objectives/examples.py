"""What a model is to predict: each next token, or the tokens that were masked."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from isoshard.data.documents import IGNORED, Document, Integers
from isoshard.data.masking import maskable
from isoshard.errors import InputError
from isoshard.kernels.random import fold, key_of, uniform
from isoshard.model.hf.folder import ModelFolder

MASK_RATE = 0.15
_SHOWN_AS_MASK, _SHOWN_AS_RANDOM = 0.8, 0.1  # of the masked tokens; the rest are shown as they are


@dataclass(frozen=True)
class Example:
    """The ids that the model sees, and the id that it must give at each, or -100."""

    number: int  # the document's, in its step
    ids: Integers
    answers: Integers

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.answers != IGNORED))


def to_examples(documents: Sequence[Document], model: ModelFolder, step_key: int | None) -> list[Example]:
    """Without a ``step_key``, as in evaluation, a text's masks depend on that text alone."""
    examples = []
    for number, document in enumerate(documents):
        document.require_vocabulary(model.architecture.vocabulary)
        if model.architecture.names.positions and len(document) > model.architecture.max_positions:
            raise InputError(
                f"a document has {len(document)} tokens, "
                f"but the model has learnt only {model.architecture.max_positions} positions"
            )
        if model.architecture.causal:
            ids, answers = document.ids, np.append(document.labels, IGNORED)[1:]
        elif document.has_labels:
            ids, answers = document.ids, document.labels
        else:
            origin = (zlib.crc32(document.ids.tobytes()),) if step_key is None else (step_key, number)
            ids, answers = _masked(document, model, key_of("masking", *origin))
        examples.append(Example(number, ids, answers))
    return examples


def _masked(document: Document, model: ModelFolder, key: int) -> tuple[Integers, Integers]:
    choice, form, other = uniform(fold(key, torch.arange(3)[:, None], torch.arange(len(document)))).numpy()
    is_target = maskable(document, model.mask_tokens) & (choice < MASK_RATE)
    assert model.mask_tokens is not None
    shown = np.select(
        [~is_target, form < _SHOWN_AS_MASK, form < _SHOWN_AS_MASK + _SHOWN_AS_RANDOM],
        [document.ids, model.mask_tokens.mask_id, (other * model.architecture.vocabulary).astype(np.int64)],
        document.ids,
    )
    return shown, np.where(is_target, document.ids, IGNORED)
