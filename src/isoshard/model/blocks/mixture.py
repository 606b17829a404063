"""A mixture of experts (MoE), with top-k routing and no token dropped."""

import math
from dataclasses import dataclass, replace

from torch import Tensor, nn

from isoshard.model.blocks.block import Block, ByAxis, Footprint, WeightCount
from isoshard.model.blocks.mlp import MLP, FeedForward
from isoshard.model.blocks.projection import Projection, vector
from isoshard.parallel.expert.experts import Router, Routing
from isoshard.parallel.parallelism import Parallelism
from isoshard.parallel.sizes import Sizes
from isoshard.parallel.tokens import Tokens


@dataclass(frozen=True)
class MixtureOfExperts(Block):
    """An expert's weights are named by ``experts_name``, its number, and the names of ``expert``."""

    routing: Routing
    expert: MLP
    router_name: str = "mlp.gate"
    experts_name: str = "mlp.experts"

    def build(self, parallelism: Parallelism, prefix: str) -> nn.Module:
        return _MixtureOfExperts(self, parallelism, prefix)

    def stacked(self, part: Projection, experts: range) -> Projection:
        """Return a projection of several experts as one, for a grouped product."""
        outputs = [
            (f"{self.experts_name}.{n}.{name}", units) for n in experts for name, units in part.outputs
        ]
        return replace(part, outputs=tuple(outputs), is_plain=True, scope="expert")

    def footprint(self, sizes: Sizes) -> Footprint:
        chosen, held = self.routing.chosen, math.ceil(self.routing.experts / sizes.ep)
        # Combining the experts' outputs needs them in backward, so their last product is replayed too.
        one = self.expert.footprint(sizes.scaled(chosen / held)._replace(ends_layer=False))
        # Rows are padded, narrow experts are slow, and under ep all wait for the rank with popular ones.
        narrowness = (400 if sizes.is_gpu else 60) * sizes.columns / self.expert.units
        slowdown = (1.1 if sizes.ep == 1 else 1.3) + narrowness
        whole_rows = sizes.tokens * sizes.hidden * (not sizes.is_grid)
        all_held = one * held
        return replace(
            all_held,
            weights=vector(sizes) * self.routing.experts,
            expert_weights=all_held.weights,
            adapter_weights=WeightCount(),
            per_token=one.per_token * chosen,
            product_flops=all_held.product_flops * slowdown,
            touched=all_held.touched + 60 * sizes.hidden_values * (chosen - 1) + 24 * whole_rows * chosen,
            launches=1.5,
            kept=all_held.kept + 2 * sizes.hidden_values * (chosen + 1),
            working_bytes=all_held.working_bytes + whole_rows * (6 * chosen - 2) * sizes.compute_bytes,
            sent=all_held.sent
            + ByAxis(ep=sizes.all_to_all_bytes(2 * chosen * sizes.hidden * sizes.copies, sizes.ep)),
            collectives=one.collectives + ByAxis(ep=5),
            routers=(self.routing,),
        )


class _MixtureOfExperts(nn.Module):
    def __init__(self, block: MixtureOfExperts, parallelism: Parallelism, prefix: str) -> None:
        super().__init__()
        self.expert_parallel, self.count = parallelism.experts, block.routing.experts
        self.router = Router(
            parallelism.experts, prefix, block.router_name, parallelism.hidden, block.routing
        )
        own = parallelism.experts.cut(self.count).own
        up, down = (block.stacked(part, own) for part in block.expert.parts())
        self.experts = FeedForward(up, down, block.expert.activation, parallelism, prefix)

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        """Map ``[tokens, hidden]`` to the same. Each token's choices and gates are ``[tokens, chosen]``."""
        choices, gates = self.router(x, tokens)
        routed = self.expert_parallel.route(choices, self.count)
        return routed.combine(self.experts(routed.dispatch(x), replace(tokens, rows=routed.rows)), gates)
