"""Random numbers are a function of the seed, the site and an element's global coordinates.

There is no generator state, so any rank can make any part of a tensor and get what one device would.
A *key* is 32 random bits, held in an int64.
"""

import hashlib
import math

import torch
from torch import Tensor

_MASK = 0xFFFF_FFFF
_CHUNK_ELEMENTS = 1 << 16


def key_of(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=4).digest())


def fold(key: int | Tensor, *coordinates: Tensor) -> Tensor:
    """Return a key for each element. Coordinates are mixed in one by one, as a flat index can pass 2**32."""
    keys = _mix(coordinates[0] ^ key)
    return fold(keys, *coordinates[1:]) if coordinates[1:] else keys


def uniform(keys: Tensor) -> Tensor:
    """Turn keys into numbers that lie strictly between 0 and 1."""
    return keys.double().add_(0.5).div_(2**32)


def fill_normal_(out: Tensor, seed: int, site: str, rows: range, columns: range) -> Tensor:
    """Fill the matrix ``out`` with the standard normal numbers at ``rows`` by ``columns`` of ``site``."""
    row_keys, column_keys = (
        fold(key_of(seed, site, dimension), torch.arange(span.start, span.stop, device=out.device))
        for dimension, span in enumerate((rows, columns))
    )
    step = max(1, _CHUNK_ELEMENTS * (1 if out.is_cpu else 256) // max(1, len(columns)))
    for chunk, keys in zip(out.split(step), row_keys.split(step), strict=True):
        chunk.copy_(uniform(fold(keys[:, None], column_keys)).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2)))
    return out


def _mix(x: Tensor) -> Tensor:
    """Scramble 32-bit values one to one, in place. Multipliers below 2**31 keep them inside int64."""
    for shift, multiplier in ((16, 0x21F0_AAAD), (15, 0x735A_2D97)):
        x.bitwise_xor_(x >> shift).mul_(multiplier).bitwise_and_(_MASK)
    return x.bitwise_xor_(x >> 15)
