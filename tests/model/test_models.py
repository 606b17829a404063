"""Reading and writing Hugging Face folders."""

import math
import sys
from unittest import mock

import pytest
import ranks
import torch
from oracle import (
    assert_steps_match,
    assert_tensors_match,
    edit_config,
    load_reference,
    make_documents,
    make_model,
    reference_loss,
    reference_step,
)
from safetensors.torch import load_file, save_file

import isoshard
from isoshard import Document, InputError
from isoshard.model.hf.folder import ModelFolder

DOCUMENTS = make_documents()
ORIGINAL = {"original_max_position_embeddings": 64}


def load(folder, layout="dp=1"):
    return isoshard.run(lambda mesh: isoshard.Model(folder, mesh), layout, device="cpu")


def edit_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("old_spelling", [False, True])
@pytest.mark.parametrize(
    "rotary",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
        {"rope_type": "yarn", "factor": 8.0, **ORIGINAL},
        {
            "rope_type": "yarn",
            "factor": 8.0,
            "attention_factor": 0.7,
            "beta_fast": 4.0,
            "truncate": False,
            **ORIGINAL,
        },
    ],
)
def test_rotary_settings(on_ranks, tmp_path, rotary, old_spelling):
    make_model(tmp_path, "qwen2")
    plain = on_ranks(ranks.evaluate, "dp=1", tmp_path, DOCUMENTS)[0]
    if old_spelling:
        scaling = {"type" if key == "rope_type" else key: value for key, value in rotary.items()}
        edit_config(tmp_path, remove=["rope_parameters"], rope_theta=50.0, rope_scaling=scaling)
    else:
        edit_config(tmp_path, rope_parameters=rotary | {"rope_theta": 50.0})
    result = on_ranks(ranks.step, "tp=2", ModelFolder.open(tmp_path), DOCUMENTS)[0]
    assert_steps_match(result, reference_step(tmp_path, DOCUMENTS), 1e-9)
    assert abs(result[0] - plain) > 1e-4


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "mamba"}, "model_type='mamba'"),
        ({"architectures": ["LlamaForTokenClassification"]}, "architectures"),
        ({"hidden_act": "relu"}, "hidden_act='relu'"),
        ({"attention_dropout": 1.0}, "attention_dropout is 1.0"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3]}}, "mrope_section"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
        ({"num_key_value_heads": 4}, "num_key_value_heads=4"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 40}, r"has shape \[37, 30\], but the config calls for \[40, 30\]"),
        ({"num_hidden_layers": 3}, "layers.2.input_layernorm.weight, which the weights lack"),
        ({"mlp_bias": False}, "no place for 'model.layers.0.mlp.down_proj.bias'"),
    ],
)
def test_settings_are_refused_by_name(tmp_path, settings, named):
    edit_config(make_model(tmp_path), **settings)
    with pytest.raises(InputError, match=named):
        load(tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_interleaved": True, "sliding_window": 4, "final_logit_softcapping": 3.0}),
        ("qwen3_moe", {"shared_expert_intermediate_size": 0, "use_qk_norm": True}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
    ],
)
def test_a_published_config_is_trained_as_transformers_reads_it(on_ranks, cli, tmp_path, family, settings):
    edit_config(make_model(tmp_path, family), **settings)
    result = on_ranks(ranks.step, "tp=2", ModelFolder.open(tmp_path), DOCUMENTS)[0]
    assert_steps_match(result, reference_step(tmp_path, DOCUMENTS), 1e-9)
    assert cli("plan", tmp_path, "--devices", 2)[0] == 0


def test_a_setting_that_transformers_does_read_is_refused(tmp_path):
    edit_config(make_model(tmp_path, "gemma3_text"), final_logit_softcapping=30.0)
    with pytest.raises(InputError, match="final_logit_softcapping"):
        load(tmp_path)


def test_descriptive_settings_are_accepted(tmp_path):
    before = ModelFolder.open(make_model(tmp_path)).architecture
    edit_config(tmp_path, unsloth_version="1", _name_or_path="x", rope_interleaved=False, sliding_window=None)
    assert ModelFolder.open(tmp_path).architecture == before


def test_missing_and_damaged_weights(tmp_path):
    weights = make_model(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"model\.safetensors is missing or damaged"):
        load(tmp_path)
    weights.unlink()
    with pytest.raises(InputError, match="--init random"):
        load(tmp_path)
    with pytest.raises(InputError, match="neither a folder nor a name"):
        load(tmp_path / "absent")


