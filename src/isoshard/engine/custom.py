"""A model of the user's own, built from layers that work under every layout but ``pp`` and ``ep``."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from isoshard.engine.model import Model
from isoshard.errors import InputError
from isoshard.kernels.attention.interface import WindowSize
from isoshard.mesh.layout import MAX_RANKS
from isoshard.mesh.mesh import Mesh
from isoshard.model.architecture import Architecture, Names
from isoshard.model.hf.folder import ModelFolder
from isoshard.model.hf.stored import list_tensors
from isoshard.model.transformer import Parallelism, Stage
from isoshard.parallel.context.interface import split_heads
from isoshard.parallel.tensor import layers
from isoshard.parallel.tensor.interface import Hidden
from isoshard.parallel.tokens import Tokens

Mix = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Layers:
    """Makes layers, each called with the micro-batch's ``tokens``. A ``name`` is its weights' prefix.

    Between the layers a rank holds only some rows and columns, so do only elementwise work there.
    """

    def __init__(self, parallelism: Parallelism, arch: Architecture, mesh: Mesh) -> None:
        self._seams, self._tp, self._arch, self._mesh = (parallelism, parallelism.tp, arch, mesh)
        self._hidden, self._names = Hidden(arch.hidden), set[str]()

    def embedding(self, name: str) -> layers.Embedding:
        return layers.Embedding(self._tp, self._new(name), self._arch.vocabulary, self._arch.hidden, None)

    def norm(self, name: str, eps: float = 1e-6, centred: bool = False) -> nn.Module:
        norm = layers.Norm(self._tp, self._new(name), self._hidden, eps, centred)
        return _WithTokens(norm, lambda x, tokens: norm(x))

    def linear_in(self, name: str, units: int, bias: bool = False) -> nn.Module:
        linear = self._seams.linear(self._hidden, [(self._new(name), self._tp.cut(units))], bias)
        return _WithTokens(linear, lambda x, tokens: linear(x, tokens.rows))

    def linear_out(self, name: str, units: int, bias: bool = False) -> nn.Module:
        linear = self._seams.linear(self._tp.cut(units), [(self._new(name), self._hidden)], bias)
        return _WithTokens(linear, lambda x, tokens: linear(x, tokens.rows))

    def dropout(self, name: str, rate: float) -> layers.Dropout:
        return layers.Dropout(self._tp, self._new(name), self._arch.hidden, _rate(rate))

    def attention(
        self,
        name: str,
        heads: int,
        head_size: int,
        *,
        kv_heads: int | None = None,
        window: int | None = None,
        dropout: float = 0.0,
        prepare: Mix | None = None,
    ) -> nn.Module:
        """With its four projections. ``prepare(q, k, positions)`` may change each head, as rotation does."""
        tp = self._tp
        kv_heads = kv_heads or heads
        at = f"{self._new(name)}."
        if heads % kv_heads or heads < self._mesh.layout.grid[1] * self._mesh.ulysses.size:
            raise InputError(
                f"{name} has {heads} heads, which must be a multiple of its {kv_heads} KV heads "
                f"and give every rank of {self._mesh.layout} one"
            )
        own, *cuts = split_heads(tp, heads, kv_heads)
        query, key = (cut.times(head_size) for cut in cuts)
        qkv = self._seams.linear(self._hidden, [(at + "q", query), (at + "k", key), (at + "v", key)], False)
        out = self._seams.linear(query, [(at + "out", self._hidden)], False)
        window_size, rate = WindowSize.of(self._arch.causal, window), _rate(dropout)

        def attend(x: Tensor, tokens: Tokens) -> Tensor:
            q, k, v = own.split(qkv(x, tokens.rows), head_size)
            q, k = (part.to(v.dtype) for part in (prepare(q, k, tokens.positions) if prepare else (q, k)))
            mixed = self._seams.attend(q, k, v, tokens.ring_spans, own, window_size, tokens.site(name, rate))
            return out(mixed.flatten(1), tokens.rows)

        return _WithTokens(nn.ModuleList([qkv, out]), attend)

    def head(self, name: str, tied: layers.Embedding | None = None) -> nn.Module:
        """Gives the summed loss of the targets."""
        weight = None if tied is None else tied.weight
        head = layers.Head(self._tp, self._new(name), self._arch.vocabulary, self._arch.hidden, weight, None)
        return _WithTokens(head, lambda x, tokens: head(self._seams.targets(x, tokens), tokens, 1.0))

    def _new(self, name: str) -> str:
        if name in self._names:
            raise InputError(f"two layers are called {name!r}; give each a name of its own")
        self._names.add(name)
        return name


class CustomModel(Model):
    """``build(layers)`` makes a module that takes ``tokens`` to the summed loss that its head gives.

    ``weights`` is a safetensors file to start from. Without it they are random.
    """

    def __init__(
        self,
        build: Callable[[Layers], nn.Module],
        mesh: Mesh,
        *,
        vocabulary: int,
        hidden: int,
        causal: bool = True,
        weights: str | PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        if mesh.pp.size > 1 or mesh.ep.size > 1:
            raise InputError(f"layout {mesh.layout}: a custom model cannot be split by pp or ep")
        # Documents are dealt as if for one classic layer. Each attention checks its own heads.
        arch = Architecture(
            vocabulary=vocabulary,
            hidden=hidden,
            mlp=4 * hidden,
            heads=MAX_RANKS,
            kv_heads=1,
            head_size=0,
            windows=(None,),
            max_positions=2**31,
            norm_eps=0.0,
            init_std=0.02,
            tied=False,
            causal=causal,
            names=Names(),
        )
        stored = None if weights is None else {tensor.key: tensor for tensor in list_tensors(Path(weights))}
        folder = ModelFolder(str(weights), Path(weights or "/dev/null"), arch, torch.float32, stored, None)
        self._build = build
        super().__init__(folder, mesh, **options)

    def _make_stage(self, layers: range) -> Stage:
        module = self._build(Layers(self.parallelism, self.folder.architecture, self.mesh))
        for name, _ in module.named_parameters():
            raise InputError(
                f"{name} is a plain parameter, which no layout would split or train; use the layers"
            )
        return _WholeStage(module)


class _WholeStage(Stage):
    def __init__(self, module: nn.Module) -> None:
        nn.Module.__init__(self)
        self.module, self.is_first, self.is_last = module, True, True

    def units(self) -> list[nn.Module]:
        return [self.module]

    def forward(self, x: Tensor | None, tokens: Tokens, scale: float) -> Tensor:
        return self.module(tokens) * scale


class _WithTokens(nn.Module):
    def __init__(self, inner: nn.Module, call: Callable[[Tensor, Tokens], Tensor]) -> None:
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x: Tensor, tokens: Any) -> Tensor:
        return self.call(x, tokens)


def _rate(rate: float) -> float:
    if not 0 <= rate < 1:
        raise InputError(f"the dropout is {rate}, but must be from 0 to below 1")
    return rate
