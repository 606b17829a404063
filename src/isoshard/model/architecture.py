"""The settings of the one transformer."""

from dataclasses import dataclass
from typing import NamedTuple

from isoshard.kernels.activation import GATED, Activation
from isoshard.kernels.attention.interface import WindowSize
from isoshard.parallel.expert.experts import Routing


@dataclass(frozen=True)
class Names:
    """What a family calls its tensors, and how its files store them. A part without a name is absent."""

    base: str = "model"  # a prefix that files saved from the bare model lack
    embedding: str = "model.embed_tokens"
    positions: str | None = None
    token_types: str | None = None
    embedding_norm: str | None = None
    head_dense: str | None = None  # with the activation, before the final norm
    final_norm: str = "model.norm"
    head: str = "lm_head"
    head_bias: str | None = None
    layer: str = "model.layers"

    # These follow ``layer`` and its number. Projections that share a name are stacked in one tensor.
    attention_norm: str = "input_layernorm"
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    query_norm: str = "self_attn.q_norm"
    key_norm: str = "self_attn.k_norm"
    attention_out: str = "self_attn.o_proj"
    attention_out_norm: str | None = None  # on a branch's output, before it joins the residual stream
    mlp_norm: str = "post_attention_layernorm"
    mlp_out_norm: str | None = None
    gate: str = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    router: str = "mlp.gate"
    experts: str = "mlp.experts"  # followed by an expert's number and then by its gate, up or down projection
    expert_projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    # These are patterns of whole names.
    transposed: str = ""  # matrices stored as [inputs, outputs]
    derived: str = r".*\.rotary_emb\.inv_freq"  # constants that old versions of Transformers stored
    spare: str = ""  # weights that the loss does not use, which an export carries over as they are
    old_endings: tuple[tuple[str, str], ...] = ()  # each with today's


class Rotary(NamedTuple):
    frequencies: tuple[float, ...]
    scale: float  # on the cosines and sines


class Mixture(NamedTuple):
    routing: Routing
    units: int  # in each expert
    layers: tuple[int, ...]  # that have experts in place of the MLP


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # one for each layer; None is full attention
    max_positions: int
    norm_eps: float
    init_std: float
    tied: bool
    rotary: Rotary | None = None
    windowed_rotary: Rotary | None = None  # in its place, for the layers that have a window
    mixture: Mixture | None = None
    token_types: int = 0
    padding_id: int | None = None  # as in Transformers, its embedding is not trained as an input
    residual_init_scale: float = 1.0  # on ``init_std``, for the last product of each block
    embedding_scale: float = 1.0
    query_scale: float = 1.0  # besides the usual one over the root of the head size
    causal: bool = True  # otherwise it is a masked language model
    layer_norm: bool = False  # otherwise RMS norm
    norm_offset: float = 0.0  # added to a norm's stored weight
    post_norm: bool = False
    activation: Activation = "swiglu"
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    names: Names = Names()

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def window_sizes(self) -> tuple[WindowSize, ...]:
        """One for each layer."""
        return tuple(WindowSize.of(self.causal, window) for window in self.windows)

    def rotary_in(self, layer: int) -> Rotary | None:
        return self.windowed_rotary if self.windowed_rotary and self.windows[layer] else self.rotary

    def mixture_in(self, layer: int) -> Mixture | None:
        return self.mixture if self.mixture and layer in self.mixture.layers else None

    @property
    def has_balancing_loss(self) -> bool:
        return bool(self.mixture and self.mixture.routing.balancing)

    @property
    def is_gated(self) -> bool:
        return self.activation in GATED
