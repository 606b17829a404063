"""Layers for any tensor layout. A ``name`` is a stored tensor's, less ``.weight`` or ``.bias``."""

from collections.abc import Mapping

from torch import Tensor, nn

from isoshard.kernels.norm import rms_norm
from isoshard.parallel.tensor import Cut, Hidden, TensorLayout, Whole
from isoshard.parallel.tokens import Tokens
from isoshard.parallel.weights import Weight


class Embedding(nn.Module):
    def __init__(self, layout: TensorLayout, name: str, vocabulary: int, hidden: int, frozen_id: int | None):
        super().__init__()
        self.layout, self.vocabulary, self.frozen_id = layout, layout.cut(vocabulary), frozen_id
        self.weight = layout.weight({f"{name}.weight": (self.vocabulary, Hidden(hidden))}, "normal")

    def forward(self, tokens: Tokens) -> Tensor:
        return self.layout.embed(tokens, self.weight, self.vocabulary, self.frozen_id)


class InProjection(nn.Module):
    """Hidden to inner: several projections of one input, as one product."""

    def __init__(self, layout: TensorLayout, outputs: Mapping[str, Cut], hidden: int, bias: bool) -> None:
        super().__init__()
        self.layout = layout
        matrices = {f"{name}.weight": (cut, Hidden(hidden)) for name, cut in outputs.items()}
        biases = {f"{name}.bias": (cut,) for name, cut in outputs.items()}
        self.weight = layout.weight(matrices, "normal")
        self.bias = layout.weight(biases, "zeros") if bias else None

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        return _biased(self.layout.project_in(x, self.weight, tokens), self.bias)


class OutProjection(nn.Module):
    """Inner to hidden."""

    def __init__(self, layout: TensorLayout, name: str, inner: Cut, hidden: int, bias: bool) -> None:
        super().__init__()
        self.layout = layout
        self.weight = layout.weight({f"{name}.weight": (Hidden(hidden), inner)}, "normal")
        self.bias = layout.weight({f"{name}.bias": (Hidden(hidden),)}, "zeros") if bias else None

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        return _biased(self.layout.project_out(x, self.weight, tokens), self.bias)


class RMSNorm(nn.Module):
    """Over the residual stream (``Hidden``) or over the features of each head (``Whole``)."""

    def __init__(self, layout: TensorLayout, name: str, features: Hidden | Whole, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = layout.weight({f"{name}.weight": (features,)}, "ones"), eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight(), self.eps)


class Head(nn.Module):
    """Hidden to loss. With ``tied``, that weight serves in place of its own."""

    def __init__(self, layout: TensorLayout, name: str, vocabulary: int, hidden: int, tied: Weight | None):
        super().__init__()
        self.layout, self.vocabulary = layout, layout.cut(vocabulary)
        self.weight = tied or layout.weight({f"{name}.weight": (self.vocabulary, Hidden(hidden))}, "normal")

    def forward(self, x: Tensor, tokens: Tokens, scale: float) -> Tensor:
        return self.layout.loss(x, self.weight, self.vocabulary, tokens, scale)


def _biased(x: Tensor, bias: Weight | None) -> Tensor:
    return x if bias is None else x + bias()
