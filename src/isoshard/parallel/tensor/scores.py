"""A projection to a few outputs, which are too few to split, so that every tensor rank gets them all."""

from torch import Tensor, nn

from isoshard import collectives
from isoshard.kernels.precision import wide
from isoshard.parallel.tensor.interface import Hidden, TensorParallel, Whole


class ScoreProjection(nn.Module):
    """It multiplies in at least fp32, because a loss may depend on a small difference of two scores."""

    def __init__(self, tp: TensorParallel, name: str, hidden: Hidden, outputs: int, bias: bool) -> None:
        super().__init__()
        self.tp = tp
        self.weight = tp.weight([(f"{name}.weight", (Whole(outputs), hidden))], "normal")
        self.bias = tp.weight([(f"{name}.bias", (Whole(outputs),))], "zeros") if bias else None

    def forward(self, x: Tensor, sizes: list[int]) -> Tensor:
        """Map this rank's part of ``[rows, hidden]`` to ``[all holders' rows, outputs]``."""
        tp, dtype = self.tp, wide(x.dtype)
        own = collectives.all_reduce(x.to(dtype) @ self.weight().to(dtype).t(), tp.features)
        scores = collectives.all_gather(own, tp.holders, 0, sizes=sizes)
        if self.bias is None:
            return scores
        # Every rank would get the bias's whole gradient, and their terms are summed, so only one takes it.
        is_first = tp.features.rank == tp.holders.rank == tp.copies.rank == 0
        return scores + (self.bias() if is_first else self.bias().detach())
