"""The passes over a chunk of two models' logits that their KL divergence and its gradient take."""

import torch
from torch import Tensor

from isoshard.kernels.choice import PLAIN, KernelChoice
from isoshard.kernels.fusion import fused_if
from isoshard.kernels.precision import cached_chunks, wide
from isoshard.kernels.softmax import exponentiate_


def exponentiate_both_(student: Tensor, teacher: Tensor, kernels: KernelChoice) -> Tensor:
    """Do ``exponentiate_`` on both. The teacher may lack the last columns, which then have no probability.

    The result is ``[5, rows]``: the student's peaks and sums, the teacher's, and the mean of the teacher's
    logits less the student's under the teacher's softmax.
    """
    return fused_if(kernels.fused_softmax, _exponentiate_both_)(student, teacher)


def subtract_(student: Tensor, teacher: Tensor, factors: Tensor, kernels: KernelChoice) -> None:
    """Scale each one's rows by its column of ``factors``, and leave their difference in ``student``."""
    fused_if(kernels.fused_softmax, _subtract_)(student, teacher, factors)


def _exponentiate_both_(student: Tensor, teacher: Tensor) -> Tensor:
    dtype, found = wide(student.dtype), []
    for ours, theirs in cached_chunks(student, teacher):
        gaps = theirs.to(dtype) - ours[:, : theirs.shape[1]]
        peaks_and_sums = *exponentiate_(ours, PLAIN), *exponentiate_(theirs, PLAIN)
        # The mean is over the rounded exponentials' own sum, so that an offset between the models cancels.
        rounded = theirs.to(dtype)
        means = gaps.mul_(rounded).sum(dim=1) / rounded.sum(dim=1).clamp_(min=torch.finfo(dtype).tiny)
        found.append(torch.stack([*peaks_and_sums, means]))
    return torch.cat(found, dim=1)


def _subtract_(student: Tensor, teacher: Tensor, factors: Tensor) -> None:
    for ours, theirs, both in cached_chunks(student, teacher, factors):
        exact = ours * both[:, :1]
        exact[:, : theirs.shape[1]].addcmul_(theirs.to(exact.dtype), both[:, 1:], value=-1)
        ours.copy_(exact)
