"""Random numbers as a function of the seed, the site and an element's global coordinates.

There is no generator state, so any rank can make any part of a tensor and get what one device would.
"""

import hashlib
import math

import torch
from torch import Tensor

_MASK = 0xFFFF_FFFF
_CHUNK_ELEMENTS = 1 << 16


def fill_normal_(out: Tensor, seed: int, site: str, rows: range, columns: range) -> Tensor:
    """Fill the matrix ``out`` with the standard normal numbers at ``rows`` by ``columns`` of ``site``."""
    digest = hashlib.blake2b(f"{seed}/{site}".encode(), digest_size=8).digest()
    row_keys = _keys(rows, digest[:4], out.device)
    column_keys = _keys(columns, digest[4:], out.device)
    step = max(1, _CHUNK_ELEMENTS * (1 if out.is_cpu else 256) // max(1, len(columns)))
    for block, keys in zip(out.split(step), row_keys.split(step), strict=True):
        centred = _mix((keys[:, None] + column_keys) & _MASK).double().add_(0.5).div_(2**31).sub_(1)
        block.copy_(centred.erfinv_().mul_(math.sqrt(2)))
    return out


def _keys(indices: range, salt: bytes, device: torch.device) -> Tensor:
    return _mix(torch.arange(indices.start, indices.stop, device=device) ^ int.from_bytes(salt))


def _mix(x: Tensor) -> Tensor:
    """A bijection of 32-bit values, in place. Multipliers below 2**31 keep it inside int64."""
    for shift, multiplier in ((16, 0x21F0_AAAD), (15, 0x735A_2D97)):
        x.bitwise_xor_(x >> shift).mul_(multiplier).bitwise_and_(_MASK)
    return x.bitwise_xor_(x >> 15)
