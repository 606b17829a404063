"""Layers for any tensor layout. A ``name`` is a stored tensor's, less ``.weight`` or ``.bias``."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from isoshard.kernels.dropout import dropout
from isoshard.kernels.gemm.fp8 import Fp8
from isoshard.kernels.gemm.linear import DENSE, Products
from isoshard.kernels.norm import Width, normalise
from isoshard.kernels.precision import wide
from isoshard.mesh.axis import Axis
from isoshard.parallel.route import Route
from isoshard.parallel.tensor.interface import Cut, Hidden, TensorParallel, Vocabulary, Whole, own_features
from isoshard.parallel.tensor.lora import Adapter, Lora
from isoshard.parallel.tokens import Rows, Tokens
from isoshard.parallel.weights import Fill, Weight


class Embedding(nn.Module):
    def __init__(self, tp: TensorParallel, name: str, vocabulary: int, hidden: int, frozen_id: int | None):
        super().__init__()
        self.tp, self.frozen_id = tp, frozen_id
        self.weight = tp.weight([(f"{name}.weight", (Vocabulary(vocabulary), Hidden(hidden)))], "normal")

    def forward(self, tokens: Tokens) -> Tensor:
        return self.tp.embed(tokens, self.weight, self.frozen_id)


class Table(nn.Module):
    """An embedding small enough for a rank to hold every row, such as that of positions."""

    def __init__(self, tp: TensorParallel, name: str, rows: int, hidden: int) -> None:
        super().__init__()
        self.weight = tp.weight([(f"{name}.weight", (Whole(rows), Hidden(hidden)))], "normal")

    def forward(self, rows: Tensor) -> Tensor:
        return self.weight.look_up(rows)


class Linear(nn.Module):
    """Several projections of one input, as one product. The ``targets`` are all inner or all hidden."""

    def __init__(
        self,
        tp: TensorParallel,
        source: Hidden | Cut,
        targets: Sequence[tuple[str, Hidden | Cut]],
        bias: bool,
        fill: Fill = "normal",
        lora: Lora | None = None,
        is_fp8: bool = False,
    ) -> None:
        super().__init__()
        self.tp, self.source = tp, source
        self.target = targets[0][1]
        self.is_fp8 = is_fp8
        self.weight = tp.weight([(f"{name}.weight", (target, source)) for name, target in targets], fill)
        biases = [(f"{name}.bias", (target,)) for name, target in targets]
        self.bias = tp.weight(biases, "zeros") if bias else None
        self.adapter = Adapter(tp, source, targets, lora) if lora else None

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        if rows.products is DENSE:  # The experts' rows come with grouped products of their own.
            rows = Rows(rows.sizes, (Fp8 if self.is_fp8 else Products)(self.tp.kernels))
        # The adapter runs first, so that recompute can stop before the product.
        update = None if self.adapter is None else self.adapter(x, rows)
        out = self.tp.project(x, self.weight, self.source, self.target, rows)
        out = out if update is None else update.add_(out)
        return out if self.bias is None else out + self.bias()


class Norm(nn.Module):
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

    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight().to(wide(x.dtype)) + self.offset if self.offset else self.weight()
        return normalise(
            x, gain, None if self.bias is None else self.bias(), self.eps, self.width, self.kernels
        )


class Dropout(nn.Module):
    """Of hidden activations. ``name`` tells its masks from those of every other site."""

    def __init__(self, tp: TensorParallel, name: str, hidden: int, rate: float) -> None:
        super().__init__()
        self.name, self.rate, self.kernels = name, rate, tp.kernels
        self.features = own_features(tp, hidden)

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        if (site := tokens.site(self.name, self.rate)) is None:
            return x
        documents, positions = tokens.held.coordinates(x.device)
        features = torch.arange(self.features.start, self.features.stop, device=x.device)
        return dropout(x, site.mask((documents[:, None], positions[:, None]), features), self.kernels)


@dataclass(frozen=True)
class Targets:
    """Picks the hidden rows from which something is predicted, and evens them out over ``axis``."""

    axis: Axis

    def __call__(self, x: Tensor, tokens: Tokens) -> Tensor:
        return Route(self.axis, tokens.target_moves).apply(x.index_select(0, tokens.target_rows))


class Head(nn.Module):
    """The targets' hidden rows to the loss. With ``tied``, that weight serves in place of its own."""

    def __init__(
        self,
        tp: TensorParallel,
        name: str,
        vocabulary: int,
        hidden: int,
        tied: Weight | None,
        bias: str | None,
    ) -> None:
        super().__init__()
        self.tp, ids = tp, Vocabulary(vocabulary)
        self.weight = tied or tp.weight([(f"{name}.weight", (ids, Hidden(hidden)))], "normal")
        self.bias = tp.weight([(f"{bias}.bias", (ids,))], "zeros") if bias else None

    def forward(self, x: Tensor, tokens: Tokens, scale: float) -> Tensor:
        return self.tp.loss(x, self.weight, self.bias, tokens, scale)
