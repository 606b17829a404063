"""GPT-2 (Radford et al. 2019)."""

from functools import partial

from isoshard.kernels.attention.interface import CAUSAL
from isoshard.model.architecture import Architecture, Names
from isoshard.model.blocks.attention import Attention
from isoshard.model.blocks.embedding import Embedding
from isoshard.model.blocks.head import Head
from isoshard.model.blocks.layer import Layer, Residual
from isoshard.model.blocks.mlp import MLP
from isoshard.model.blocks.norm import Norm
from isoshard.model.families.llama import tables
from isoshard.model.families.settings import Settings

NAMES = Names(
    base="transformer",
    layer="transformer.h",
    transposed=r".*\.c_(attn|proj|fc)\.weight",
    derived=r".*\.attn\.(masked_)?bias",
)


def gpt2(config: Settings) -> Architecture:
    config.require("architectures", ["GPT2LMHeadModel"])
    config.require("scale_attn_weights", True)
    config.require("is_causal", True)
    # These concern rounding, and heads that a language model lacks.
    config.accept("reorder_and_upcast_attn", "summary_.*")
    hidden, layers, positions = map(config.size, ("n_embd", "n_layer", "n_positions"))
    norm = partial(Norm, eps=config.get("layer_norm_epsilon"), centred=True)
    residual = partial(Residual, dropout=config.rate("resid_pdrop"))
    attention = Attention(
        heads=config.size("n_head"),
        kv_heads=config.size("n_head"),
        head_size=config.quotient("n_embd", "n_head"),
        window_size=CAUSAL,
        names=("attn.c_attn", "attn.c_attn", "attn.c_attn", "attn.c_proj"),
        qkv_bias=True,
        out_bias=True,
        dropout=config.rate("attn_pdrop"),
    )
    units = 4 * hidden if config.get("n_inner") is None else config.size("n_inner")
    mlp = MLP(units, config.gelu("activation_function"), bias=True, names=("mlp.c_fc", "mlp.c_proj"))
    words, head_words = tables(config, "transformer.wte", NAMES.head)
    return Architecture(
        hidden=hidden,
        embedding=Embedding(
            words=words, positions=("transformer.wpe", positions), dropout=config.rate("embd_pdrop")
        ),
        layers=(Layer((residual(norm("ln_1"), attention), residual(norm("ln_2"), mlp))),) * layers,
        head=Head(words=head_words, norm=norm("transformer.ln_f")),
        max_positions=positions,
        init_std=config.get("initializer_range"),
        residual_init_scale=(2 * layers) ** -0.5,
        names=NAMES,
    )
