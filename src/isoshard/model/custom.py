"""A network of the user's own, built from blocks that work under every layout but ``pp`` and ``ep``."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from isoshard.errors import InputError
from isoshard.kernels.attention.interface import WindowSize
from isoshard.model.blocks.attention import Attention, Prepare
from isoshard.model.blocks.block import Block
from isoshard.model.blocks.embedding import Embedding, Table
from isoshard.model.blocks.head import Head
from isoshard.model.blocks.norm import Norm
from isoshard.model.blocks.projection import Units, column_parallel, row_parallel
from isoshard.model.network import Cost, Stage, Traits
from isoshard.options import Rule
from isoshard.parallel.parallelism import Parallelism
from isoshard.parallel.sizes import Sizes
from isoshard.parallel.tensor.layers import Dropout
from isoshard.parallel.tokens import Tokens

_RATE = Rule(lambda rate: 0 <= rate < 1, "from 0 to below 1")


class Layers:
    """It makes layers, each called with the micro-batch's ``tokens``. A ``name`` is its weights' prefix.

    Between the layers a rank holds only some rows and columns, so do only elementwise work there.
    """

    def __init__(self, parallelism: Parallelism, vocabulary: int, causal: bool) -> None:
        self._parallelism, self._vocabulary, self._causal = parallelism, vocabulary, causal
        self._names, self.made = set[str](), dict[nn.Module, Block]()

    def embedding(self, name: str) -> nn.Module:
        return self._make(name, Embedding(words=Table(name, self._vocabulary)))

    def norm(self, name: str, eps: float = 1e-6, centred: bool = False) -> nn.Module:
        return self._make(name, Norm(name, eps, centred))

    def linear_in(self, name: str, units: int, bias: bool = False) -> nn.Module:
        return self._make(name, column_parallel((name, Units(units)), bias=bias))

    def linear_out(self, name: str, units: int, bias: bool = False) -> nn.Module:
        return self._make(name, row_parallel(name, Units(units), bias))

    def dropout(self, name: str, rate: float) -> nn.Module:
        _RATE.check("the dropout", rate)
        return Dropout(self._parallelism.tp, self._new(name), self._parallelism.hidden, rate)

    def attention(
        self,
        name: str,
        heads: int,
        head_size: int,
        *,
        kv_heads: int | None = None,
        window: int | None = None,
        dropout: float = 0.0,
        prepare: Prepare | None = None,
    ) -> nn.Module:
        """Make attention with its four projections. ``prepare`` may change each head, as rotation does."""
        layout, kv_heads = self._parallelism.mesh.layout, kv_heads or heads
        _RATE.check("the dropout", dropout)
        if heads % kv_heads or heads < layout.grid[1] * layout.ulysses:
            raise InputError(
                f"{name} has {heads} heads, which must be a multiple of its {kv_heads} KV heads "
                f"and give every rank of {layout} one"
            )
        block = Attention(
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            window_size=WindowSize.of(self._causal, window),
            names=tuple(f"{name}.{part}" for part in ("q", "k", "v", "out")),
            prepare=prepare,
            dropout=dropout,
            dropout_site=name,
        )
        return self._make(name, block)

    def head(self, name: str, tied: Any = None) -> nn.Module:
        """Make a head, which gives the summed loss of the targets. ``tied`` is an embedding."""
        return self._make(
            name, Head(words=Table(name, self._vocabulary) if tied is None else tied.block.words)
        )

    def traits(self) -> Traits:
        sizes, blocks = Sizes(self._parallelism.hidden.total), self.made.values()
        layers = [block.footprint(sizes) for block in blocks if not isinstance(block, Head)]
        cost = Cost.of(layers)._replace(per_target=self._vocabulary * sizes.hidden)
        return Traits(vocabulary=self._vocabulary, causal=self._causal, cost=cost)

    def _make(self, name: str, block: Block) -> nn.Module:
        self._new(name)
        self.made[module := block.build(self._parallelism, "")] = block
        return module

    def _new(self, name: str) -> str:
        if name in self._names:
            raise InputError(f"two layers are called {name!r}; give each a name of its own")
        self._names.add(name)
        return name


class CustomStage(Stage):
    """Under sharding each layer is a unit by itself. The module may call them in any order, and often."""

    is_sequential = False

    def __init__(self, module: nn.Module, layers: Layers, parallelism: Parallelism) -> None:
        super().__init__()
        for name, _ in module.named_parameters():
            raise InputError(
                f"{name} is a plain parameter, which no layout would split or train; use the layers"
            )
        self.module, inside = module, set(module.modules())
        self._units = (
            [layer for layer in layers.made if layer in inside] if parallelism.is_sharded else [module]
        )
        self._mesh, self._calls = parallelism.mesh, list[int]()
        for number, unit in enumerate(self._units if parallelism.is_sharded else ()):
            unit.register_forward_pre_hook(lambda *_, number=number: self._calls.append(number))

    def units(self) -> list[nn.Module]:
        return self._units

    def forward(self, x: Tensor | None, tokens: Tokens) -> Tensor:
        """Map the tokens to the loss. The module's head gives the sum, of which the step wants the mean."""
        targets = tokens.step_targets
        self._calls.clear()
        summed = self.module(replace(tokens, loss=lambda logits: tokens.loss(logits) * targets))
        # Ranks that called different layers of one size would have gathered each other's shards.
        if (
            self._calls
            and len(set(map(tuple, self._mesh.world.gather_integers([hash(tuple(self._calls))])))) > 1
        ):
            raise InputError("under sharding every rank must call the same layers in the same order; use dp")
        return summed / targets
