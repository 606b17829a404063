"""The gated activation of the MLP."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu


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
