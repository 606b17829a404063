"""Matrix products, by the fastest library that PyTorch ships for the case."""

import torch
from torch import Tensor

# PyTorch sends fp32 products to MKL, which runs at half of oneDNN's speed on AMD processors.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith(
    "AVX"
)
_ONEDNN_MULTIPLIES = 1 << 20  # smaller products do not repay its cost per call


def matmul(a: Tensor, b: Tensor, alpha: float = 1.0) -> Tensor:
    """``alpha * a @ b`` for two matrices or two equal stacks of them, outside autograd."""
    if (
        a.dtype is torch.float32
        and a.is_cpu
        and _HAS_ONEDNN
        and a.shape[-2] * a.shape[-1] * b.shape[-1] >= _ONEDNN_MULTIPLIES
    ):
        a = a if alpha == 1 else a * alpha
        if a.dim() == 2:
            return _onednn(a, b)
        return torch.stack([_onednn(*pair) for pair in zip(a.unbind(), b.unbind(), strict=True)])
    if alpha != 1:
        return torch.baddbmm(a.new_empty(()), a, b, beta=0, alpha=alpha)
    return torch.mm(a, b) if a.dim() == 2 else torch.bmm(a, b)


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    # It takes a dense weight in either order, and is very slow on any other.
    weight = b.t() if b.is_contiguous() else b.t().contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(a, weight, None, "none", [], "")
