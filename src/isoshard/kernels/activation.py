"""The activations of the MLP."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from isoshard.kernels.memo import is_recomputed
from isoshard.kernels.precision import cached_rows, wide

Activation = Literal["swiglu", "gelu", "gelu_tanh"]

# From an input to its value and its derivatives, ``[rows, inputs to each output, outputs]``, as wanted.
_Rule = Callable[[Tensor, bool, bool], tuple[Tensor | None, Tensor | None]]

_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def swiglu(gate_up: Tensor) -> Tensor:
    """``silu(gate) * up``, where the two are the halves of each row."""
    return _activate(gate_up, _swiglu)


def gelu_tanh(x: Tensor) -> Tensor:
    """GPT-2's approximation of the GELU."""
    return _activate(x, _gelu_by_sigmoid) if x.is_cpu else gelu(x, approximate="tanh")


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "swiglu": swiglu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
}


def _activate(x: Tensor, rule: _Rule) -> Tensor:
    return _Activate.apply(x, rule, torch.is_grad_enabled() and not is_recomputed())


class _Activate(torch.autograd.Function):
    """Forms the derivatives with the value and keeps them, unless recompute has the input at hand."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rule: _Rule, at_once: bool) -> Tensor | None:
        out, derivatives = rule(x, True, at_once)
        ctx.rule = None if at_once else rule
        ctx.save_for_backward(derivatives if at_once else x)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (kept,) = ctx.saved_tensors
        if ctx.rule is None:
            return (kept * grad[:, None]).flatten(1), None, None
        return ctx.rule(kept, False, True)[1].mul_(grad[:, None]).flatten(1), None, None


def _swiglu(
    gate_up: Tensor, wants_value: bool, wants_derivatives: bool
) -> tuple[Tensor | None, Tensor | None]:
    gate, up = gate_up.tensor_split(2, dim=1)
    if not wants_derivatives:
        return silu(gate).mul_(up), None
    derivatives = gate_up.new_empty(len(gate), 2, gate.shape[1])
    by_gate, by_up = derivatives.unbind(1)
    torch.ops.aten.silu_backward.grad_input(up, gate, grad_input=by_gate)
    torch.ops.aten.silu.out(gate, out=by_up)
    return by_up * up if wants_value else None, derivatives


def _gelu_by_sigmoid(
    x: Tensor, wants_value: bool, wants_derivatives: bool
) -> tuple[Tensor | None, Tensor | None]:
    """As ``x * sigmoid(a x + b x**3)``, since PyTorch's CPU tanh is five times slower than its sigmoid."""
    out = torch.empty_like(x) if wants_value else None
    derivatives = x.new_empty(len(x), 1, x.shape[1]) if wants_derivatives else None
    linear, step = x.new_full((), _LINEAR, dtype=wide(x.dtype)), cached_rows(x)
    for rows in (slice(start, start + step) for start in range(0, len(x), step)):
        exact = x[rows].to(linear.dtype)
        gate = torch.addcmul(linear, exact, exact, value=_CUBIC).mul_(exact).sigmoid_()
        gated = exact * gate
        if out is not None:
            out[rows] = gated
        if derivatives is not None:
            inner = torch.addcmul(linear, exact, exact, value=3 * _CUBIC)
            derivatives[rows, 0] = gate.addcmul_(gated.addcmul_(gated, gate, value=-1), inner)
    return out, derivatives
