"""The activations of the MLP."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from isoshard.kernels.precision import cached_rows, wide

Activation = Literal["swiglu", "gelu", "gelu_tanh"]


def swiglu(gate_up: Tensor) -> Tensor:
    """``silu(gate) * up``, where the two are the halves of each row."""
    if gate_up.requires_grad:
        return _SwiGLU.apply(gate_up)
    gate, up = gate_up.tensor_split(2, dim=1)
    return silu(gate).mul_(up)


class _SwiGLU(torch.autograd.Function):
    """Keeps the derivatives by gate and up in place of the two, so backward is one multiplication."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.tensor_split(2, dim=1)
        derivatives = gate_up.new_empty(len(gate), 2, gate.shape[1])
        by_gate, by_up = derivatives.unbind(1)
        torch.ops.aten.silu_backward.grad_input(up, gate, grad_input=by_gate)
        torch.ops.aten.silu.out(gate, out=by_up)
        ctx.save_for_backward(derivatives)
        return by_up * up

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (derivatives,) = ctx.saved_tensors
        return (derivatives * grad[:, None]).flatten(1)


def gelu_tanh(x: Tensor) -> Tensor:
    """GPT-2's approximation of the GELU."""
    return _TanhGELU.apply(x) if x.is_cpu else gelu(x, approximate="tanh")


class _TanhGELU(torch.autograd.Function):
    """As ``x * sigmoid(a x + b x**3)``, since PyTorch's CPU tanh is five times slower than its sigmoid."""

    A = 2 * math.sqrt(2 / math.pi)
    B = 0.044715 * A

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out, derivative, rows = torch.empty_like(x), torch.empty_like(x), cached_rows(x)
        a, b = x.new_full((), _TanhGELU.A, dtype=wide(x.dtype)), _TanhGELU.B
        for block, value, slope in zip(x.split(rows), out.split(rows), derivative.split(rows), strict=True):
            exact = block.to(a.dtype)
            gate = torch.addcmul(a, exact, exact, value=b).mul_(exact).sigmoid_()
            gated = exact * gate
            value.copy_(gated)
            inner = torch.addcmul(a, exact, exact, value=3 * b)
            slope.copy_(gate.addcmul_(gated.addcmul_(gated, gate, value=-1), inner))
        ctx.save_for_backward(derivative)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * ctx.saved_tensors[0]


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "swiglu": swiglu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
}
