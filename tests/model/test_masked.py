"""Masked language modelling: its data, and its masks."""

import json

import numpy as np
import pytest
import ranks
from oracle import assert_steps_match, make_documents, make_model, reference_step
from transformers import BertTokenizer

import isoshard
from isoshard import Document, InputError, load_data
from isoshard.model.hf.folder import ModelFolder
from isoshard.objectives.examples import to_example

WORDS = ["[UNK]", "[CLS]", "[PAD]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(92))]
TEXTS = [Document([1, *np.random.default_rng(n).integers(5, 97, n), 3]) for n in (40, 7, 60, 33)]


def to_examples(documents, folder, step_key):
    known = folder.architecture.traits, folder.mask_tokens, step_key
    return [to_example(document, number, *known) for number, document in enumerate(documents)]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    path = make_model(tmp_path_factory.mktemp("bert"), "bert")
    BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(path)
    return ModelFolder.open(path)


def load(folder, model, *rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return load_data(folder / "rows.jsonl", model)


def test_text_is_masked_as_bert_was(bert):
    text = Document([1, *[50] * 498, 3])
    examples = to_examples([text] * 400, bert, step_key=0)
    ids, answers = (np.stack([getattr(example, name) for example in examples]) for name in ("ids", "answers"))
    is_target = answers != -100
    assert not is_target[:, [0, -1]].any()
    assert (ids == text.ids)[~is_target].all()
    assert (answers[is_target] == 50).all()
    assert is_target[:, 1:-1].mean() == pytest.approx(0.15, abs=0.003)
    shown = ids[is_target]
    assert [(shown == 4).mean(), (shown == 50).mean()] == pytest.approx([0.8, 0.1], abs=0.01)
    assert len(set(shown)) == 97
    next_step = np.stack([example.answers for example in to_examples([text] * 400, bert, step_key=1)]) != -100
    for other in (next_step, np.roll(is_target, 1, axis=0), np.roll(is_target, 1, axis=1)):
        assert other[is_target].mean() == pytest.approx(0.15, abs=0.01)


@pytest.mark.parametrize("layout", ["dp=1", "dp=2,tp=2", "tp=2x2", "cp=3"])
def test_every_gradient_on_masked_text(on_ranks, bert, layout):
    from isoshard.kernels.random import key_of

    masked = [Document(example.ids, example.answers) for example in to_examples(TEXTS, bert, key_of(5, 0))]
    result = on_ranks(ranks.step, layout, bert, TEXTS, seed=5, micro_tokens=64)[0]
    assert_steps_match(result, reference_step(bert.path, masked), 1e-9)


def test_evaluation_masks_a_text_alike_in_any_company(bert):
    def totals(mesh):
        model = isoshard.Model(bert, mesh, precision="fp64")
        return [(model.evaluate(batch) or 0) * model.targets for batch in (TEXTS, TEXTS[2:], TEXTS[:2])]

    whole, *halves = isoshard.run(totals, "dp=1", device="cpu")[0]
    assert whole == pytest.approx(sum(halves), rel=1e-12)


def test_rows(bert, tmp_path):
    padded = {"input_ids": [1, 9, 3, 2], "attention_mask": [1, 1, 1, 0], "token_type_ids": [0] * 4}
    data = load(tmp_path, bert.path, {"text": "w0 w1"}, {"input_ids": [4, 9], "labels": [8, -100]}, padded)
    assert [(d.ids.tolist(), d.has_labels) for d in data] == [
        ([1, 5, 6, 3], False),
        ([4, 9], True),
        ([1, 9, 3], False),
    ]
    assert data.targets == 2 + 1 + 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"prompt": "w0", "completion": "w1"},
            "line 1: a masked language model cannot learn from completion",
        ),
        ({"input_ids": [5, 6], "token_type_ids": [0, 1]}, "line 1: token_type_ids"),
        ({"input_ids": [5, 6], "attention_mask": [1]}, "line 1: attention_mask"),
    ],
)
def test_rows_that_would_train_wrongly_are_refused(bert, tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, bert.path, row)


def test_masking_without_a_tokenizer_asks_for_labels(tmp_path):
    with pytest.raises(InputError, match=r"line 1: .* no tokenizer with a mask token"):
        load(tmp_path, make_model(tmp_path / "model", "bert"), {"input_ids": [5, 6]})


def test_an_untied_head(on_ranks, tmp_path):
    make_model(tmp_path, "bert", tie_word_embeddings=False)
    result = on_ranks(ranks.step, "tp=2x2", ModelFolder.open(tmp_path), make_documents())[0]
    assert_steps_match(result, reference_step(tmp_path, make_documents()), 1e-9)
