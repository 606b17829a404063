"""The one transformer. It knows no layout: the seams that it is built with do."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from isoshard.kernels.activation import ACTIVATIONS
from isoshard.kernels.memo import unread_by_backward
from isoshard.kernels.rotary import Rotation
from isoshard.model.architecture import Architecture
from isoshard.parallel.attention import Attend, split_heads
from isoshard.parallel.layers import Dropout, Embedding, Head, Linear, Norm, Table
from isoshard.parallel.segments import Segments
from isoshard.parallel.tensor import Hidden, TensorLayout, Whole
from isoshard.parallel.tokens import Tokens
from isoshard.parallel.weights import Weight

Rotate = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Seams:
    layout: TensorLayout
    attend: Attend
    segments: Segments


class Transformer(nn.Module):
    def __init__(self, arch: Architecture, seams: Seams) -> None:
        super().__init__()
        self.input = Input(arch, seams.layout)
        self.stack = Stack(arch, seams)
        self.output = Output(arch, seams.layout, self.input.words.weight if arch.tied else None)

    def units(self) -> list[nn.Module]:
        """The parts whose weights are stored and reduced together, in the order that they run."""
        return [self.input, *self.stack.layers, self.output]

    def forward(self, tokens: Tokens, scale: float) -> Tensor:
        """``scale`` times the summed loss of the targets."""
        return self.output(self.stack(self.input(tokens), tokens), tokens, scale)


class Input(nn.Module):
    def __init__(self, arch: Architecture, layout: TensorLayout) -> None:
        super().__init__()
        names, hidden = arch.names, arch.hidden
        self.words = Embedding(layout, names.embedding, arch.vocabulary, hidden, arch.padding_id)
        self.types = Table(layout, names.token_types, arch.token_types, hidden) if names.token_types else None
        self.positions = (
            Table(layout, names.positions, arch.max_positions, hidden) if names.positions else None
        )
        self.norm = _norm(arch, layout, names.embedding_norm) if names.embedding_norm else nn.Identity()
        self.dropout = Dropout(layout, names.embedding, hidden, arch.embedding_dropout)

    def forward(self, tokens: Tokens) -> Tensor:
        x = self.words(tokens)
        _, positions = tokens.held.coordinates(x.device)
        if self.types is not None:
            x = x + self.types(torch.zeros_like(positions))
        if self.positions is not None:
            x = x + self.positions(positions)
        return self.dropout(self.norm(x), tokens)


class Stack(nn.Module):
    def __init__(self, arch: Architecture, seams: Seams) -> None:
        super().__init__()
        self.rotary, self.segments = arch.rotary, seams.segments
        self.layers = nn.ModuleList(Layer(arch, seams, index) for index in range(arch.layers))

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        rotate = Rotation(tokens.positions, *self.rotary, x.dtype) if self.rotary else nn.Identity()
        self.segments.rewind(len(self.layers), x)
        for layer in self.layers:
            x = layer(x, tokens, rotate)
        return x


class Layer(nn.Module):
    def __init__(self, arch: Architecture, seams: Seams, index: int) -> None:
        super().__init__()
        names, layout, at = arch.names, seams.layout, f"{arch.names.layer}.{index}."
        self.segments = seams.segments
        self.attention = Residual(arch, layout, at + names.attention_norm, Attention(arch, seams, at, index))
        self.mlp = Residual(arch, layout, at + names.mlp_norm, MLP(arch, layout, at))

    def forward(self, x: Tensor, tokens: Tokens, rotate: Rotate) -> Tensor:
        return self.segments.run(self._blocks, x, tokens, rotate)

    def _blocks(self, x: Tensor, tokens: Tokens, rotate: Rotate) -> Tensor:
        return self.segments.finish_in_tiles(self.mlp, self.attention(x, tokens, rotate), tokens)


class Residual(nn.Module):
    """A branch off the residual stream, with its norm and its dropout."""

    def __init__(self, arch: Architecture, layout: TensorLayout, name: str, branch: nn.Module) -> None:
        super().__init__()
        self.norm, self.branch, self.post_norm = _norm(arch, layout, name), branch, arch.post_norm
        self.dropout = Dropout(layout, name, arch.hidden, arch.residual_dropout)

    def forward(self, x: Tensor, tokens: Tokens, *more: Rotate) -> Tensor:
        if self.post_norm:
            return self.norm(x + self.dropout(self.branch(x, tokens, *more), tokens))
        return x + self.dropout(self.branch(self.norm(x), tokens, *more), tokens)


class Attention(nn.Module):
    def __init__(self, arch: Architecture, seams: Seams, at: str, index: int) -> None:
        super().__init__()
        names, layout, size, hidden = arch.names, seams.layout, arch.head_size, Hidden(arch.hidden)
        self.attend, self.reach, self.head_size = seams.attend, arch.reaches[index], size
        self.dropout = at + "attention", arch.attention_dropout
        self.heads, *cuts = split_heads(layout, arch.heads, arch.kv_heads)
        query, key_value = (cut.times(size) for cut in cuts)
        targets = [(at + names.query, query), (at + names.key, key_value), (at + names.value, key_value)]
        self.qkv = Linear(layout, hidden, targets, arch.qkv_bias)
        self.query_norm, self.key_norm = (
            Norm(layout, at + name, Whole(size), arch.norm_eps) if arch.qk_norm else nn.Identity()
            for name in (names.query_norm, names.key_norm)
        )
        self.out = Linear(
            layout, query, [(at + names.attention_out, hidden)], arch.attention_out_bias, "residual"
        )

    def forward(self, x: Tensor, tokens: Tokens, rotate: Rotate) -> Tensor:
        queries, keys = sum(self.heads.groups), len(self.heads.groups)
        q, k, v = self.qkv(x, tokens).unflatten(1, (-1, self.head_size)).split([queries, keys, keys], dim=1)
        q, k = rotate(self.query_norm(q)), rotate(self.key_norm(k))
        mixed = self.attend(q, k, v, tokens.shards, self.heads, self.reach, tokens.site(*self.dropout))
        return self.out(mixed.flatten(1), tokens)


class MLP(nn.Module):
    def __init__(self, arch: Architecture, layout: TensorLayout, at: str) -> None:
        super().__init__()
        names, units, hidden = arch.names, layout.cut(arch.mlp), Hidden(arch.hidden)
        self.activate, self.ends_layer = ACTIVATIONS[arch.activation], not arch.post_norm
        inner = (names.gate, names.up) if arch.is_gated else (names.up,)
        self.up = Linear(layout, hidden, [(at + name, units) for name in inner], arch.mlp_bias)
        self.down = Linear(layout, units, [(at + names.down, hidden)], arch.mlp_bias, "residual")

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        units = self.activate(self.up(x, tokens))
        with unread_by_backward(self.ends_layer):
            return self.down(units, tokens)


class Output(nn.Module):
    """Only the tokens from which something is predicted go through it."""

    def __init__(self, arch: Architecture, layout: TensorLayout, tied: Weight | None) -> None:
        super().__init__()
        names, hidden, self.activate = arch.names, Hidden(arch.hidden), ACTIVATIONS[arch.activation]
        self.dense = Linear(layout, hidden, [(names.head_dense, hidden)], True) if names.head_dense else None
        self.norm = _norm(arch, layout, names.final_norm)
        self.head = Head(layout, names.head, arch.vocabulary, arch.hidden, tied, names.head_bias)

    def forward(self, x: Tensor, tokens: Tokens, scale: float) -> Tensor:
        x = x.index_select(0, tokens.target_rows)
        if self.dense is not None:
            x = self.activate(self.dense(x, tokens))
        return self.head(self.norm(x), tokens, scale)


def _norm(arch: Architecture, layout: TensorLayout, name: str) -> Norm:
    return Norm(layout, name, Hidden(arch.hidden), arch.norm_eps, arch.layer_norm)