def test_a_tied_weight_under_either_name_or_both(on_ranks, tmp_path):
    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    expected = on_ranks(ranks.evaluate, "dp=1", make_model(tmp_path), DOCUMENTS)
    edit_weights(tmp_path, lambda weights: weights.update({head: weights[embedding].clone()}))
    assert on_ranks(ranks.evaluate, "dp=1", tmp_path, DOCUMENTS) == expected
    edit_weights(tmp_path, lambda weights: weights.pop(embedding))
    assert on_ranks(ranks.evaluate, "dp=1", tmp_path, DOCUMENTS) == expected
    edit_weights(tmp_path, lambda weights: weights.update({embedding: weights[head] + 1}))
    with pytest.raises(InputError, match="tie_word_embeddings"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("family", "tied"), [("llama", True), ("llama", False), ("gpt2", False), ("bert", True)]
)
@pytest.mark.parametrize("layout", ["dp=1", "tp=4", "dp=2,tp=2", "cp=2,tp=2x2"])
def test_transformers_loads_the_export(on_ranks, tmp_path, layout, family, tied):
    def train_and_export(mesh, *args, **options):
        with mock.patch("isoshard.model.hf.safetensors.FILE_BYTES", 10**9 if tied else 30_000):
            return ranks.train(mesh, *args, **options)

    source = make_model(
        tmp_path / "source", family, save={"max_shard_size": "20KB"}, tie_word_embeddings=tied
    )
    assert len(list(source.glob("*.safetensors"))) > 3
    out, folder = tmp_path / "out", ModelFolder.open(source)
    _, weights, _ = on_ranks(train_and_export, layout, folder, [DOCUMENTS], {"lr": 0.01}, export=out)[0]
    assert (out / "model.safetensors.index.json").exists() != tied

    exported = load_reference(out)
    assert_tensors_match(weights, dict(exported.named_parameters()), 0)
    ours = on_ranks(ranks.evaluate, layout, ModelFolder.open(out), DOCUMENTS)[0]
    assert ours == pytest.approx(reference_loss(exported, DOCUMENTS).item(), rel=1e-6)
    with pytest.raises(InputError, match="already in use"):
        on_ranks(ranks.train, "dp=1", folder, [], {"lr": 0}, export=out)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_untrained_export_is_the_source_bit_for_bit(on_ranks, tmp_path, dtype):
    source = ModelFolder.open(make_model(tmp_path / "source", dtype=dtype))
    on_ranks(ranks.train, "dp=2,tp=2", source, [], {"lr": 0}, "bf16", export=tmp_path / "out")
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("source", "out"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["tp=2", "tp=4"])
def test_a_vocabulary_of_97_is_never_padded(on_ranks, tmp_path, layout):
    source = make_model(tmp_path / "source", "qwen3")
    edit_weights(source, lambda weights: weights["lm_head.weight"].zero_())
    folder = ModelFolder.open(source)
    history, _, _ = on_ranks(ranks.train, layout, folder, [DOCUMENTS], {"lr": 0.1}, export=tmp_path / "out")[
        0
    ]
    assert history[0][0] == pytest.approx(math.log(97), rel=1e-12)
    assert load_file(tmp_path / "out" / "model.safetensors")["lm_head.weight"].shape == (97, 30)


def test_an_id_outside_the_vocabulary_is_never_looked_up(on_ranks, tmp_path):
    with pytest.raises(InputError, match="token id 97"):
        on_ranks(ranks.step, "dp=1", make_model(tmp_path), [Document([1, 97])])


def peak_growth_mib(mesh, work):
    from isoshard.mesh.machine import peak_memory_mib

    before = peak_memory_mib(mesh.device)
    work(mesh)
    return peak_memory_mib(mesh.device) - before


@pytest.mark.skipif(sys.platform != "linux", reason="counts resident memory as Linux does")
def test_loading_and_exporting_take_a_share_and_one_tensor(tmp_path):
    shape = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 7, "head_dim": 128}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    folder = ModelFolder.open(make_model(tmp_path / "source", "qwen3", torch.float32, **shape, **heads))
    total = (folder.path / "model.safetensors").stat().st_size / 2**20
    assert total > 400

    def work(mesh):
        isoshard.Model(folder, mesh, precision="fp32").export(tmp_path / "out")

    tensor, libraries = 16, 40
    assert max(isoshard.run(peak_growth_mib, "tp=4", work, device="cpu")) < total / 4 + tensor + libraries


@pytest.mark.skipif(sys.platform != "linux", reason="counts resident memory as Linux does")
def test_the_loss_never_holds_tokens_times_vocabulary(tmp_path):
    folder = ModelFolder.open(make_model(tmp_path, dtype=torch.float32, vocab_size=128_000))
    documents = make_documents([500] * 12, vocabulary=128_000)

    def work(mesh):
        isoshard.Model(folder, mesh, precision="fp32", micro_tokens=6000).backward(documents)

    all_logits_a_rank = sum(document.targets for document in documents) * 64_000 * 4 / 2**20
    assert max(isoshard.run(peak_growth_mib, "tp=2", work, device="cpu")) < all_logits_a_rank / 3


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt2", {"scale_attn_weights": False}),
        ("gpt2", {"activation_function": "relu"}),
        ("gpt2", {"n_head": 7}),
        ("bert", {"is_decoder": True}),
        ("bert", {"position_embedding_type": "relative_key"}),
        ("bert", {"architectures": ["BertForTokenClassification"]}),
    ],
)
def test_gpt2_and_bert_settings_are_refused_by_name(tmp_path, family, settings):
    edit_config(make_model(tmp_path, family), **settings)
    with pytest.raises(InputError, match=next(iter(settings))):
        load(tmp_path)


def test_weights_saved_without_the_models_prefix(on_ranks, tmp_path):
    expected = on_ranks(ranks.evaluate, "dp=1", make_model(tmp_path, "gpt2"), DOCUMENTS)
    edit_weights(
        tmp_path, lambda w: w.update({name.removeprefix("transformer."): w.pop(name) for name in list(w)})
    )
    assert on_ranks(ranks.evaluate, "dp=1", tmp_path, DOCUMENTS) == expected


def test_a_document_past_the_learnt_positions_is_refused(on_ranks, tmp_path):
    with pytest.raises(InputError, match="513 tokens, but the model has learnt only 512"):
        on_ranks(ranks.step, "dp=1", make_model(tmp_path, "gpt2"), [Document([1] * 513)])
