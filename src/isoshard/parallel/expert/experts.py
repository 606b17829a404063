"""Expert parallelism: choosing experts, and taking every token to its experts' ranks and back."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from isoshard import collectives
from isoshard.kernels.gemm.grouped import Grouped
from isoshard.kernels.memo import remembered
from isoshard.kernels.precision import wide
from isoshard.mesh.axis import Axis
from isoshard.parallel.route import Moves, Permutation, Route
from isoshard.parallel.tensor.interface import Cut, Hidden, TensorParallel, Whole
from isoshard.parallel.tokens import Rows, Tokens


class Routing(NamedTuple):
    experts: int
    chosen: int  # This is the k of top-k.
    renormalise: bool  # Then the chosen experts' gates add up to 1.
    balancing: float  # This is the balancing loss's coefficient.
    layers: int  # The balancing loss is the mean over this many layers.


class Dispatch(NamedTuple):
    """``rows`` describes what ``dispatch`` gives, for the experts' products."""

    route: Route
    rows: Rows
    chosen: int

    def dispatch(self, x: Tensor) -> Tensor:
        return self.route.apply(x.expand(self.chosen, -1, -1).flatten(0, 1))

    def combine(self, y: Tensor, gates: Tensor) -> Tensor:
        answers = self.route.restore(y).unflatten(0, gates.t().shape)
        return (answers * gates.t().to(y.dtype).contiguous()[..., None]).sum(dim=0)


@dataclass(frozen=True)
class ExpertParallel:
    """Experts lie evenly on ``axis``. The ranks of ``context`` hold other parts of this rank's documents."""

    axis: Axis
    context: Axis
    tp: TensorParallel

    def cut(self, experts: int) -> Cut:
        return Cut.evenly(experts, self.axis.size, self.axis.rank)

    def route(self, choices: Tensor, experts: int) -> Dispatch:
        axis, joined, cut = self.axis, self.tp.sequence, self.cut(experts)

        def count() -> tuple[Tensor]:
            mine = _histogram(choices.flatten(), experts)[None]
            along_axis = axis.gather(mine, [1] * axis.size).wait()[None]
            # This is the layer's one wait.
            return (joined.gather(along_axis, [1] * joined.size).wait().cpu(),)

        counts = remembered("routing", count)[0].numpy()
        arriving = counts[:, :, cut.own.start : cut.own.stop]
        sent = np.add.reduceat(counts[joined.rank, axis.rank], [span.start for span in cut.spans])
        moves = Moves(sent.tolist(), arriving[joined.rank].sum(axis=1).tolist())
        products = Grouped(arriving.reshape(-1, len(cut.own)), choices.device, self.tp.kernels)
        rows = Rows(arriving.sum(axis=(1, 2)).tolist(), products)
        return Dispatch(
            Route(axis, moves, Permutation.sorting(choices.t().flatten())), rows, choices.shape[1]
        )


class Router(nn.Module):
    """It gives each token's experts and their gates, and adds the balancing loss's gradient in backward.

    That loss is Switch Transformer's (Fedus et al. 2021), but taken for each document, since a step's
    counts are not known at its first backward. It is the mean over the layers and the step's tokens of
    ``experts * sum(f * p)``, where p is a token's probabilities and f its document's choices per token.
    """

    def __init__(self, ep: ExpertParallel, prefix: str, name: str, hidden: Hidden, routing: Routing) -> None:
        super().__init__()
        self.ep, self.prefix, self.routing = ep, prefix, routing
        self.weight = ep.tp.weight([(f"{prefix}{name}.weight", (Whole(routing.experts), hidden))], "normal")

    def forward(self, x: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """Map ``[tokens, hidden]`` to the chosen experts and their gates, each ``[tokens, chosen]``."""
        routing, tp, exact = self.routing, self.ep.tp, wide(x.dtype)
        probabilities = collectives.all_reduce(
            x.to(exact) @ self.weight().to(exact).t(), tp.features
        ).softmax(1)
        (choices,) = remembered("routing", lambda: (probabilities.detach().topk(routing.chosen).indices,))
        loss = probabilities.new_zeros(())
        if routing.balancing and tokens.step_key is not None:
            slopes = self._slopes(choices, tokens).to(exact)
            loss = (probabilities.detach() * slopes).sum()
            probabilities = _AddGradient.apply(probabilities, slopes * routing.balancing)
        if tp.features.rank == tp.copies.rank == 0:  # The others have the same tokens.
            tokens.tallies[self.prefix] = torch.cat(
                [loss[None].double(), _histogram(choices.flatten(), routing.experts)]
            )
        gates = probabilities.gather(1, choices)
        if routing.renormalise:
            gates = gates / gates.sum(dim=1, keepdim=True)
        return choices, collectives.copy(gates, tp.features)

    def _slopes(self, choices: Tensor, tokens: Tokens) -> Tensor:
        """Return the balancing loss's derivatives by the probabilities."""
        experts = self.routing.experts
        documents, _ = tokens.held.coordinates(choices.device)
        rows = torch.searchsorted(tokens.documents, documents)
        counts = _histogram((rows[:, None] * experts + choices).flatten(), len(tokens.documents) * experts)
        for axis in (self.ep.tp.holders, self.ep.context):
            counts = axis.sum(counts).wait()
        counts = counts.view(-1, experts).double()
        weight = self.routing.chosen * experts / (self.routing.layers * tokens.step_tokens)
        return (counts * weight / counts.sum(dim=1, keepdim=True))[rows]


class _AddGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gradient: Tensor) -> Tensor:
        """Return ``x``, of any shape, and add ``gradient`` to its gradient."""
        ctx.save_for_backward(gradient)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad + ctx.saved_tensors[0], None


def _histogram(values: Tensor, bins: int) -> Tensor:
    """Count as ``bincount`` does, but without waiting for the device."""
    return values.new_zeros(bins).index_add_(0, values, torch.ones_like(values))
