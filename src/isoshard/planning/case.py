"""A model, a step and a way to spread them, summed from what the model's blocks say of themselves."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from operator import add
from typing import NamedTuple

from isoshard.kernels.precision import PRECISIONS
from isoshard.mesh.layout import Layout
from isoshard.model.architecture import Architecture
from isoshard.model.blocks.block import Footprint, WeightCount
from isoshard.options import Strategy, option
from isoshard.parallel.context.partition import TOLERANCE
from isoshard.parallel.pipeline.schedule import in_flight
from isoshard.parallel.sizes import Sizes
from isoshard.planning.placement import DataSummary, stage_layers

_EMBEDDING, _HEAD = -1, -2  # These are kinds of unit, beside ``Architecture.kinds``.


@dataclass(frozen=True, eq=False)
class Workload:
    """Each step has ``documents`` documents of ``length`` tokens."""

    arch: Architecture
    documents: int
    length: int
    precision: str
    is_training: bool = True
    lora_rank: int | None = None
    data: DataSummary | None = None  # If given, the real documents are only up to that long.
    teacher: Architecture | None = None
    row_documents: int = 1  # A row's documents, such as a pair's, share a replica and a micro-batch.

    @property
    def rows(self) -> int:
        return math.ceil(self.documents / self.row_documents)

    @cached_property
    def of_teacher(self) -> "Workload | None":
        """Return the teacher's work, which is a forward pass over the same micro-batches."""
        if self.teacher is None:
            return None
        return replace(self, arch=self.teacher, teacher=None, is_training=False, lora_rank=None)

    @property
    def tokens(self) -> int:
        return self.documents * self.length

    @cached_property
    def longest(self) -> DataSummary:
        return DataSummary.of_text(self.length, self.arch)

    @lru_cache(maxsize=64)  # noqa: B019 (a command has only a few workloads)
    def stages(self, ranks: int, interleave: int) -> list[range]:
        return stage_layers(self.arch, self.data or self.longest, ranks, interleave)

    @lru_cache(maxsize=64)  # noqa: B019
    def alike_ranks(self, ranks: int, interleave: int) -> dict[tuple[int, ...], list[int]]:
        """Group a pipeline's ranks by the kinds of unit that they have."""
        groups = defaultdict(list)
        for rank in range(ranks):
            own = [self.arch.kinds[n] for stage in self.stages(ranks, interleave)[rank::ranks] for n in stage]
            groups[(*sorted(own), *[_EMBEDDING] * (rank == 0), *[_HEAD] * (rank == ranks - 1))].append(rank)
        return groups

    @lru_cache(maxsize=4096)  # noqa: B019
    def footprints(self, sizes: Sizes) -> dict[int, Footprint]:
        outside = sizes._replace(recompute="none")
        head = self.arch.head.footprint(outside.scaled(self.longest.target_fraction))
        return self.arch.footprints(sizes) | {_EMBEDDING: self.arch.embedding.footprint(outside), _HEAD: head}


@dataclass(frozen=True, kw_only=True)
class Choice(Strategy):
    """A choice is a layout, and a strategy in which nothing is left open."""

    layout: Layout = option(Layout(), "")
    micro_tokens: int = option(1, "")


class PipelineRank(NamedTuple):
    """This is the work of one rank of the ``pp`` axis, and of those that are like it."""

    alike: int
    layers: Footprint  # This is their sum.
    ends: Footprint  # This is the sum of the embedding and the head, if it has them.
    units: list[Footprint]  # It has one for each kind of layer, and one for each of its ends.
    layer_count: int
    has_head: bool
    in_flight: float  # This many micro-batches' activations wait at once.


class Case:
    """Its sizes are those of the busiest rank, unless they say otherwise."""

    def __init__(self, work: Workload, choice: Choice, is_gpu: bool) -> None:
        self.work, self.choice, self.layout = work, choice, (layout := choice.layout)
        self.replicas, context = layout.ep * layout.fsdp * layout.dp, layout.cp * layout.ulysses
        self.holders = self.replicas * context  # This many hold each dense weight.
        self.shards = self.holders // layout.dp if choice.shard_weights or layout.fsdp > 1 else 1

        self.teacher = work.of_teacher and Case(work.of_teacher, choice, is_gpu)

        dealt, together = math.ceil(work.rows / self.replicas), work.row_documents
        self.documents = dealt * together
        self.micro_batches = math.ceil(dealt / max(1, choice.micro_tokens // (work.length * together)))
        self.micro_documents = math.ceil(dealt / self.micro_batches) * together
        (rows, columns), is_grid, size = (
            layout.grid,
            layout.tp_rows is not None,
            PRECISIONS[work.precision].itemsize,
        )
        ring = layout.cp * rows
        whole, spare = divmod(self.micro_documents, ring)
        is_cut = (whole + 1) * ring > TOLERANCE * self.micro_documents
        self.sizes = Sizes(
            hidden=work.arch.hidden,
            tokens=self.micro_documents * work.length / (context * rows),
            step_tokens=work.tokens,
            length=work.length,
            micro_batches=self.micro_batches * self.holders * is_grid,
            rows=rows,
            columns=columns,
            is_grid=is_grid,
            copies=1 if is_grid or choice.sequence_parallel else layout.tp,
            ulysses=layout.ulysses,
            ring=ring,
            cut_documents=is_cut * spare / self.micro_documents,
            ep=layout.ep,
            compute_bytes=size,
            sum_bytes=max(4, size),
            is_gpu=is_gpu,
            is_training=work.is_training,
            lora_rank=work.lora_rank or 0,
            recompute=choice.recompute_mode,
            offload=choice.offload,
        )

    @cached_property
    def ranks(self) -> list[PipelineRank]:
        """Return the work of each rank of the pipeline, as the trainer places and schedules it."""
        shape, by_kind, found = (self.layout.pp, self.choice.interleave), self.work.footprints(self.sizes), []
        chunks = len(self.work.stages(*shape)) // self.layout.pp
        for kinds, ranks in self.work.alike_ranks(*shape).items():
            counts = Counter(kind for kind in kinds if kind >= 0)
            layers = reduce(add, (by_kind[kind] * count for kind, count in counts.items()))
            is_table_shared = self.layout.pp == 1 and self.work.arch.embedding.words.is_tied
            ends = sum((by_kind[x] for x in kinds if x < 0), Footprint(weights=self.table * -is_table_shared))
            units = [by_kind[kind] for kind in set(kinds)]
            waiting = in_flight(ranks[0], self.layout.pp, chunks, self.micro_batches) / chunks
            most = min(waiting, self.micro_batches)
            found.append(PipelineRank(len(ranks), layers, ends, units, counts.total(), _HEAD in kinds, most))
        return found

    @cached_property
    def table(self) -> WeightCount:
        """Count the weights of the embedding's table, or of the head's."""
        return self.work.arch.embedding.words.footprint(self.sizes).weights

    def trained(self, rank: PipelineRank) -> tuple[WeightCount, WeightCount]:
        """Count a rank's trained weights: those that all holders have, and the experts'."""
        if self.work.lora_rank:
            return rank.layers.adapter_weights + rank.ends.adapter_weights, WeightCount()
        return rank.layers.weights + rank.ends.weights, rank.layers.expert_weights

    def owned(self, rank: PipelineRank) -> float:
        """Count the trained weights whose masters a rank owns. Experts have fewer holders than the rest."""
        dense, experts = self.trained(rank)
        return (dense.held + experts.held * self.layout.ep) / self.holders
