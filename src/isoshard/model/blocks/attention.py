"""Multi-head attention, with grouped queries (GQA), a sliding window, QK-norm and rotary positions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from torch import Tensor, nn

from isoshard.kernels.attention.interface import WindowSize
from isoshard.kernels.attention.tiles import KEPT_KEYS
from isoshard.kernels.rotary import Rotation
from isoshard.model.blocks.block import Block, ByAxis, Footprint, build_optional
from isoshard.model.blocks.norm import Norm
from isoshard.model.blocks.projection import Projection, Units, column_parallel, row_parallel
from isoshard.parallel.context.interface import Heads
from isoshard.parallel.context.partition import attention_work
from isoshard.parallel.parallelism import Parallelism
from isoshard.parallel.sizes import Sizes
from isoshard.parallel.tensor.interface import Cut
from isoshard.parallel.tokens import Tokens

# It takes q and k, ``[tokens, heads, d]``, and the tokens' positions, and returns q and k.
Prepare = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Rotary(NamedTuple):
    frequencies: tuple[float, ...]
    scale: float  # The cosines and sines are multiplied by this.


@dataclass(frozen=True, kw_only=True)
class Attention(Block):
    """Of ``names``, which are the query, key, value and output projections', those alike are stacked."""

    heads: int
    kv_heads: int
    head_size: int
    window_size: WindowSize
    names: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj")
    qkv_bias: bool = False
    out_bias: bool = False
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    rotary: Rotary | None = None
    prepare: Prepare | None = None
    query_scale: float = 1.0  # This is besides the usual one over the root of the head size.
    dropout: float = 0.0
    dropout_site: str = "attention"

    @cached_property
    def qkv(self) -> Projection:
        keys = Units(self.kv_heads, self.head_size, self.heads // self.kv_heads)
        outputs = zip(self.names[:3], (Units(self.heads, self.head_size), keys, keys), strict=True)
        return column_parallel(*outputs, bias=self.qkv_bias)

    @cached_property
    def out(self) -> Projection:
        return row_parallel(self.names[3], Units(self.heads, self.head_size), self.out_bias)

    def build(self, parallelism: Parallelism, prefix: str) -> nn.Module:
        return _Attention(self, parallelism, prefix)

    def parts(self) -> list[Block | None]:
        return [self.qkv, self.query_norm, self.key_norm, self.out]

    def footprint(self, sizes: Sizes) -> Footprint:
        tokens, length, size = sizes.tokens, sizes.length, self.head_size
        heads, kv_heads, traded_kv_heads = _head_counts(
            self.heads, self.kv_heads, sizes.columns, sizes.ulysses
        )
        qkv, out = tokens * (heads + 2 * kv_heads) * size, tokens * heads * size
        widening, is_causal = sizes.sum_bytes / sizes.compute_bytes, self.window_size.right == 0

        keys = attention_work(length, self.window_size) / length + min(
            64, length / 4
        )  # Diagonal tiles waste some.
        pairs = tokens * math.ceil(heads / sizes.ulysses) * sizes.ulysses * keys
        result = out + tokens * heads * 2 * widening
        kept = result + qkv + bool(self.query_norm) * (qkv - tokens * kv_heads * size)
        keeps_weights = sizes.recompute == "none" and not sizes.is_gpu and not sizes.cut_documents
        if keeps_weights and (is_causal or length <= KEPT_KEYS):
            kept += tokens / length * heads * min(length, KEPT_KEYS) ** 2 * (0.625 if is_causal else 1)
        # Under a causal mask, half of the ring's ranks need only the earlier of another's two spans.
        seen = 1 if self.window_size.left is None else min(1, 2 * (self.window_size.left + 1) / length)
        return super().footprint(sizes) + Footprint(
            per_pair=((self.window_size, 2 * self.heads * size),),
            attention_flops=pairs * 4 * size * (1 + sizes.is_training * (2.5 + (sizes.recompute == "full"))),
            touched=20 * qkv + 8 * pairs * bool(self.dropout),
            launches=0.5,
            kept=kept,
            kept_by_most=result,
            working_bytes=(qkv + out) * (2 + sizes.replays + widening) * sizes.compute_bytes,
            sent=ByAxis(
                ulysses=sizes.all_to_all_bytes(2 * (self.heads + traded_kv_heads) * size, sizes.ulysses),
                cp=sizes.ring_bytes(2 * traded_kv_heads * size) * seen * (0.75 if is_causal else 1),
            ),
            collectives=ByAxis(ulysses=4, cp=3),
            heads=(self.heads,),
        )


class _Attention(nn.Module):
    def __init__(self, block: Attention, parallelism: Parallelism, prefix: str) -> None:
        super().__init__()
        self.block, self.parallelism, self.site = block, parallelism, prefix + block.dropout_site
        columns = parallelism.tp.columns
        self.heads = _by_column(block.heads, block.kv_heads, columns.size)[columns.rank]
        self.qkv, self.query_norm, self.key_norm, self.out = (
            build_optional(part, parallelism, prefix) for part in block.parts()
        )

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        """Map ``[tokens, hidden]`` to the same, through q, k and v of ``[tokens, this rank's heads, d]``."""
        block = self.block
        q, k, v = self.heads.split(self.qkv(x, tokens), block.head_size)
        q, k = self.query_norm(q), self.key_norm(k)
        if block.rotary:
            if block.rotary not in tokens.derived:
                kernels = self.parallelism.kernels
                tokens.derived[block.rotary] = Rotation(tokens.positions, *block.rotary, v.dtype, kernels)
            q, k = map(tokens.derived[block.rotary], (q, k))
        if block.prepare:
            q, k = (part.to(v.dtype) for part in block.prepare(q, k, tokens.positions))
        q = q if block.query_scale == 1 else q * block.query_scale
        dropout = tokens.site(self.site, block.dropout)
        mixed = self.parallelism.attend(q, k, v, tokens.ring_spans, self.heads, block.window_size, dropout)
        return self.out(mixed.flatten(1), tokens)


def _by_column(heads: int, kv_heads: int, columns: int) -> list[Heads]:
    whole = Heads(0, (heads // kv_heads,) * kv_heads)
    return [whole.part(span)[0] for span in Cut.evenly(heads, columns, 0).spans]


@lru_cache(maxsize=1024)
def _head_counts(heads: int, kv_heads: int, columns: int, ulysses: int) -> tuple[int, int, int]:
    """Count the most query and KV heads in a column, and all ranks' KV heads after Ulysses' trade."""
    parts = _by_column(heads, kv_heads, columns)
    traded = [part.part(span)[1] for part in parts for span in Cut.evenly(sum(part.groups), ulysses, 0).spans]
    return sum(parts[0].groups), max(len(part.groups) for part in parts), sum(map(len, traded))
