"""These are the MLP's activations. A gated one is ``curve(gate) * up``, on the two halves of each row."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from isoshard.kernels.choice import KernelChoice
from isoshard.kernels.fusion import fused_if
from isoshard.kernels.memo import is_recomputed
from isoshard.kernels.precision import cached_chunks, wide

Activation = Literal["swiglu", "geglu", "gelu", "gelu_tanh"]
GATED = ("swiglu", "geglu")

# From an input to its value and, if a factor is given, to its slope times that.
_Curve = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor | None]]

_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _silu(x: Tensor, factor: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return silu(x), None if factor is None else torch.ops.aten.silu_backward(factor, x)


def _gelu_tanh(x: Tensor, factor: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """A CPU computes it as ``x * sigmoid(a x + b x**3)``, since PyTorch's tanh is five times slower there."""
    if not x.is_cpu:
        slope = None if factor is None else torch.ops.aten.gelu_backward(factor, x, approximate="tanh")
        return gelu(x, approximate="tanh"), slope
    value, slope = x.new_empty(x.shape), x.new_empty(x.shape)
    linear = x.new_full((), _LINEAR, dtype=wide(x.dtype))
    for rows, values, slopes in cached_chunks(x, value, slope):
        exact = rows.to(linear.dtype)
        gate = torch.addcmul(linear, exact, exact, value=_CUBIC).mul_(exact).sigmoid_()
        gated = exact * gate
        values.copy_(gated)
        if factor is not None:
            inner = torch.addcmul(linear, exact, exact, value=3 * _CUBIC)
            slopes.copy_(gate.addcmul_(gated.addcmul_(gated, gate, value=-1), inner))
    return value, None if factor is None else slope.mul_(factor)


def _activate(curve: _Curve, is_gated: bool, is_fused: bool, x: Tensor) -> Tensor:
    keeps_slopes = torch.is_grad_enabled() and not (is_recomputed() or is_fused)
    return _Activate.apply(x, curve, is_gated, is_fused, keeps_slopes)


def activation(name: Activation, kernels: KernelChoice) -> Callable[[Tensor], Tensor]:
    """Return the function from ``[tokens, units]``, or if gated ``[tokens, 2 * units]``, to the former."""
    if name == "gelu":
        return gelu
    ours = partial(
        _activate, _silu if name == "swiglu" else _gelu_tanh, name in GATED, kernels.fused_activation
    )
    return ours if name in GATED else lambda x: ours(x) if x.is_cpu else gelu(x, approximate="tanh")


class _Activate(torch.autograd.Function):
    """Unfused, the slopes are cheapest to form with the value. Fused or recomputed, it keeps the input."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, curve: _Curve, is_gated: bool, is_fused: bool, keeps_slopes: bool
    ) -> Tensor:
        """Map ``[tokens, units]``, or if gated ``[tokens, 2 * units]``, to ``[tokens, units]``."""
        ctx.is_fused = is_fused
        ctx.rule = None if keeps_slopes else (curve, is_gated)
        if not keeps_slopes:
            ctx.save_for_backward(x)
            return fused_if(is_fused, _value)(x, curve, is_gated)
        curved, slopes = _slopes(x, curve, is_gated)
        ctx.save_for_backward(*slopes)
        return curved * x.chunk(2, dim=1)[1] if is_gated else curved

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.rule is None:
            return _times(ctx.saved_tensors, grad), None, None, None, None
        (x,) = ctx.saved_tensors
        return fused_if(ctx.is_fused, _gradient)(x, grad, *ctx.rule), None, None, None, None


def _value(x: Tensor, curve: _Curve, is_gated: bool) -> Tensor:
    gate, *up = x.chunk(1 + is_gated, dim=1)
    curved, _ = curve(gate, None)
    return curved.mul_(*up) if up else curved


def _gradient(x: Tensor, grad: Tensor, curve: _Curve, is_gated: bool) -> Tensor:
    return _times(_slopes(x, curve, is_gated)[1], grad)


def _slopes(x: Tensor, curve: _Curve, is_gated: bool) -> tuple[Tensor, list[Tensor]]:
    """Return the curve's value, and the output's derivatives by the gate and by any other half."""
    gate, up = x.chunk(2, dim=1) if is_gated else (x, x.new_ones(()))
    curved, slope = curve(gate, up)
    assert slope is not None
    return curved, [slope, curved] if is_gated else [slope]


def _times(slopes: Sequence[Tensor], grad: Tensor) -> Tensor:
    """Multiply each of the ``slopes`` by ``grad``, and join the results along the features."""
    if torch.compiler.is_compiling():  # It takes no strided ``out``, and joins at no cost.
        return torch.cat([slope * grad for slope in slopes], dim=1)
    joined = grad.new_empty(len(grad), len(slopes), grad.shape[1])
    for slope, place in zip(slopes, joined.unbind(1), strict=True):
        torch.mul(slope, grad, out=place)
    return joined.flatten(1)
