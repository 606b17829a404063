"""BERT (Devlin et al. 2019), as a masked language model or a classifier."""

from functools import partial

from isoshard.kernels.attention.interface import EVERYTHING
from isoshard.model.architecture import Architecture, Names
from isoshard.model.blocks.attention import Attention
from isoshard.model.blocks.embedding import Embedding
from isoshard.model.blocks.head import Head
from isoshard.model.blocks.layer import Layer, Residual
from isoshard.model.blocks.mlp import MLP
from isoshard.model.blocks.norm import Norm
from isoshard.model.blocks.projection import Projection
from isoshard.model.blocks.scoring import ScoringHead
from isoshard.model.families.llama import tables
from isoshard.model.families.settings import Settings

NAMES = Names(
    base="bert",
    layer="bert.encoder.layer",
    head="cls.predictions.decoder",
    old_endings=(("LayerNorm.gamma", "LayerNorm.weight"), ("LayerNorm.beta", "LayerNorm.bias")),
    derived=r".*embeddings\.(position|token_type)_ids",
    spare=r"bert\.pooler\..*|cls\.seq_relationship\..*|cls\.predictions\.bias",
)


def bert(config: Settings) -> Architecture:
    config.require("architectures", ["BertForMaskedLM"], ["BertForPreTraining"])
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    config.require("is_causal", False)
    activation, dropout = config.gelu("hidden_act"), config.rate("hidden_dropout_prob")
    norm = partial(Norm, eps=config.get("layer_norm_eps"), centred=True)
    residual = partial(Residual, post_norm=True, dropout=dropout)
    attention = Attention(
        heads=config.size("num_attention_heads"),
        kv_heads=config.size("num_attention_heads"),
        head_size=config.quotient("hidden_size", "num_attention_heads"),
        window_size=EVERYTHING,
        names=(
            "attention.self.query",
            "attention.self.key",
            "attention.self.value",
            "attention.output.dense",
        ),
        qkv_bias=True,
        out_bias=True,
        dropout=config.rate("attention_probs_dropout_prob"),
    )
    mlp = MLP(config.size("intermediate_size"), activation, True, ("intermediate.dense", "output.dense"))
    layer = Layer(
        (residual(norm("attention.output.LayerNorm"), attention), residual(norm("output.LayerNorm"), mlp))
    )
    words, head_words = tables(config, "bert.embeddings.word_embeddings", NAMES.head)
    return Architecture(
        hidden=config.size("hidden_size"),
        embedding=Embedding(
            words=words,
            padding_id=config.token_id("pad_token_id", words.vocabulary),
            positions=("bert.embeddings.position_embeddings", config.size("max_position_embeddings")),
            token_types=("bert.embeddings.token_type_embeddings", config.size("type_vocab_size")),
            norm=norm("bert.embeddings.LayerNorm"),
            dropout=dropout,
        ),
        layers=(layer,) * config.size("num_hidden_layers"),
        head=Head(
            words=head_words,
            dense=Projection(None, (("cls.predictions.transform.dense", None),), bias=True, is_plain=True),
            activation=activation,
            norm=norm("cls.predictions.transform.LayerNorm"),
            bias_name="cls.predictions" if words.is_tied else NAMES.head,
        ),
        scoring_head=ScoringHead(
            name="classifier",
            bias=True,
            pooler=Projection(None, (("bert.pooler.dense", None),), bias=True, is_plain=True),
            dropout=dropout
            if config.get("classifier_dropout") is None
            else config.rate("classifier_dropout"),
        ),
        max_positions=config.size("max_position_embeddings"),
        causal=False,
        init_std=config.get("initializer_range"),
        names=NAMES,
    )
