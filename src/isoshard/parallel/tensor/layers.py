"""Modules for a line or a grid of tensor ranks. A ``name`` is a tensor's, less ``.weight`` or ``.bias``."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from isoshard.kernels.dropout import dropout
from isoshard.kernels.gemm.fp8 import Fp8
from isoshard.kernels.gemm.linear import DENSE, Products
from isoshard.kernels.norm import Width, normalise
from isoshard.kernels.precision import wide
from isoshard.parallel.tensor.interface import Cut, Hidden, TensorParallel, Whole, own_features
from isoshard.parallel.tensor.lora import Adapter, Lora
from isoshard.parallel.tokens import Rows, Tokens
from isoshard.parallel.weights import Fill, Scope


class Linear(nn.Module):
    """It is column-parallel if the ``outputs`` are cut, and row-parallel if the ``source`` is."""

    def __init__(
        self,
        tp: TensorParallel,
        source: Hidden | Cut,
        outputs: Sequence[tuple[str, Hidden | Cut]],
        bias: bool,
        fill: Fill,
        scope: Scope,
        lora: Lora | None,
        is_fp8: bool,
    ) -> None:
        super().__init__()
        self.tp, self.source = tp, source
        self.output = outputs[0][1]
        self.is_fp8 = is_fp8
        self.weight = tp.weight(
            [(f"{name}.weight", (output, source)) for name, output in outputs], fill, scope
        )
        biases = [(f"{name}.bias", (output,)) for name, output in outputs]
        self.bias = tp.weight(biases, "zeros", scope) if bias else None
        self.adapter = Adapter(tp, source, outputs, lora) if lora else None

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        """Map ``[tokens, inputs]`` to ``[tokens, all the outputs]``, of each this rank's part."""
        rows = tokens.rows
        if rows.products is DENSE:  # The experts' rows come with grouped products of their own.
            rows = Rows(rows.sizes, (Fp8 if self.is_fp8 else Products)(self.tp.kernels))
        # The adapter runs first, so that recompute can stop before the product.
        update = None if self.adapter is None else self.adapter(x, rows)
        out = self.tp.project(x, self.weight, self.source, self.output, rows)
        out = out if update is None else update.add_(out)
        return out if self.bias is None else out + self.bias()


class ParallelNorm(nn.Module):
    """RMS norm, or layer norm if ``centred``, over the residual stream or over the features of each head.

    Its gain is the weight plus ``offset``.
    """

    def __init__(
        self,
        tp: TensorParallel,
        name: str,
        features: Hidden | Whole,
        eps: float,
        centred: bool = False,
        offset: float = 0.0,
    ) -> None:
        super().__init__()
        self.eps, self.offset, self.kernels = eps, offset, tp.kernels
        self.weight = tp.weight([(f"{name}.weight", (features,))], "zeros" if offset else "ones")
        self.bias = tp.weight([(f"{name}.bias", (features,))], "zeros") if centred else None
        axis = tp.features
        is_split = isinstance(features, Hidden) and axis.size > 1
        self.width = Width(features.total, (lambda sums: axis.sum(sums).wait()) if is_split else None)

    def forward(self, x: Tensor, _tokens: Tokens | None = None) -> Tensor:
        """Map ``[..., features]`` to the same."""
        gain = self.weight().to(wide(x.dtype)) + self.offset if self.offset else self.weight()
        return normalise(
            x, gain, None if self.bias is None else self.bias(), self.eps, self.width, self.kernels
        )


class Dropout(nn.Module):
    """It drops hidden activations. ``name`` tells its masks from those of every other site."""

    def __init__(self, tp: TensorParallel, name: str, hidden: Hidden, rate: float) -> None:
        super().__init__()
        self.name, self.rate, self.kernels = name, rate, tp.kernels
        self.features = own_features(tp, hidden)

    def forward(self, x: Tensor, tokens: Tokens, rows: Tensor | slice = slice(None)) -> Tensor:
        """Map ``[tokens, hidden]``, which has those ``rows`` of the held tokens, to the same."""
        if (site := tokens.site(self.name, self.rate)) is None:
            return x
        documents, positions = tokens.held.coordinates(x.device)
        features = torch.arange(self.features.start, self.features.stop, device=x.device)
        return dropout(x, site.mask((documents[rows, None], positions[rows, None]), features), self.kernels)
