"""Each matrix product goes to the fastest library that PyTorch ships for the case.

PyTorch gives fp32 products to MKL, which runs at half of oneDNN's speed on AMD processors with AVX-512.
It gives them to oneDNN when *allowed* to lower them to bf16, and oneDNN takes up that permission only on
AMX. So where there is no AMX, and a trial product keeps every bit, we grant it for the length of a call.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from isoshard.kernels.choice import PLAIN, KernelChoice
from isoshard.kernels.precision import add_widened_

_ONEDNN_MULTIPLIES = 1 << 20  # Smaller products do not repay its cost per call.


def matmul(a: Tensor, b: Tensor, out: Tensor | None = None, kernels: KernelChoice = PLAIN) -> Tensor:
    """Return ``a @ b`` for two matrices, outside autograd. ``out`` may have a wider dtype."""
    if out is None or out.dtype is a.dtype:
        return _run(partial(torch.mm, out=out), a, b)
    return torch.mm(a, b, out.dtype, out=out) if _widens_inside(a, kernels) else out.copy_(matmul(a, b))


def add_matmul_(total: Tensor, a: Tensor, b: Tensor, kernels: KernelChoice = PLAIN) -> Tensor:
    """Add ``a @ b`` to ``total``, which may have a wider dtype."""
    if total.dtype is a.dtype:
        return _run(total.addmm_, a, b)
    if _widens_inside(a, kernels):
        return torch.addmm(total, a, b, total.dtype, out=total)
    return add_widened_(total, matmul(a, b))


def batched_matmul(a: Tensor, b: Tensor, alpha: float = 1.0) -> Tensor:
    """Return ``alpha * a @ b`` for two stacks of matrices, scaled before it is rounded."""
    return _run(
        torch.bmm if alpha == 1 else partial(torch.baddbmm, a.new_empty(()), beta=0, alpha=alpha), a, b
    )


@contextmanager
def exact_sums() -> Iterator[None]:
    """Forbid cuBLAS to cut a long sum in parts and add those in bf16.

    PyTorch offers this only as a flag of the whole process, so the caller's value is put back afterwards.
    """
    settings = torch.backends.cuda.matmul
    before = settings.allow_bf16_reduced_precision_reduction
    settings.allow_bf16_reduced_precision_reduction = False
    try:
        yield
    finally:
        settings.allow_bf16_reduced_precision_reduction = before


def _widens_inside(a: Tensor, kernels: KernelChoice) -> bool:
    """Only cuBLAS can give a 16-bit product's own fp32 sums, which saves rounding and reading them."""
    return kernels.fp32_gemm_output and a.is_cuda and a.numel() > 0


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
    features = torch.cpu.get_capabilities()
    if not features.get("avx512_bf16") or features.get("amx_tile"):
        return False
    needs_every_bit = torch.full((256, 256), 1 + 2**-23, dtype=torch.float32)
    return _by_onednn(torch.mm, needs_every_bit, torch.eye(256, dtype=torch.float32)).equal(needs_every_bit)
