"""A model, a step and a way to spread them: the sizes that the predictions are made of."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from isoshard.kernels.precision import PRECISIONS
from isoshard.mesh.layout import Layout
from isoshard.model.architecture import Architecture
from isoshard.model.cost import head_cost, layer_cost
from isoshard.objectives.examples import MASK_RATE
from isoshard.options import Strategy, option
from isoshard.parallel.context.interface import Heads
from isoshard.parallel.context.partition import TOLERANCE
from isoshard.parallel.tensor.interface import Cut


@dataclass(frozen=True, eq=False)
class Workload:
    """Steps of ``documents`` documents of ``length`` tokens."""

    arch: Architecture
    documents: int
    length: int
    precision: str
    is_training: bool = True
    lora_rank: int | None = None
    is_uneven: bool = False  # the real documents are up to that long, so replicas can be dealt equal shares

    @property
    def tokens(self) -> int:
        return self.documents * self.length

    @cached_property
    def target_share(self) -> float:
        return (self.length - 1 if self.arch.causal else math.ceil(MASK_RATE * self.length)) / self.length

    @cached_property
    def narrow(self) -> int:
        """The bytes of a number that is computed with."""
        return PRECISIONS[self.precision].itemsize

    @cached_property
    def wide(self) -> int:
        return max(4, self.narrow)

    @cached_property
    def expert_share(self) -> float:
        """Of the layers, those that have experts."""
        return len(self.arch.mixture.layers) / self.arch.layers if self.arch.mixture else 0.0

    @cached_property
    def mlp_rows(self) -> float:
        """In the average layer, for each token."""
        return 1 + self.expert_share * (self.arch.mixture.routing.chosen - 1) if self.arch.mixture else 1.0

    @cached_property
    def units(self) -> float:
        """The MLP units that a token meets in the average layer."""
        mixture = self.arch.mixture
        dense = (1 - self.expert_share) * self.arch.mlp
        return dense + (self.expert_share * mixture.units * mixture.routing.chosen if mixture else 0)

    @cached_property
    def head_in_layers(self) -> float:
        layers = sum(layer_cost(self.arch, layer, self.length) for layer in range(self.arch.layers))
        return head_cost(self.arch, self.length) * self.target_share * self.arch.layers / layers


@dataclass(frozen=True, kw_only=True)
class Choice(Strategy):
    """A choice is a layout, and a strategy in which nothing is left open."""

    layout: Layout = option(Layout(), "")
    micro_tokens: int = option(1, "")


class PipelineRank(NamedTuple):
    """One rank of a pipeline."""

    layers: int
    embeds: bool
    predicts: bool
    in_flight: float  # micro-batches whose activations wait at once


class Case:
    """Sizes are those of the busiest rank, unless they say otherwise."""

    def __init__(self, work: Workload, choice: Choice) -> None:
        self.work, self.choice, self.arch, layout = work, choice, work.arch, choice.layout
        arch, self.layout, (self.rows, self.columns) = work.arch, layout, layout.grid
        self.is_grid = layout.tp_rows is not None
        self.copies = 1 if self.is_grid or choice.sequence_parallel else layout.tp  # of hidden activations
        self.replicas = layout.ep * layout.fsdp * layout.dp
        self.context = layout.cp * layout.ulysses
        self.holders = self.replicas * self.context  # of a dense weight
        self.shards = self.holders // layout.dp if choice.shard_weights or layout.fsdp > 1 else 1

        self.documents = math.ceil(work.documents / self.replicas)
        self.micro_batches = math.ceil(self.documents / max(1, choice.micro_tokens // work.length))
        self.micro_documents = math.ceil(self.documents / self.micro_batches)
        self.inner_tokens = self.micro_documents * work.length / (self.context * self.rows)
        self.hidden_values = self.inner_tokens * arch.hidden * self.copies / self.columns

        self.heads, self.kv_heads, self.all_kv_heads, self.traded_kv_heads = _heads(
            arch.heads, arch.kv_heads, self.columns, layout.ulysses
        )
        self.qkv_width = (self.heads + 2 * self.kv_heads) * arch.head_size
        self.units = work.units / self.columns

        # The average layer's weights, in this rank's share of the tensor axis.
        matrices, mixture = (2 + arch.is_gated) * arch.hidden, arch.mixture
        attention = (self.qkv_width + self.heads * arch.head_size) * arch.hidden / self.rows
        self.dense_weights = attention + matrices * (1 - work.expert_share) * arch.mlp / layout.tp
        self.experts = math.ceil(mixture.routing.experts / layout.ep) if mixture else 0
        self.expert_weights = (
            matrices * work.expert_share * self.experts * mixture.units / layout.tp if mixture else 0.0
        )
        self.table_weights = arch.vocabulary * arch.hidden / layout.tp
        # Positions and token types, of which a rank has every row.
        self.position_weights = (
            arch.max_positions * bool(arch.names.positions) + arch.token_types
        ) * arch.hidden
        self.adapter_weights = (work.lora_rank or 0) * (
            (6 + arch.is_gated) * arch.hidden
            + self.qkv_width
            + self.heads * arch.head_size
            + (2 + arch.is_gated) * self.units
        )

    @property
    def cut_documents(self) -> int:
        """Of a micro-batch's, those that the ring does not leave whole."""
        ring = self.layout.cp * self.rows
        whole, spare = divmod(self.micro_documents, ring)
        return spare if (whole + 1) * ring > TOLERANCE * self.micro_documents else 0

    @cached_property
    def stages(self) -> list[PipelineRank]:
        """The first and the last, of which one needs the most time and one the most memory."""
        ranks, layers, chunks = self.layout.pp, self.arch.layers, self.choice.interleave
        if ranks == 1:
            return [PipelineRank(layers, True, True, 1)]
        last = min(
            max(round((layers + self.work.head_in_layers) / ranks - self.work.head_in_layers), 1),
            layers - ranks + 1,
        )
        first = math.ceil((layers - last) / (ranks - 1))
        extra = (ranks - 1) / chunks * (chunks > 1)
        return [
            PipelineRank(first, True, False, min(ranks + extra, self.micro_batches)),
            PipelineRank(last, False, True, min(1 + extra * (chunks - 1), self.micro_batches)),
        ]

    def tables(self, stage: PipelineRank) -> float:
        words = self.table_weights * (max if self.arch.tied else sum)((stage.embeds, stage.predicts))
        return words + self.position_weights * stage.embeds


@lru_cache(maxsize=1024)
def _heads(heads: int, kv_heads: int, columns: int, ulysses: int) -> tuple[int, int, int, int]:
    """The most query and KV heads in a column; all columns' KV heads; and those after Ulysses' trade."""
    whole = Heads(0, (heads // kv_heads,) * kv_heads)
    parts = [whole.part(span)[0] for span in Cut.evenly(heads, columns, 0).spans]
    traded = [part.part(span)[1] for part in parts for span in Cut.evenly(sum(part.groups), ulysses, 0).spans]
    counts = [len(part.groups) for part in parts]
    return sum(parts[0].groups), max(counts), sum(counts), sum(map(len, traded))
