"""A tensor can be saved for backward ahead of the work that takes it.

PyTorch's checkpointing stops a replay as soon as it has every tensor that the forward pass saved. An autograd
Function saves only after it has computed, so a layer's last product would be replayed for nothing. If its
input is saved ahead of it, the replay stops short of the product, unless something later saves a tensor too.
"""

from typing import Any

import torch
from torch import Tensor


def save_early(x: Tensor | None, anchor: Tensor) -> Tensor:
    """Save ``x`` now, and return an empty receipt for it. The ``anchor`` is any tensor that needs a gradient.

    A Function that takes the receipt as an input has ``x`` freed right after its own backward.
    """
    return _Save.apply(x, anchor)


def saved_by(receipt: Any) -> Tensor | None:
    """Return the tensor that ``save_early`` was given. A backward pass may ask only once."""
    return receipt.grad_fn.saved_tensors[0]


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor | None, anchor: Tensor) -> Tensor:
        """``x`` may have any shape, and the receipt is ``[0]``."""
        ctx.save_for_backward(x)
        ctx.set_materialize_grads(False)
        return anchor.new_empty(0)

    @staticmethod
    def backward(ctx: Any, grad: None) -> tuple[None, None]:
        return None, None
