"""The vocabulary-parallel embedding: each rank looks up the ids in its span, and has zeros for the rest."""

from typing import Any

import torch
from torch import Tensor

from isoshard.kernels.gemm.linear import Products
from isoshard.parallel.tensor.vocabulary import VocabularyTable, in_chunks
from isoshard.parallel.tokens import Tokens


def embed(tokens: Tokens, table: VocabularyTable, padding_id: int | None) -> Tensor:
    """Return this rank's ``[tokens, hidden]``. The row ``padding_id`` gets no gradient from here."""
    return _Embed.apply(table.weight.value, table, tokens, padding_id)


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, _: Tensor, table: VocabularyTable, tokens: Tokens, padding_id: int | None
    ) -> Tensor:
        """Map the ids of all holders to this rank's ``[tokens, hidden]``."""
        ctx.table, ctx.chunks = table, []
        own, value, panels = table.ids.own, table.value(), []
        rows_or_zeros = value if own else value.new_zeros(1, value.shape[1])
        for ids, sizes in in_chunks(tokens.ids, tokens.sizes, table.exchange.panels):
            rows = (ids - own.start).clamp_(0, len(rows_or_zeros) - 1)
            elsewhere = rows + own.start != ids
            skipped = elsewhere if padding_id is None else elsewhere | (ids == padding_id)
            ctx.chunks.append((rows, skipped, sizes))
            term = rows_or_zeros.index_select(0, rows).masked_fill_(elsewhere[:, None], 0)
            panels.append(table.exchange.leave(term, sizes).wait())
        return panels[0] if len(panels) == 1 else torch.cat(panels)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        table = ctx.table
        if table.trained.is_frozen:
            return (None,) * 4
        for panel, (rows, skipped, sizes) in zip(grad.tensor_split(len(ctx.chunks)), ctx.chunks, strict=True):
            whole = table.exchange.enter(panel, sizes).wait().masked_fill(skipped[:, None], 0)
            if table.trained_tokens:
                own = table.ids.own
                uses = [rows == (token - own.start if token in own else -1) for token in table.trained_tokens]
                table.trained.add_product(torch.stack(uses, dim=1).to(whole), whole, Products(table.kernels))
            else:
                table.trained.add_rows(rows, whole, is_last=len(ctx.chunks) == 1)
        return (None,) * 4
