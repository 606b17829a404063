"""BERT (Devlin et al. 2019), as a masked language model."""

from dataclasses import replace

from isoshard.model.architecture import Architecture, Names
from isoshard.model.families.settings import Settings

NAMES = Names(
    base="bert",
    embedding="bert.embeddings.word_embeddings",
    positions="bert.embeddings.position_embeddings",
    token_types="bert.embeddings.token_type_embeddings",
    embedding_norm="bert.embeddings.LayerNorm",
    head_dense="cls.predictions.transform.dense",
    final_norm="cls.predictions.transform.LayerNorm",
    head="cls.predictions.decoder",
    head_bias="cls.predictions",
    layer="bert.encoder.layer",
    query="attention.self.query",
    key="attention.self.key",
    value="attention.self.value",
    attention_out="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up="intermediate.dense",
    down="output.dense",
    mlp_norm="output.LayerNorm",
    old_endings=(("LayerNorm.gamma", "LayerNorm.weight"), ("LayerNorm.beta", "LayerNorm.bias")),
    derived=r".*embeddings\.(position|token_type)_ids",
    spare=r"bert\.pooler\..*|cls\.seq_relationship\..*|cls\.predictions\.bias",
)


def bert(config: Settings) -> Architecture:
    config.require("architectures", ["BertForMaskedLM"], ["BertForPreTraining"])
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    config.require("is_causal", False)
    config.accept("directionality", "pooler_.*", "classifier_dropout")  # for heads that are not trained here
    vocabulary = config.size("vocab_size")
    heads = config.size("num_attention_heads")
    tied = bool(config.get("tie_word_embeddings"))
    return Architecture(
        vocabulary=vocabulary,
        hidden=config.size("hidden_size"),
        mlp=config.size("intermediate_size"),
        heads=heads,
        kv_heads=heads,
        head_size=config.quotient("hidden_size", "num_attention_heads"),
        windows=(None,) * config.size("num_hidden_layers"),
        max_positions=config.size("max_position_embeddings"),
        token_types=config.size("type_vocab_size"),
        norm_eps=config.get("layer_norm_eps"),
        init_std=config.get("initializer_range"),
        tied=tied,
        padding_id=config.token_id("pad_token_id", vocabulary),
        causal=False,
        layer_norm=True,
        post_norm=True,
        activation=config.gelu("hidden_act"),
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        embedding_dropout=config.rate("hidden_dropout_prob"),
        attention_dropout=config.rate("attention_probs_dropout_prob"),
        residual_dropout=config.rate("hidden_dropout_prob"),
        names=NAMES if tied else replace(NAMES, head_bias=NAMES.head),
    )
