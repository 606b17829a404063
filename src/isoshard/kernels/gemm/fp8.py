"""A linear layer's products can run in fp8 (Micikevicius et al. 2022): e4m3, and e5m2 for gradients.

Each operand is scaled by its own largest element as it is used, so there is no history to keep. The scale
is a power of two, which changes no mantissa: however a layout cuts a tensor, it is rounded alike, but
for the elements that underflow.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakTensorKeyDictionary

from isoshard.kernels.choice import KernelChoice
from isoshard.kernels.fusion import fused_if
from isoshard.kernels.gemm.linear import Products, into
from isoshard.kernels.gemm.matmul import matmul
from isoshard.kernels.precision import add_widened_
from isoshard.torch_private import scaled_mm

_VALUES, _GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
_MULTIPLE = 16  # An fp8 product's sizes must be multiples of this.


class _Operand(NamedTuple):
    """An operand stands for ``rows * scale``. The dimension that a product sums over is the last."""

    rows: Tensor
    scale: Tensor


class Fp8(Products):
    """An instance serves one call of a layer, whose dgrad and wgrad round ``g`` only once between them."""

    def __init__(self, kernels: KernelChoice) -> None:
        super().__init__(kernels)
        self._gradients = WeakTensorKeyDictionary()

    def forward(self, x: Tensor, w: Tensor, out: Tensor | None = None) -> Tensor:
        """Map ``[rows, inputs]`` to ``[rows, outputs]``, in bf16."""
        return into(out, _multiply(self._values(x, False), self._values(w, False), len(x), len(w)))

    def add_forward(self, total: Tensor, x: Tensor, w: Tensor) -> Tensor:
        return add_widened_(total, self.forward(x, w))

    def dgrad(self, g: Tensor, w: Tensor, out: Tensor | None = None) -> Tensor:
        return into(out, _multiply(self._gradient(g)[0], self._values(w, True), len(g), w.shape[1]))

    def wgrad(self, g: Tensor, x: Tensor, out: Tensor | None = None) -> Tensor:
        return into(out, _multiply(self._gradient(g)[1], self._values(x, True), g.shape[1], x.shape[1]))

    def add_wgrad(self, total: Tensor, g: Tensor, x: Tensor) -> Tensor:
        return add_widened_(total, self.wgrad(g, x))

    def _values(self, x: Tensor, is_turned: bool) -> _Operand:
        return _operands(x, _VALUES, (is_turned,), self.kernels)[0]

    def _gradient(self, g: Tensor) -> list[_Operand]:
        if g not in self._gradients:
            self._gradients[g] = _operands(g, _GRADIENTS, (False, True), self.kernels)
        return self._gradients[g]


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def _operands(
    x: Tensor, dtype: torch.dtype, turns: tuple[bool, ...], kernels: KernelChoice
) -> list[_Operand]:
    """Round ``x`` and pad it with zeros. Return it once for each of ``turns``, transposed if that is true."""
    if len(x) % _MULTIPLE or x.shape[1] % _MULTIPLE or not x.numel():
        rows, columns = (-size % _MULTIPLE if size else _MULTIPLE for size in x.shape)
        x = pad(x, (0, columns, 0, rows))
    # Triton has no e4m3 for older GPUs.
    rounding = fused_if(kernels.fused_fp8_cast and (not x.is_cuda or has_fp8(x.device)), _round)
    scale, *forms = rounding(x.detach(), dtype, turns)
    return [_Operand(form, scale) for form in forms]


def _round(x: Tensor, dtype: torch.dtype, turns: tuple[bool, ...]) -> list[Tensor]:
    largest = x.abs().amax().float() / torch.finfo(dtype).max
    # The next power of two above. A tensor that is not finite gets a scale that is not.
    scale = (largest.clamp(min=2.0**-100).view(torch.int32) & 0x7F80_0000).view(torch.float32) * 2
    rounded = (x * scale.reciprocal()).to(dtype)
    return [scale, *((rounded.t() if is_turned else rounded).contiguous() for is_turned in turns)]


def _multiply(a: _Operand, b: _Operand, rows: int, columns: int) -> Tensor:
    """Return ``a @ b.T`` in bf16. That holds every fp8 number, so other hardware gets the same result."""
    if has_fp8(a.rows.device):
        product = scaled_mm(a.rows, b.rows.t(), a.scale, b.scale, out_dtype=torch.bfloat16)
    else:
        product = matmul(a.rows.bfloat16(), b.rows.bfloat16().t()).mul_(a.scale * b.scale)
    return product[:rows, :columns].contiguous()
