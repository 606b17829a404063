"""The embedding, cut by vocabulary: each rank looks up the ids in its span, and has zeros for the rest."""

from typing import Any

import torch
from torch import Tensor

from isoshard.parallel.tensor.vocabulary import Exchange, in_chunks, own_ids
from isoshard.parallel.tokens import Tokens
from isoshard.parallel.weights import Weight


def embed(tokens: Tokens, table: Weight, frozen_id: int | None, exchange: Exchange) -> Tensor:
    return _Embed.apply(table.value, table, tokens, frozen_id, exchange)


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, value: Tensor, table: Weight, tokens: Tokens, frozen_id: int | None, exchange: Exchange
    ) -> Tensor:
        ctx.table, ctx.exchange, ctx.chunks = table, exchange, []
        own, panels = own_ids(table, exchange.axis).own, []
        rows_or_zeros = value if own else value.new_zeros(1, value.shape[1])
        for ids, sizes in in_chunks(tokens.ids, tokens.sizes, exchange.panels):
            rows = (ids - own.start).clamp_(0, len(rows_or_zeros) - 1)
            elsewhere = rows + own.start != ids
            ctx.chunks.append(
                (rows, elsewhere if frozen_id is None else elsewhere | (ids == frozen_id), sizes)
            )
            term = rows_or_zeros.index_select(0, rows).masked_fill_(elsewhere[:, None], 0)
            panels.append(exchange.leave(term, sizes).wait())
        return panels[0] if len(panels) == 1 else torch.cat(panels)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        if ctx.table.is_frozen:
            return (None,) * 5
        for panel, (rows, skipped, sizes) in zip(grad.tensor_split(len(ctx.chunks)), ctx.chunks, strict=True):
            whole = ctx.exchange.enter(panel, sizes).wait()
            ctx.table.add_rows(rows, whole.masked_fill(skipped[:, None], 0), is_last=len(ctx.chunks) == 1)
        return (None,) * 5
