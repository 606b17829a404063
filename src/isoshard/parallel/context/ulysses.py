"""In Ulysses (Jacobs et al. 2023), ranks that split a ring rank's tokens trade them for heads, and back.

Query heads are dealt as evenly as they can be, and a KV head goes to every rank that needs it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from isoshard.kernels.attention.interface import WindowSize
from isoshard.kernels.dropout import DropoutSite
from isoshard.mesh.axis import Axis
from isoshard.mesh.layout import even_sizes
from isoshard.parallel.context.interface import Heads
from isoshard.parallel.context.partition import RingSpans
from isoshard.parallel.context.ring import Ring
from isoshard.parallel.route import Moves, Route
from isoshard.parallel.tensor.interface import Cut


@dataclass(frozen=True)
class Ulysses:
    axis: Axis
    ring: Ring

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
        axis, size = self.axis, q.shape[-1]
        if axis.size == 1:
            return self.ring(q, k, v, ring_spans, heads, window_size, site)
        tokens = even_sizes(len(ring_spans[self.ring.axis.rank]), axis.size)
        queries = Cut.evenly(q.shape[1], axis.size, axis.rank).spans
        parts, keys = zip(*map(heads.part, queries), strict=True)

        outgoing = [
            torch.cat([x.narrow(1, span.start, len(span)) for x, span in ((q, own), (k, kv), (v, kv))], dim=1)
            for own, kv in zip(queries, keys, strict=True)
        ]
        counts = [len(queries[axis.rank]), len(keys[axis.rank]), len(keys[axis.rank])]
        sent = [x.shape[:2].numel() for x in outgoing]
        received = [n * sum(counts) for n in tokens]
        arrived = Route(axis, Moves(sent, received)).apply(torch.cat([x.flatten(0, 1) for x in outgoing]))
        q, k, v = arrived.view(sum(tokens), sum(counts), size).split(counts, dim=1)

        out = self.ring(q, k, v, ring_spans, parts[axis.rank], window_size, site)

        sent = [n * counts[0] for n in tokens]
        received = [tokens[axis.rank] * len(own) for own in queries]
        returned = Route(axis, Moves(sent, received)).apply(out.flatten(0, 1)).split(received)
        shapes = ((tokens[axis.rank], len(own), size) for own in queries)
        return torch.cat([x.view(shape) for x, shape in zip(returned, shapes, strict=True)], dim=1)
