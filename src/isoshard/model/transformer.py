"""The one transformer. It knows no layout: the seams that it is built with do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from isoshard.kernels.activation import activation
from isoshard.kernels.choice import KernelChoice
from isoshard.kernels.rotary import Rotation
from isoshard.model.architecture import Architecture, Mixture
from isoshard.parallel.context.interface import Attend, split_heads
from isoshard.parallel.expert.experts import Experts, Router
from isoshard.parallel.recompute.policy import RecomputePolicy
from isoshard.parallel.recompute.selective import cheap
from isoshard.parallel.tensor.interface import Cut, Hidden, TensorParallel, Whole
from isoshard.parallel.tensor.layers import Dropout, Embedding, Head, Linear, Norm, Table, Targets
from isoshard.parallel.tensor.lora import Lora
from isoshard.parallel.tokens import Tokens
from isoshard.parallel.weights import Fill, Weight

Rotate = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Parallelism:
    kernels: KernelChoice
    tp: TensorParallel
    attend: Attend
    experts: Experts
    recompute: RecomputePolicy
    targets: Targets
    lora: Lora | None
    is_fp8: bool

    def linear(self, source: Hidden | Cut, targets: Sequence[tuple[str, Hidden | Cut]], bias: bool) -> Linear:
        """One of a layer's own projections. Those into the residual stream start out smaller, in some."""
        fill: Fill = "normal" if isinstance(source, Hidden) else "residual"
        return Linear(self.tp, source, targets, bias, fill, self.lora, self.is_fp8)


class Stage(nn.Module):
    """Consecutive ``layers``, after the embedding if they are the first and before the head if the last."""

    def __init__(self, arch: Architecture, parallelism: Parallelism, layers: range) -> None:
        super().__init__()
        self.arch, self.parallelism = arch, parallelism
        self.rotaries = [arch.rotary_in(index) for index in layers]
        self.is_first = layers.start == 0
        self.is_last = layers.stop == arch.layers
        self.input = self.make_input() if self.is_first else None
        self.layers = nn.ModuleList(Layer(arch, parallelism, index) for index in layers)
        self.output = self.make_output() if self.is_last else None

    def make_input(self) -> nn.Module:
        unit = Input(self.arch, self.parallelism.tp)
        if self.arch.tied and not self.is_last:
            unit.words.weight.scope = "ends"
        return unit

    def make_output(self) -> nn.Module:
        tied = self.input.words.weight if isinstance(self.input, Input) and self.arch.tied else None
        unit = Output(self.arch, self.parallelism, tied)
        if self.arch.tied and not self.is_first:
            unit.head.weight.scope = "ends"
        return unit

    def units(self) -> list[nn.Module]:
        """The parts whose weights are stored and reduced together, in the order that they run."""
        return [unit for unit in (self.input, *self.layers, self.output) if unit is not None]

    def forward(self, x: Tensor | None, tokens: Tokens, scale: float) -> Tensor:
        """The hidden activations or, from the last stage, ``scale`` times the targets' summed loss."""
        x = x if self.input is None else self.input(tokens)
        assert x is not None
        rotations = {
            rotary: Rotation(tokens.positions, *rotary, x.dtype, self.parallelism.kernels)
            if rotary
            else nn.Identity()
            for rotary in set(self.rotaries)
        }
        self.parallelism.recompute.begin_pass(len(self.layers), x)
        for layer, rotary in zip(self.layers, self.rotaries, strict=True):
            x = layer(x, tokens, rotations[rotary])
        return x if self.output is None else self.output(x, tokens, scale)


class Input(nn.Module):
    def __init__(self, arch: Architecture, tp: TensorParallel) -> None:
        super().__init__()
        names, hidden, self.scale = arch.names, arch.hidden, arch.embedding_scale
        self.words = Embedding(tp, names.embedding, arch.vocabulary, hidden, arch.padding_id)
        self.types = Table(tp, names.token_types, arch.token_types, hidden) if names.token_types else None
        self.positions = Table(tp, names.positions, arch.max_positions, hidden) if names.positions else None
        self.norm = _norm(arch, tp, names.embedding_norm)
        self.dropout = Dropout(tp, names.embedding, hidden, arch.embedding_dropout)

    def forward(self, tokens: Tokens) -> Tensor:
        x = _scaled(self.words(tokens), self.scale)
        _, positions = tokens.held.coordinates(x.device)
        if self.types is not None:
            x = x + self.types(torch.zeros_like(positions))
        if self.positions is not None:
            x = x + self.positions(positions)
        return self.dropout(self.norm(x), tokens)


class Layer(nn.Module):
    def __init__(self, arch: Architecture, parallelism: Parallelism, index: int) -> None:
        super().__init__()
        names, tp = arch.names, parallelism.tp
        at = f"{arch.names.layer}.{index}."
        self.recompute = parallelism.recompute
        attention = Attention(arch, parallelism, at, index)
        self.attention = Residual(arch, tp, attention, at, names.attention_norm, names.attention_out_norm)
        self.mixture = arch.mixture_in(index)
        mlp = (
            MixtureOfExperts(arch, parallelism, at, self.mixture)
            if self.mixture
            else MLP(arch, parallelism, at)
        )
        self.mlp = Residual(arch, tp, mlp, at, names.mlp_norm, names.mlp_out_norm)

    def forward(self, x: Tensor, tokens: Tokens, rotate: Rotate) -> Tensor:
        return self.recompute.run(self._blocks, x, tokens, rotate)

    def _blocks(self, x: Tensor, tokens: Tokens, rotate: Rotate) -> Tensor:
        x = self.attention(x, tokens, rotate)
        # Routing needs all of a document's tokens at once.
        return self.mlp(x, tokens) if self.mixture else self.recompute.run_in_tiles(self.mlp, x, tokens)


