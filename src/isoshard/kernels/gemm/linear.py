"""A linear layer has three products: forward, dgrad for its input, and wgrad for its weight.

A weight ``w`` is ``[outputs, inputs]``, ``x`` holds rows of inputs and ``g`` rows of the outputs' gradient.
An ``out`` or a ``total`` may have a wider dtype than they.
"""

from torch import Tensor

from isoshard.kernels.choice import PLAIN, KernelChoice
from isoshard.kernels.gemm.matmul import add_matmul_, matmul


class Products:
    is_by_row = True  # Then any of the rows can be taken without the rest.

    def __init__(self, kernels: KernelChoice) -> None:
        self.kernels = kernels

    def arrange(self, rows: Tensor) -> Tensor:
        """Put rows from the order in which they arrive into the one that the products take."""
        return rows

    def restore(self, rows: Tensor) -> Tensor:
        return rows

    def outputs(self, w: Tensor) -> int:
        return len(w)

    def forward(self, x: Tensor, w: Tensor, out: Tensor | None = None) -> Tensor:
        """Multiply ``[rows, inputs]`` by the weight, which gives ``[rows, outputs]``."""
        return matmul(x, w.t(), out, self.kernels)

    def add_forward(self, total: Tensor, x: Tensor, w: Tensor) -> Tensor:
        return add_matmul_(total, x, w.t(), self.kernels)

    def dgrad(self, g: Tensor, w: Tensor, out: Tensor | None = None) -> Tensor:
        return matmul(g, w, out, self.kernels)

    def wgrad(self, g: Tensor, x: Tensor, out: Tensor | None = None) -> Tensor:
        return matmul(g.t(), x, out, self.kernels)

    def add_wgrad(self, total: Tensor, g: Tensor, x: Tensor) -> Tensor:
        return add_matmul_(total, g.t(), x, self.kernels)


DENSE = Products(PLAIN)


def into(out: Tensor | None, result: Tensor) -> Tensor:
    return result if out is None else out.copy_(result)
