"""Rows that are already tokenised."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from isoshard.data.documents import IGNORED, Document, Integers, integers
from isoshard.data.formats.dialects import Fields
from isoshard.data.formats.fields import TOKEN_MASKS
from isoshard.errors import InputError


def token_documents(fields: Fields, causal: bool, has_token_types: bool) -> list[Document]:
    """Return a row's documents, which are several if it was packed."""
    whole = Document(fields["input_ids"], fields.get("labels"))
    types = fields.get("token_type_ids", [])
    if has_token_types and (not isinstance(types, list) or any(types)):
        raise InputError("token_type_ids other than 0 are not implemented; give one segment a row")
    for name in filter(fields.__contains__, TOKEN_MASKS):
        if not (causal or whole.has_labels):
            raise InputError(f"a masked language model cannot use {name}; give labels instead")
        whole = Document(whole.ids, np.where(_mask(fields, name, len(whole)), whole.labels, IGNORED))
    if not fields.keys() & {"attention_mask", "position_ids", "seq_lengths"}:
        return [whole]
    is_real = np.ones(len(whole), dtype=bool)  # The rest is padding.
    if "attention_mask" in fields:
        is_real = _mask(fields, "attention_mask", len(whole))
    real = Document(whole.ids[is_real], whole.labels[is_real] if whole.has_labels else None)
    bounds = {0, len(real)}
    if "position_ids" in fields:
        bounds |= set(_restarts(integers(fields["position_ids"], "position_ids"), is_real).tolist())
    if "seq_lengths" in fields:
        bounds |= set(_ends(integers(fields["seq_lengths"], "seq_lengths"), is_real).tolist())
    return [real.part(start, stop) for start, stop in pairwise(sorted(bounds))]


def _mask(fields: Fields, name: str, length: int) -> NDArray[np.bool_]:
    mask = fields[name]
    if not isinstance(mask, list) or len(mask) != length or any(bit not in (0, 1) for bit in mask):
        raise InputError(f"{name} must be a 0 or 1 for each of the {length} input_ids")
    return np.array(mask, dtype=bool)


def _restarts(positions: Integers, is_real: NDArray[np.bool_]) -> Integers:
    """Return where the positions of the real tokens start again."""
    if len(positions) != len(is_real):
        raise InputError(f"there are {len(is_real)} input_ids but {len(positions)} position_ids")
    positions = positions[is_real]
    restarts = np.flatnonzero(np.diff(positions) != 1) + 1
    if np.any(positions[restarts] > positions[:1]):
        raise InputError("position_ids must count up by 1, or restart for a new document; remove them")
    return restarts


def _ends(lengths: Integers, is_real: NDArray[np.bool_]) -> Integers:
    """Return where each document ends among the real tokens. The lengths may count the padding or not."""
    if np.any(lengths < 0) or lengths.sum() not in (len(is_real), is_real.sum()):
        raise InputError(
            f"seq_lengths must add up to the {len(is_real)} input_ids, but are {lengths.tolist()!r:.60}"
        )
    ends = np.cumsum(lengths)
    return ends if lengths.sum() == is_real.sum() else np.cumsum(np.append(0, is_real))[ends]
