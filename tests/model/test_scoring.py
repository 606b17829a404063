"""Scoring heads, against Transformers' and PEFT's classifiers."""

import json
from functools import cache
from unittest import mock

import peft
import pytest
import ranks
import torch
from oracle import (
    FAMILIES,
    assert_steps_match,
    assert_tensors_match,
    edit_config,
    load_reference,
    make_documents,
    make_model,
    reference_scores,
    step_with_loss,
)
from plain import plain_mask
from safetensors.torch import load_file, save_file
from tokenizer import VOCABULARY, make_tokenizer
from transformers import AutoModelForSequenceClassification

import isoshard
from isoshard import Document, InputError
from isoshard.commands.export import export
from isoshard.commands.run_folder import RunFolder
from isoshard.commands.run_record import RunRecord
from isoshard.kernels.random import key_of
from isoshard.model.hf.folder import ModelFolder

# The id 2 is Llama's padding here, so Transformers scores the last two documents before their ends.
DOCUMENTS = [*make_documents(), Document([5, 2, 7, 2, 2], [999] * 5), Document([2, 2])]
GROUPS = [DOCUMENTS[:2], DOCUMENTS[2:3], DOCUMENTS[3:6], DOCUMENTS[6:]]
NAMES = ("no", "maybe", "yes")
AWKWARD = [
    ("tp=3", {"sequence_parallel": False, "recompute": "full"}),
    ("tp=2x3", {"recompute": "selective"}),
    ("cp=2,ulysses=2,tp=2", {}),
    ("pp=2,fsdp=2,tp=2", {"micro_tokens": 20}),
    ("dp=3,cp=2", {"shard_weights": True, "micro_tokens": 30}),
]


def summed_loss(model):
    return sum(
        ranks.score_loss(number, reference_scores(model, group)) for number, group in enumerate(GROUPS)
    )


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """A family's folder with a scoring head, and its step by Transformers."""

    @cache
    def build(family):
        path = make_model(tmp_path_factory.mktemp(family), family, labels=3)
        reference = load_reference(path)
        return ModelFolder.open(path), step_with_loss(reference, summed_loss(reference))

    return build


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        *((family, "dp=1", {}) for family in FAMILIES),
        *((family, *spread) for family in ("llama", "bert") for spread in AWKWARD),
        ("mixtral", "ep=3,tp=2", {"micro_tokens": 20}),
        ("gpt2", "dp=6", {}),  # Two ranks have no document.
    ],
)
def test_every_gradient(on_ranks, case, family, layout, options):
    folder, expected = case(family)
    for result in on_ranks(ranks.step, layout, folder, GROUPS, loss=ranks.score_loss, **options):
        assert_steps_match(result, expected, 1e-9)


def test_berts_classifier_has_its_dropout(on_ranks, tmp_path):
    path = make_model(tmp_path, "bert", labels=3, classifier_dropout=0.4)
    numbers = iter(range(len(DOCUMENTS)))

    def dropout(x, p, *_, **__):
        key = key_of(key_of(0, 0), "classifier")
        return x * plain_mask(key, p, next(numbers), x.shape) / (1 - p) if p else x

    reference = load_reference(path, attn_implementation="eager").train()
    with mock.patch("torch.nn.functional.dropout", dropout):
        expected = step_with_loss(reference, summed_loss(reference))
    result = on_ranks(ranks.step, "cp=2,tp=2x2", ModelFolder.open(path), GROUPS, loss=ranks.score_loss)[0]
    assert_steps_match(result, expected, 1e-9)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_new_head_is_exported_for_transformers(tmp_path, family):
    source = make_model(tmp_path / "source", family)
    scores, _ = isoshard.run(ranks.scored, "dp=1", source, tmp_path, GROUPS, labels=NAMES)[0]
    reference = load_reference(tmp_path / "model")  # This refuses missing and unexpected tensors.
    assert reference.config.architectures == [type(reference).__name__]
    assert reference.config.id2label == dict(enumerate(NAMES))
    assert reference.config.label2id == {"no": 0, "maybe": 1, "yes": 2}
    torch.testing.assert_close(scores, reference_scores(reference, DOCUMENTS), rtol=1e-9, atol=1e-12)
    reopened = ModelFolder.open(tmp_path / "model")
    assert reopened.label_names == NAMES
    assert reopened.architecture.parameters == reference.num_parameters()


