"""A model as a list of blocks, and the stages that a pipeline cuts it into."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor, nn

from isoshard.model.blocks.block import Footprint
from isoshard.model.blocks.embedding import Embedding
from isoshard.model.blocks.head import Head
from isoshard.model.blocks.layer import Layer
from isoshard.model.blocks.scoring import ScoringHead
from isoshard.model.network import Cost, Stage, Traits
from isoshard.parallel.parallelism import Parallelism
from isoshard.parallel.sizes import Sizes
from isoshard.parallel.tokens import Tokens


@dataclass(frozen=True)
class Names:
    """This is how a family's files name and store its tensors, besides the names that the blocks give."""

    base: str = "model"  # Files that were saved from the bare model lack this prefix.
    layer: str = "model.layers"
    head: str = "lm_head"  # A file may hold a tied weight under this name too.
    experts: str = "mlp.experts"
    expert_projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")

    # These are patterns of whole names.
    transposed: str = ""  # These matrices are stored as [inputs, outputs].
    derived: str = r".*\.rotary_emb\.inv_freq"  # Old versions of Transformers stored these constants.
    spare: str = ""  # The loss does not use these weights, and an export carries them over as they are.
    dropped: str = ""  # Neither the model nor its export has these weights.
    new: str = ""  # If the files lack these weights, they start from random values.
    old_endings: tuple[tuple[str, str], ...] = ()  # Each is paired with its current form.


@dataclass(frozen=True, kw_only=True)
class Architecture:
    hidden: int
    embedding: Embedding
    layers: tuple[Layer, ...]
    head: Head | ScoringHead
    scoring_head: ScoringHead | None = None  # A family states it unless it is a decoder's usual one.
    max_positions: int
    causal: bool = True  # Otherwise it is a masked language model.
    init_std: float = 0.02
    residual_init_scale: float = 1.0  # This scales ``init_std`` for each product into the residual stream.
    names: Names = Names()

    @property
    def vocabulary(self) -> int:
        return self.embedding.words.vocabulary

    @property
    def token_types(self) -> int:
        return self.embedding.token_types[1] if self.embedding.token_types else 0

    @property
    def label_names(self) -> tuple[str, ...]:
        return self.head.label_names if isinstance(self.head, ScoringHead) else ()

    @property
    def head_modules(self) -> tuple[str, ...]:
        """Name a scoring head's modules that a language model may lack. LoRA trains them in full."""
        if not isinstance(head := self.head, ScoringHead):
            return ()
        return (*(name for name, _ in (head.pooler.outputs if head.pooler else ())), head.name)

    def with_scoring_head(self, label_names: tuple[str, ...], padding_id: int | None) -> "Architecture":
        """Return the model with a scoring head in place of its language-model head."""
        head = self.scoring_head or ScoringHead(norm=self.head.norm)
        return replace(
            self,
            embedding=replace(self.embedding, words=replace(self.embedding.words, is_tied=False)),
            head=replace(head, label_names=label_names, padding_id=padding_id),
            # The top module of the language-model head goes, with all that is under it.
            names=replace(self.names, spare="", dropped=re.escape(self.names.head.split(".")[0]) + r"\..*"),
        )

    @cached_property
    def kinds(self) -> list[int]:
        """Return, for each layer, the index of the first that is equal to it."""
        first: dict[Layer, int] = {}
        return [first.setdefault(layer, index) for index, layer in enumerate(self.layers)]

    def footprints(self, sizes: Sizes) -> dict[int, Footprint]:
        """Return the footprint of each of the ``kinds`` of layer."""
        return {kind: self.layers[kind].footprint(sizes) for kind in set(self.kinds)}

    @cached_property
    def on_one_device(self) -> list[Footprint]:
        """Return the footprints of the embedding, each layer and the head, for one token."""
        sizes = Sizes(self.hidden)
        layers = map(self.footprints(sizes).__getitem__, self.kinds)
        return [self.embedding.footprint(sizes), *layers, self.head.footprint(sizes)]

    @cached_property
    def parameters(self) -> int:
        counted = sum(x.weights.distinct + x.expert_weights.distinct for x in self.on_one_device)
        return round(counted) - self.vocabulary * self.hidden * self.embedding.words.is_tied

    @cached_property
    def traits(self) -> Traits:
        _, *layers, head = self.on_one_device
        return Traits(
            vocabulary=self.vocabulary,
            causal=self.causal,
            cost=Cost.of(layers, head),
            labels=len(self.label_names),
            padding_id=self.head.padding_id if isinstance(self.head, ScoringHead) else None,
            moves_targets=not self.label_names,
            learnt_positions=self.embedding.positions[1] if self.embedding.positions else None,
            routers={self.prefix(index): routing for index, x in enumerate(layers) for routing in x.routers},
            heads=min((count for x in layers for count in x.heads), default=None),
        )

    def prefix(self, layer: int) -> str:
        return f"{self.names.layer}.{layer}."


class BlockStage(Stage):
    """It has consecutive ``layers``, after the embedding if they are the first, before the head if last."""

    def __init__(self, arch: Architecture, parallelism: Parallelism, layers: range) -> None:
        super().__init__(is_first=layers.start == 0, is_last=layers.stop == len(arch.layers))
        self.recompute = parallelism.recompute
        self.embedding = arch.embedding.build(parallelism, "") if self.is_first else None
        self.layers = nn.ModuleList(arch.layers[n].build(parallelism, arch.prefix(n)) for n in layers)
        self.head = arch.head.build(parallelism, "") if self.is_last else None

    def units(self) -> list[nn.Module]:
        return [unit for unit in (self.embedding, *self.layers, self.head) if unit is not None]

    def forward(self, x: Tensor | None, tokens: Tokens) -> Tensor:
        """Map ``[tokens, hidden]``, or in the first stage None, to the same, or in the last to the loss."""
        tokens = replace(tokens, derived={})  # What the layers derive goes when this pass is over.
        x = x if self.embedding is None else self.embedding(tokens)
        assert x is not None
        self.recompute.begin_pass(len(self.layers), x)
        for layer in self.layers:
            x = layer(x, tokens)
        return x if self.head is None else self.head(x, tokens)