class Residual(nn.Module):
    """A branch off the residual stream, with its norms and its dropout."""

    def __init__(
        self,
        arch: Architecture,
        tp: TensorParallel,
        branch: nn.Module,
        at: str,
        norm: str,
        out_norm: str | None,
    ) -> None:
        super().__init__()
        self.norm = _norm(arch, tp, at + norm)
        self.branch, self.post_norm = branch, arch.post_norm
        self.out_norm = _norm(arch, tp, out_norm and at + out_norm)
        self.dropout = Dropout(tp, at + norm, arch.hidden, arch.residual_dropout)

    def forward(self, x: Tensor, tokens: Tokens, *more: Rotate) -> Tensor:
        if self.post_norm:
            return self.norm(x + self.dropout(self.branch(x, tokens, *more), tokens))
        return x + self.dropout(self.out_norm(self.branch(cheap(self.norm, x), tokens, *more)), tokens)


class Attention(nn.Module):
    def __init__(self, arch: Architecture, parallelism: Parallelism, at: str, index: int) -> None:
        super().__init__()
        names, tp, size = arch.names, parallelism.tp, arch.head_size
        hidden = Hidden(arch.hidden)
        self.attend = parallelism.attend
        self.window_size = arch.window_sizes[index]
        self.head_size = size
        self.scale = arch.query_scale
        self.dropout = at + "attention", arch.attention_dropout
        self.heads, *cuts = split_heads(tp, arch.heads, arch.kv_heads)
        query, key_value = (cut.times(size) for cut in cuts)
        targets = [(at + names.query, query), (at + names.key, key_value), (at + names.value, key_value)]
        self.qkv = parallelism.linear(hidden, targets, arch.qkv_bias)
        self.query_norm, self.key_norm = (
            _norm(arch, tp, at + name if arch.qk_norm else None, Whole(size))
            for name in (names.query_norm, names.key_norm)
        )
        self.out = parallelism.linear(query, [(at + names.attention_out, hidden)], arch.attention_out_bias)

    def forward(self, x: Tensor, tokens: Tokens, rotate: Rotate) -> Tensor:
        q, k, v = self.heads.split(self.qkv(x, tokens.rows), self.head_size)
        q = _scaled(rotate(self.query_norm(q)), self.scale)
        k = rotate(self.key_norm(k))
        mixed = self.attend(
            q, k, v, tokens.ring_spans, self.heads, self.window_size, tokens.site(*self.dropout)
        )
        return self.out(mixed.flatten(1), tokens.rows)


class MLP(nn.Module):
    def __init__(self, arch: Architecture, parallelism: Parallelism, at: str) -> None:
        super().__init__()
        names = arch.names
        hidden = Hidden(arch.hidden)
        units = parallelism.tp.cut(arch.mlp)
        self.activate = activation(arch.activation, parallelism.kernels)
        inner = (names.gate, names.up) if arch.is_gated else (names.up,)
        self.up = parallelism.linear(hidden, [(at + name, units) for name in inner], arch.mlp_bias)
        self.down = parallelism.linear(units, [(at + names.down, hidden)], arch.mlp_bias)

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        units = cheap(self.activate, self.up(x, tokens.rows))
        return self.down(units, tokens.rows)


class MixtureOfExperts(nn.Module):
    def __init__(self, arch: Architecture, parallelism: Parallelism, at: str, mixture: Mixture) -> None:
        super().__init__()
        names, tp, hidden = arch.names, parallelism.tp, Hidden(arch.hidden)
        self.seam, self.count = parallelism.experts, mixture.routing.experts
        units = tp.cut(mixture.units)
        self.activate = activation(arch.activation, parallelism.kernels)
        self.router = Router(self.seam, at + names.router, arch.hidden, mixture.routing, len(mixture.layers))
        own = [f"{at}{names.experts}.{expert}." for expert in self.seam.cut(self.count).own]
        *inner, down = names.expert_projections
        self.up = Linear(tp, hidden, [(expert + name, units) for expert in own for name in inner], False)
        self.down = Linear(tp, units, [(expert + down, hidden) for expert in own], False, "residual")
        self.up.weight.scope = self.down.weight.scope = "expert"

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        choices, shares = self.router(x, tokens)
        trip = self.seam.trip(choices, self.count)
        units = cheap(self.activate, self.up(trip.dispatch(x), trip.rows))
        return trip.combine(self.down(units, trip.rows), shares)


class Output(nn.Module):
    """Only the tokens from which something is predicted go through it."""

    def __init__(self, arch: Architecture, parallelism: Parallelism, tied: Weight | None) -> None:
        super().__init__()
        names, tp, hidden = arch.names, parallelism.tp, Hidden(arch.hidden)
        self.targets = parallelism.targets
        self.activate = activation(arch.activation, parallelism.kernels)
        self.dense = Linear(tp, hidden, [(names.head_dense, hidden)], True) if names.head_dense else None
        self.norm = _norm(arch, tp, names.final_norm)
        name = names.embedding if arch.tied else names.head
        self.head = Head(tp, name, arch.vocabulary, arch.hidden, tied, names.head_bias)

    def forward(self, x: Tensor, tokens: Tokens, scale: float) -> Tensor:
        x = self.targets(x, tokens)
        if self.dense is not None:
            x = self.activate(self.dense(x, tokens.rows))
        return self.head(self.norm(x), tokens, scale)


def _norm(
    arch: Architecture, tp: TensorParallel, name: str | None, features: Whole | None = None
) -> nn.Module:
    """Over the residual stream, unless given other ``features``. Without a name there is none."""
    if name is None:
        return nn.Identity()
    return Norm(tp, name, features or Hidden(arch.hidden), arch.norm_eps, arch.layer_norm, arch.norm_offset)


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale
