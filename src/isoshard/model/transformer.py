"""The one transformer. It knows no layout: the seams that it is built with do."""

from torch import Tensor, nn

from isoshard.kernels.activation import swiglu
from isoshard.kernels.rotary import Rotation
from isoshard.model.architecture import Architecture
from isoshard.parallel.attention import Attend, Heads
from isoshard.parallel.layers import Embedding, Head, InProjection, OutProjection, RMSNorm
from isoshard.parallel.tensor import Hidden, TensorLayout, Whole
from isoshard.parallel.tokens import Tokens


class Transformer(nn.Module):
    def __init__(self, arch: Architecture, layout: TensorLayout, attend: Attend) -> None:
        super().__init__()
        self.arch, names = arch, arch.names
        self.embedding = Embedding(layout, names.embedding, arch.vocabulary, arch.hidden, arch.padding_id)
        self.layers = nn.ModuleList(Layer(arch, layout, attend, index) for index in range(arch.layers))
        self.norm = RMSNorm(layout, names.final_norm, Hidden(arch.hidden), arch.norm_eps)
        tied = self.embedding.weight if arch.tied else None
        self.head = Head(layout, names.head, arch.vocabulary, arch.hidden, tied)

    def units(self) -> list[nn.Module]:
        """The parts whose weights are stored and reduced together, in the order that they run."""
        return [self.embedding, *self.layers, self.norm, self.head]

    def forward(self, tokens: Tokens, scale: float) -> Tensor:
        """``scale`` times the summed loss of the targets."""
        x = self.embedding(tokens)
        rotate = Rotation(tokens.positions, self.arch.rotary_frequencies, self.arch.rotary_scale, x.dtype)
        for layer in self.layers:
            x = layer(x, tokens, rotate)
        return self.head(self.norm(x), tokens, scale)


class Layer(nn.Module):
    def __init__(self, arch: Architecture, layout: TensorLayout, attend: Attend, index: int) -> None:
        super().__init__()
        names, hidden = arch.names, Hidden(arch.hidden)
        at = f"{names.layer}.{index}."
        self.attention_norm = RMSNorm(layout, at + names.attention_norm, hidden, arch.norm_eps)
        self.attention = Attention(arch, layout, attend, at, arch.windows[index])
        self.mlp_norm = RMSNorm(layout, at + names.mlp_norm, hidden, arch.norm_eps)
        self.mlp = MLP(arch, layout, at)

    def forward(self, x: Tensor, tokens: Tokens, rotate: Rotation) -> Tensor:
        x = x + self.attention(self.attention_norm(x), tokens, rotate)
        return x + self.mlp(self.mlp_norm(x), tokens)


class Attention(nn.Module):
    def __init__(self, arch: Architecture, layout: TensorLayout, attend: Attend, at: str, window: int | None):
        super().__init__()
        names, size = arch.names, arch.head_size
        self.attend, self.window, self.head_size = attend, window, size
        self.heads = Heads.split(layout, arch.heads, arch.kv_heads)
        query, key_value = self.heads.query.times(size), self.heads.key_value.times(size)
        outputs = {at + names.query: query, at + names.key: key_value, at + names.value: key_value}
        self.qkv = InProjection(layout, outputs, arch.hidden, arch.qkv_bias)
        self.query_norm, self.key_norm = (
            RMSNorm(layout, at + name, Whole(size), arch.norm_eps) if arch.qk_norm else nn.Identity()
            for name in (names.query_norm, names.key_norm)
        )
        self.out = OutProjection(
            layout, at + names.attention_out, query, arch.hidden, arch.attention_out_bias
        )

    def forward(self, x: Tensor, tokens: Tokens, rotate: Rotation) -> Tensor:
        queries, keys = len(self.heads.query.own), len(self.heads.key_value.own)
        q, k, v = self.qkv(x, tokens).unflatten(1, (-1, self.head_size)).split([queries, keys, keys], dim=1)
        q, k = rotate(self.query_norm(q)), rotate(self.key_norm(k))
        return self.out(self.attend(q, k, v, tokens, self.heads, self.window).flatten(1), tokens)


class MLP(nn.Module):
    def __init__(self, arch: Architecture, layout: TensorLayout, at: str) -> None:
        super().__init__()
        names, units = arch.names, layout.cut(arch.mlp)
        outputs = {at + names.gate: units, at + names.up: units}
        self.gate_up = InProjection(layout, outputs, arch.hidden, arch.mlp_bias)
        self.down = OutProjection(layout, at + names.down, units, arch.hidden, arch.mlp_bias)

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        return self.down(swiglu(self.gate_up(x, tokens)), tokens)
