"""A fingerprint is a hash of a tensor's bits and of where they stand, computed on its device."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from isoshard.kernels.precision import cached_chunks
from isoshard.kernels.random import fold

_ROW_WORDS = 1024


def fingerprint(x: Tensor) -> Tensor:
    data = x.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    if not len(data):
        return data.new_zeros((), dtype=torch.int64)
    data = data.as_strided(data.shape, (1,)).view(torch.uint8)
    if len(data) % (4 * _ROW_WORDS) or data.storage_offset() % 4:
        data = pad(data, (0, -len(data) % (4 * _ROW_WORDS))).clone()
    words = data.view(torch.int32).view(-1, _ROW_WORDS)
    low, high = _multipliers(x.device)
    # A product modulo 2**32 keeps little of a word's top bits, so they are also taken from lower down.
    sums = [
        (rows >> 16).mul_(high).addcmul_(rows, low).sum(dim=1, dtype=torch.int32)
        for (rows,) in cached_chunks(words)
    ]
    return fold(1, torch.arange(len(words), device=x.device), torch.cat(sums).long() & 0xFFFF_FFFF).sum()


@cache
def _multipliers(device: torch.device) -> Tensor:
    return fold(1, torch.arange(2 * _ROW_WORDS, device=device)).bitwise_or_(1).int().view(2, -1)
