"""Matrix products, by the fastest library that PyTorch ships for the case.

PyTorch gives fp32 products to MKL, which runs at half of oneDNN's speed on AMD processors with AVX-512.
It gives them to oneDNN when *allowed* to lower them to bf16, and oneDNN takes up that permission only on
AMX. So where there is no AMX, and a trial product keeps every bit, we grant it for the length of a call.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

_ONEDNN_MULTIPLIES = 1 << 20  # smaller products do not repay its cost per call


def matmul(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """``a @ b`` for two matrices, outside autograd."""
    return _run(partial(torch.mm, out=out), a, b)


def add_matmul_(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """``total += a @ b``, rounded once."""
    return _run(total.addmm_, a, b)


def batched_matmul(a: Tensor, b: Tensor, alpha: float = 1.0) -> Tensor:
    """``alpha * a @ b`` for two stacks of matrices, scaled before it is rounded."""
    return _run(
        torch.bmm if alpha == 1 else partial(torch.baddbmm, a.new_empty(()), beta=0, alpha=alpha), a, b
    )


def _run(product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    if (
        a.dtype is torch.float32
        and a.is_cpu
        and a.numel() * b.shape[-1] >= _ONEDNN_MULTIPLIES
        and _onednn_is_exact()
    ):
        return _by_onednn(product, a, b)
    return product(a, b)


def _by_onednn(product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        return product(a, b)
    finally:
        settings.fp32_precision = before


@cache
def _onednn_is_exact() -> bool:
    if not torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported():
        return False
    needs_every_bit = torch.full((256, 256), 1 + 2**-23, dtype=torch.float32)
    return _by_onednn(torch.mm, needs_every_bit, torch.eye(256, dtype=torch.float32)).equal(needs_every_bit)
