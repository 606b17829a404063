"""The settings of the one transformer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Names:
    """What a family calls its tensors. Those from ``attention_norm`` on follow ``layer`` and its number."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layer: str = "model.layers"
    attention_norm: str = "input_layernorm"
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    query_norm: str = "self_attn.q_norm"
    key_norm: str = "self_attn.k_norm"
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate: str = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"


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
    rotary_frequencies: tuple[float, ...]
    rotary_scale: float
    norm_eps: float
    init_std: float
    tied: bool
    padding_id: int | None  # as in Transformers, its embedding is not trained as an input
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    names: Names = Names()

    @property
    def layers(self) -> int:
        return len(self.windows)