@pytest.mark.parametrize(("family", "layout"), [("llama", "pp=2,fsdp=2,tp=2"), ("bert", "cp=2,tp=2x2")])
@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2}], ids=["full", "lora"])
def test_a_new_head_under_a_layout_in_peft_and_from_a_run(on_ranks, tmp_path, family, layout, lora):
    source = ModelFolder.open(make_model(tmp_path / "source", family)).with_scoring_head(NAMES)
    _, expected = isoshard.run(ranks.scored, "dp=1", source, tmp_path / "one", GROUPS, **lora)[0]
    scores, result = on_ranks(ranks.scored, layout, source, tmp_path, GROUPS, **lora)[-1]
    assert_steps_match(result, expected, 1e-9)
    merged = reference_scores(load_reference(tmp_path / "model"), DOCUMENTS)
    torch.testing.assert_close(scores, merged, rtol=1e-9, atol=1e-12)

    run = RunFolder(tmp_path / "run")
    run.keep_source(source, {})
    settings = {"--init": "stored", "--seed": 0, "--lora-rank": 2, "--lora-alpha": None}
    with mock.patch.object(RunFolder, "find_record") as find:
        find.return_value = RunRecord(settings | {"model": source.fingerprint()}, model=source.name)
        export(run.path, tmp_path / "again", False, None, "source", print)
    assert_tensors_match(*(load_file(tmp_path / x / "model.safetensors") for x in ("again", "model")), 1e-12)
    assert ModelFolder.open(tmp_path / "again").label_names == NAMES
    if not lora:
        return
    base = AutoModelForSequenceClassification.from_pretrained(source.path, num_labels=3, dtype=torch.float64)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True).eval()
    assert isinstance(adapted, peft.PeftModelForSequenceClassification)
    value, norm, gradients = step_with_loss(adapted, summed_loss(adapted))
    renamed = {
        name.removeprefix("base_model.model.").replace(".modules_to_save", "").replace(".default", ""): x
        for name, x in gradients.items()
    }
    assert_steps_match(result, (value, norm, renamed), 1e-9)


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2}], ids=["full", "lora"])
def test_a_new_head_resumes_under_another_layout(on_ranks, tmp_path, lora):
    def resumed(mesh, source, checkpoints, documents):
        model = isoshard.Model(source, mesh, precision="fp64", seed=1, **lora)
        with isoshard.Checkpoints(checkpoints, isoshard.Optimizer(model, lr=0.3, kind="sgd")) as store:
            store.restore()
        return model.scores(documents)

    source = ModelFolder.open(make_model(tmp_path / "source", "bert")).with_scoring_head(NAMES)
    expected, _ = isoshard.run(ranks.scored, "dp=1", source, tmp_path, GROUPS, **lora)[0]
    for scores in on_ranks(resumed, "pp=2,tp=2x2", source, tmp_path / "run" / "checkpoints", DOCUMENTS):
        torch.testing.assert_close(scores, expected, rtol=1e-9, atol=1e-12)


def test_a_stored_pooler_is_kept_and_a_stored_head_must_be_whole(tmp_path):
    def weights(mesh, source, **options):
        return dict(isoshard.Model(source, mesh, precision="fp64", **options).weights())

    file = make_model(tmp_path, "bert") / "model.safetensors"
    more = {"bert.pooler.dense.bias": torch.ones(30).double(), "cls.seq_relationship.bias": torch.ones(2)}
    save_file(load_file(file) | more, file, {"format": "pt"})
    first, second = (isoshard.run(weights, "dp=1", tmp_path, labels=2, seed=seed)[0] for seed in (0, 1))
    assert first["bert.pooler.dense.bias"].eq(1).all()
    assert not any(name.startswith("cls.") for name in first)
    assert not first["classifier.weight"].equal(second["classifier.weight"])
    edit_config(tmp_path, architectures=["BertForSequenceClassification"])
    with pytest.raises(InputError, match="which the weights lack"):
        isoshard.run(weights, "dp=1", tmp_path)


@pytest.mark.parametrize(
    ("stated", "pad_token", "expected"), [(1, "</s>", 1), (None, "</s>", None), (None, "<end>", 3)]
)
def test_the_export_pools_as_we_do_whatever_its_padding(tmp_path, stated, pad_token, expected):
    source = make_model(tmp_path / "source", vocab_size=VOCABULARY, pad_token_id=stated, eos_token_id=1)
    tokenizer = make_tokenizer()
    tokenizer.pad_token = pad_token
    tokenizer.save_pretrained(source)
    documents = [Document([7, 8, 1]), Document([7, 8, 9, 3])]
    scores, _ = isoshard.run(ranks.scored, "dp=1", source, tmp_path, [documents], labels=1)[0]
    assert json.loads((tmp_path / "model" / "config.json").read_text())["pad_token_id"] == expected
    torch.testing.assert_close(scores, reference_scores(load_reference(tmp_path / "model"), documents))


def test_misuse_is_refused_with_its_cause(case, tmp_path):
    folder = case("llama")[0].with_scoring_head(NAMES)
    for names, cause in [(["a"], "head of 3 outputs"), (NAMES[::-1], "in that order"), ("abc", "different")]:
        with pytest.raises(InputError, match=cause):
            folder.with_scoring_head(names)

    def main(mesh):
        scoring = isoshard.Model(folder, mesh, labels=3, precision="bf16")
        assert scoring.folder.label_names == NAMES
        assert scoring.scores(DOCUMENTS)[0].dtype is torch.float32
        for call, cause in [
            (lambda: scoring.backward(DOCUMENTS), "give loss="),
            (lambda: scoring.logprobs(DOCUMENTS), "call scores"),
            (lambda: scoring.scores([Document([])]), "no tokens"),
            (lambda: isoshard.Model(make_model(tmp_path), mesh).scores(DOCUMENTS), "no scoring head"),
            (lambda: isoshard.Model(tmp_path, mesh, labels=0), "one or more"),
        ]:
            with pytest.raises(InputError, match=cause):
                call()

    isoshard.run(main, "dp=1")
