"""The dtype in which sums are taken."""

import torch


def wide(dtype: torch.dtype) -> torch.dtype:
    """``dtype``, but at least fp32."""
    return torch.float64 if dtype is torch.float64 else torch.float32
