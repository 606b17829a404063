"""Ring attention (Li et al. 2021; Liu et al. 2023) attends across ranks that hold parts of documents.

Each rank keeps its queries. Keys and values come to it from one rank after another, the next on their way
while these are worked on, and the blocks' results merge by their log-sum-exp. Backward fetches them again
and sends their gradients home. Merges and travelling gradients are in at least fp32.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from isoshard.kernels.attention.dispatch import attend, kernel_for, merge
from isoshard.kernels.attention.interface import AttentionBlock, AttentionKernel, WindowSize
from isoshard.kernels.choice import KernelChoice
from isoshard.kernels.dropout import DropoutSite, Mask
from isoshard.kernels.memo import remembered
from isoshard.mesh.axis import Axis, Pending
from isoshard.parallel.context.interface import Heads
from isoshard.parallel.context.partition import RingSpans, TokenSpans
from isoshard.parallel.context.ring_plan import Hop, RingPlan, Visit, plan_ring


@dataclass(frozen=True)
class Ring:
    """Where no document is cut, as on a ring of one rank, this is local attention."""

    axis: Axis
    kernels: KernelChoice

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        ring_spans: RingSpans,
        heads: Heads,
        window_size: WindowSize,
        site: DropoutSite | None,
    ) -> Tensor:
        """q and the result are ``[tokens, heads, d]``, and k and v are ``[tokens, kv_heads, d]``."""
        plan = plan_ring(ring_spans, self.axis.rank, window_size, heads.groups, q.device)
        call = _RingPass(self.axis, self.kernels, plan, ring_spans[self.axis.rank], heads, site)
        if not plan.hops:
            return attend(q, k, v, plan.own, call.mask(), self.kernels)
        return _Ring.apply(q, torch.stack([k, v], dim=1), call)


@dataclass(frozen=True)
class _RingPass:
    """``kv`` is ``[tokens, 2, kv_heads, d]``, so that a token's key and value travel together."""

    axis: Axis
    kernels: KernelChoice
    plan: RingPlan
    token_spans: TokenSpans
    heads: Heads
    site: DropoutSite | None

    def forward(self, q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output, ``[tokens, heads, d]`` like q, and its ``[tokens, heads, 2]`` summary."""
        arrivals = self._arrivals(kv)
        kernel, operands = self._prepared(self.plan.own, q, kv, self.mask(), None)
        out, summary = kernel.forward(operands)
        out = out.to(summary.dtype)
        for hop, keys in arrivals:
            for visit in hop.visits:
                rows, so_far = visit.queries, summary.index_select(0, visit.queries)
                kernel, operands = self._visiting(hop, visit, q, keys, so_far)
                merged, merged_summary = merge(out.index_select(0, rows), so_far, *kernel.forward(operands))
                out.index_copy_(0, rows, merged)
                summary.index_copy_(0, rows, merged_summary)
        return out.to(q.dtype), summary

    def backward(
        self, grad: Tensor, q: Tensor, kv: Tensor, out: Tensor, summary: Tensor
    ) -> tuple[Tensor, Tensor]:
        arrivals, dtype = self._arrivals(kv), summary.dtype
        kernel, operands = self._prepared(self.plan.own, q, kv, self.mask(), summary)
        grad_q, *by_keys = kernel.backward(operands, grad, out, summary, dtype)
        grad_kv = torch.stack(by_keys, dim=1)
        returning: list[tuple[Tensor, Pending]] = []
        for hop, keys in arrivals:
            grad_keys = torch.zeros_like(keys, dtype=dtype)
            for visit in hop.visits:
                rows = visit.queries
                its_grad, its_out, its_summary = (x.index_select(0, rows) for x in (grad, out, summary))
                kernel, operands = self._visiting(hop, visit, q, keys, its_summary)
                by_queries, *by_keys = kernel.backward(operands, its_grad, its_out, its_summary, dtype)
                grad_q.index_add_(0, rows, by_queries)
                grad_keys.index_add_(0, visit.keys, torch.stack(by_keys, dim=1))
            for rows, earlier in returning:
                grad_kv.index_add_(0, rows, earlier.wait())
            returning = [(hop.sent, self._shift(grad_keys, -hop.steps, len(hop.sent)))]
        ((rows, last),) = returning
        return grad_q.to(q.dtype), grad_kv.index_add_(0, rows, last.wait()).to(kv.dtype)

    def mask(self, queries: Tensor | slice = slice(None), key_positions: Tensor | None = None) -> Mask | None:
        if self.site is None:
            return None
        documents, positions = self.token_spans.coordinates(self.axis.device)
        heads = torch.arange(sum(self.heads.groups), device=self.axis.device) + self.heads.first
        rows = documents[queries, None], positions[queries, None], heads
        return self.site.mask(rows, positions if key_positions is None else key_positions)

    def _arrivals(self, kv: Tensor) -> Iterator[tuple[Hop, Tensor]]:
        """Start the first two hops' transfers now. Yield each hop's keys while the next hop's travel."""
        hops = self.plan.hops

        def fetch(hop: Hop) -> Pending:
            return self._shift(kv.index_select(0, hop.sent), hop.steps, len(hop.positions))

        def arrive(in_flight: deque[Pending]) -> Iterator[tuple[Hop, Tensor]]:
            for index, hop in enumerate(hops):
                yield hop, in_flight.popleft().wait()
                in_flight.extend(map(fetch, hops[index + 2 : index + 3]))

        return arrive(deque(map(fetch, hops[:2])))

    def _shift(self, x: Tensor, steps: int, coming: int) -> Pending:
        return self.axis.shift(x, steps, coming) if steps else Pending(x)

    def _visiting(
        self, hop: Hop, visit: Visit, q: Tensor, keys: Tensor, summary: Tensor
    ) -> tuple[AttentionKernel, list[Tensor]]:
        mask = self.mask(visit.queries, hop.positions[visit.keys])
        q, keys = q.index_select(0, visit.queries), keys.index_select(0, visit.keys)
        return self._prepared(visit.block, q, keys, mask, summary)

    def _prepared(
        self, block: AttentionBlock, q: Tensor, kv: Tensor, mask: Mask | None, summary: Tensor | None
    ) -> tuple[AttentionKernel, list[Tensor]]:
        kernel = kernel_for(q, block, mask is not None, self.kernels)
        return kernel, kernel.prepare(q, kv[:, 0], kv[:, 1], mask, summary)


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, kv: Tensor, call: _RingPass) -> Tensor:
        """The tensors have the shapes of ``_RingPass.forward``."""
        ctx.call = call
        out, summary = remembered("attention", lambda: call.forward(q, kv))
        # A q that is a slice of the projections' output would keep all of that alive.
        ctx.save_for_backward(q.contiguous(), kv, out, summary)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.call.backward(grad, *ctx.saved_tensors), None
