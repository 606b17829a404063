"""GPT-2 (Radford et al. 2019)."""

from isoshard.model.architecture import Architecture, Names
from isoshard.model.families.settings import Settings

NAMES = Names(
    base="transformer",
    embedding="transformer.wte",
    positions="transformer.wpe",
    final_norm="transformer.ln_f",
    layer="transformer.h",
    attention_norm="ln_1",
    query="attn.c_attn",
    key="attn.c_attn",
    value="attn.c_attn",
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    up="mlp.c_fc",
    down="mlp.c_proj",
    transposed=r".*\.c_(attn|proj|fc)\.weight",
    derived=r".*\.attn\.(masked_)?bias",
)


def gpt2(config: Settings) -> Architecture:
    config.require("architectures", ["GPT2LMHeadModel"])
    config.require("scale_attn_weights", True)
    config.require("is_causal", True)
    # These concern rounding, heads that a language model lacks, and nothing at all.
    config.accept("reorder_and_upcast_attn", "summary_.*", "n_ctx", "n_special", "predict_special_tokens")
    hidden = config.size("n_embd")
    heads = config.size("n_head")
    layers = config.size("n_layer")
    return Architecture(
        vocabulary=config.size("vocab_size"),
        hidden=hidden,
        mlp=4 * hidden if config.get("n_inner") is None else config.size("n_inner"),
        heads=heads,
        kv_heads=heads,
        head_size=config.quotient("n_embd", "n_head"),
        windows=(None,) * layers,
        max_positions=config.size("n_positions"),
        norm_eps=config.get("layer_norm_epsilon"),
        init_std=config.get("initializer_range"),
        residual_init_scale=(2 * layers) ** -0.5,
        tied=bool(config.get("tie_word_embeddings")),
        layer_norm=True,
        activation=config.gelu("activation_function"),
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        embedding_dropout=config.rate("embd_pdrop"),
        attention_dropout=config.rate("attn_pdrop"),
        residual_dropout=config.rate("resid_pdrop"),
        names=NAMES,
    )
