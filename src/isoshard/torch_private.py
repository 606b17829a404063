"""Every private name of PyTorch that isoshard uses. A release of PyTorch may change any of them.

``tests/test_torch_private.py`` calls each as we do. Run it before raising the bound in ``pyproject.toml``.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import _pytree

# The public attention functions cannot take a merged log-sum-exp in backward.
flash_attention_forward = torch.ops.aten._flash_attention_forward
flash_attention_backward = torch.ops.aten._flash_attention_backward
cudnn_attention_forward = torch.ops.aten._scaled_dot_product_cudnn_attention
cudnn_attention_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward

scaled_mm = torch._scaled_mm

# The wrappers in ``torch.optim`` cost as much as updating a small tensor.
fused_sgd_, fused_adamw_ = torch._fused_sgd_, torch._fused_adamw_

tree_flatten, tree_leaves, tree_unflatten = _pytree.tree_flatten, _pytree.tree_leaves, _pytree.tree_unflatten

default_store = dist.distributed_c10d._get_default_store


def mark_dynamic(x: Tensor, dim: int) -> None:
    """Let ``torch.compile`` leave the size of ``dim`` open. The first call loads the compiler."""
    torch._dynamo.maybe_mark_dynamic(x, dim)


def all_gather_single(group: dist.ProcessGroup, out: Tensor, x: Tensor) -> dist.Work:
    return group._allgather_base(out, x)


def reduce_scatter_single(group: dist.ProcessGroup, out: Tensor, x: Tensor) -> dist.Work:
    return group._reduce_scatter_base(out, x, dist.ReduceScatterOptions())


def add_old_method_names(group_class: Any) -> None:
    """Give a process group the names by which PyTorch before 2.13 calls three of its methods."""
    group_class._allgather_base = group_class.all_gather_single
    group_class._reduce_scatter_base = group_class.reduce_scatter_single
    group_class.alltoall_base = group_class.all_to_all_single
