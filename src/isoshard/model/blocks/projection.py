"""Linear projections: column-parallel out of the residual stream, and row-parallel back into it."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from isoshard.model.blocks.block import Block, ByAxis, Footprint, WeightCount
from isoshard.parallel.parallelism import Parallelism
from isoshard.parallel.sizes import Sizes
from isoshard.parallel.tensor.interface import Cut, Hidden
from isoshard.parallel.tensor.layers import Linear
from isoshard.parallel.weights import Fill, Scope


class Units(NamedTuple):
    """An inner dimension has ``number`` units, such as heads, which tensor ranks split between them.

    Under GQA a KV head serves ``group`` query heads, and lies on every rank that has one of those.
    """

    number: int
    width: int = 1
    group: int = 1

    @lru_cache(maxsize=1024)  # noqa: B019 (the instances are plain values)
    def cut(self, ranks: int, rank: int = 0) -> Cut:
        served = Cut.evenly(self.number * self.group, ranks, rank).spans
        spans = (range(span.start // self.group, -(-span.stop // self.group)) for span in served)
        return Cut(tuple(spans), rank).times(self.width)


@dataclass(frozen=True)
class Projection(Block):
    """Several named outputs of one input are one product. A dimension of None is the residual stream's."""

    inputs: Units | None
    outputs: tuple[tuple[str, Units | None], ...]
    bias: bool = False
    is_plain: bool = False  # Then it gets neither a LoRA adapter nor fp8.
    scope: Scope = "layer"

    is_token_wise = True

    def build(self, parallelism: Parallelism, prefix: str) -> Linear:
        def dimension(units: Units | None) -> Hidden | Cut:
            columns = parallelism.tp.columns
            return parallelism.hidden if units is None else units.cut(columns.size, columns.rank)

        outputs = [(prefix + name, dimension(units)) for name, units in self.outputs]
        fill: Fill = "normal" if self.inputs is None else "residual"
        lora, is_fp8 = (None, False) if self.is_plain else (parallelism.lora, parallelism.is_fp8)
        tp, inputs = parallelism.tp, dimension(self.inputs)
        return Linear(tp, inputs, outputs, self.bias, fill, self.scope, lora, is_fp8)

    def footprint(self, sizes: Sizes) -> Footprint:
        is_inward, is_outward = self.outputs[0][1] is not None, self.inputs is not None
        inputs = _features(self.inputs, sizes, is_split=False)
        outputs = sum(
            (_features(units, sizes, sizes.is_grid and not is_outward) for _, units in self.outputs),
            WeightCount(),
        )
        # The mean rank's features, times the columns, give what all the ranks hold.
        matrix = WeightCount(
            inputs.held * outputs.held / sizes.rows,
            inputs.copies * outputs.copies / sizes.columns,
            inputs.distinct * outputs.distinct,
        )
        lora_rank = 0 if self.is_plain else sizes.lora_rank
        adapted = inputs * len(dict(self.outputs)) + outputs
        if sizes.is_grid:
            sent = sizes.summa_bytes(inputs.copies if is_outward else sizes.hidden, matrix.copies)
        else:
            sent = sizes.megatron_bytes(is_inward) * (is_inward or is_outward)
        # A product with few rows, or few columns, waits for its weights.
        half_speed = 256 if sizes.is_gpu else 40
        thinness = 1 + half_speed / sizes.tokens + half_speed / 2 / max(inputs.held, outputs.held)
        return Footprint(
            weights=matrix + vector(sizes, self.outputs[0][1] and outputs) * self.bias,
            adapter_weights=vector(sizes, adapted) * lora_rank,
            per_token=matrix.distinct,
            product_flops=2 * sizes.tokens * inputs.held * outputs.held * thinness * sizes.product_passes,
            sent=ByAxis(tp=sent),
            collectives=ByAxis(tp=7.5 if sizes.is_grid else 2.5),
        )


def column_parallel(*outputs: tuple[str, Units], bias: bool = False) -> Projection:
    return Projection(None, outputs, bias)


def row_parallel(name: str, inputs: Units, bias: bool = False) -> Projection:
    return Projection(inputs, ((name, None),), bias)


def vector(sizes: Sizes, features: WeightCount | None = None) -> WeightCount:
    """Count a weight for each of ``features``, or of the residual stream. Each row of a grid has a copy."""
    features = features or _features(None, sizes, sizes.is_grid)
    return WeightCount(features.held, features.copies * sizes.rows, features.distinct)


def _features(units: Units | None, sizes: Sizes, is_split: bool) -> WeightCount:
    """Count a dimension's features on the widest column of the tensor axis, on all columns, and in all."""
    if units is None and not is_split:
        return WeightCount(sizes.hidden, sizes.hidden * sizes.columns, sizes.hidden)
    cut = (units or Units(sizes.hidden)).cut(sizes.columns)
    return WeightCount(max(map(len, cut.spans)), sum(map(len, cut.spans)), cut.total)
