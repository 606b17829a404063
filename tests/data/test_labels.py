"""Rows with a label, for ``classify``."""

import pyarrow
import pyarrow.parquet
import pytest
from data_rows import chat, write_rows
from oracle import edit_config, make_model
from tokenizer import CALLS, make_tokenizer
from transformers import BertTokenizer

from isoshard import InputError, load_data


def texts(*labels):
    return [{"text": "a", "label": label} for label in labels]


def labels_of(data):
    return [data.row(number).label for number in range(data.row_count)]


@pytest.mark.parametrize(
    ("labels", "given", "names", "numbers"),
    [
        (("spam", "ham", "spam", "eggs"), (), ("eggs", "ham", "spam"), [2, 1, 2, 0]),
        ((3, 0, 1.0), (), ("0", "1", "2", "3"), [3, 0, 1]),
        (("café", " cafe\u0301 ", "bar"), (), ("bar", "café"), [1, 1, 0]),
        ((True, False), (), ("0", "1"), [1, 0]),
        (("ham", 0), ("spam", "ham", "eggs"), ("spam", "ham", "eggs"), [1, 0]),
        ((1, "2"), ("1", "2"), ("1", "2"), [0, 1]),
    ],
)
def test_labels_are_integers_or_names(load, labels, given, names, numbers):
    data, _ = load(*texts(*labels), objective="classify", label_names=given)
    assert (data.label_names, labels_of(data), data.targets) == (names, numbers, len(labels))


def test_a_row_has_the_tokens_that_the_model_gets_in_use(load):
    long, tokenizer = "tide " * 20_000, make_tokenizer(CALLS)
    rows = [
        {"text": "Ahoy", "label": 0},
        chat("Hi", "Ahoy") | {"label": False},
        {"input_ids": [7, 8, 1], "attention_mask": [1, 1, 0], "labels": 1},
        {"text": long[:-10], "label": 1},
    ]
    data, _ = load(*rows, objective="classify")
    assert [document.ids.tolist() for document in data] == [
        tokenizer("Ahoy")["input_ids"],
        tokenizer.apply_chat_template(rows[1]["messages"])["input_ids"],
        [7, 8],
        tokenizer(long[:-10])["input_ids"],
    ]
    assert labels_of(data) == [0, 0, 1, 1]


def test_bert_keeps_its_special_tokens_when_a_text_is_cut(tmp_path):
    model, words = (
        make_model(tmp_path / "bert", "bert"),
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abc"],
    )
    tokenizer = BertTokenizer({word: index for index, word in enumerate(words)})
    tokenizer.save_pretrained(model)
    rows = {"text": "a b", "label": "short"}, {"text": "a b c a b", "label": "long"}
    data = load_data(write_rows(model, *rows), model, objective="classify", seq_len=5)
    expected = tokenizer([row["text"] for row in rows], truncation=True, max_length=5)["input_ids"]
    assert ([document.ids.tolist() for document in data], data.truncated) == (expected, 1)

    pairs = write_rows(model, {"prompt": "a ", "chosen": "b", "rejected": "c"})
    data = load_data(pairs, model, objective="reward")
    assert [document.ids.tolist() for document in data] == tokenizer(["a b", "a c"])["input_ids"]
    with pytest.raises(InputError, match=r"line 1: a masked language model .* pass --objective reward"):
        load_data(pairs, model)


def test_the_digest_follows_the_labels_however_they_were_found(load, model):
    def digest(*labels, **options):
        return load(*texts(*labels), objective="classify", **options)[0].digest

    assert len({digest("b", "a"), digest("a", "b"), digest("c", "a")}) == 3
    assert digest("b", "a") == digest(1, 0, label_names=("a", "b"))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(texts("b", "a")), model.parent / "rows.parquet")
    assert load_data(model.parent / "rows.parquet", model, objective="classify").digest == digest("b", "a")


def test_labelled_text_is_plain_text_unless_classify_is_asked_for(load):
    data, _ = load(*texts(0, 1))
    assert (data.objective, data.label_names, labels_of(data)) == ("sft", (), [None, None])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "a"}, "but classify needs a text or a chat with a label"),
        ({"sentence": "a", "label": 0}, "needs text, messages or input_ids, and a label"),
        ({"text": "a", "label": -1}, "-1 would be class -1"),
        ({"text": "a", "label": 10**12}, "classes go from 0 to 99,999"),
        ({"text": "a", "label": 0.5}, "one integer or one name"),
        ({"text": "a", "label": [0, 1]}, "one integer or one name"),
        ({"text": "a", "label": "spam"}, "integers and names cannot be mixed"),
        ({"text": "a", "text_pair": "b", "label": 0}, "has text_pair"),
        ({"input_ids": [], "label": 0}, "no token to score"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_refused_with_its_place_and_cause(load, row, cause):
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{cause}"):
        load(*texts(1), row, objective="classify")


@pytest.mark.parametrize("label", ["eggs", 2, -1])
def test_an_unknown_label_is_refused(load, label):
    with pytest.raises(InputError, match=rf"line 1: the label {label!r} is unknown; .*\['ham', 'spam'\]"):
        load(*texts(label), objective="classify", label_names=("ham", "spam"))


def test_a_model_with_a_scoring_head_brings_its_classes(load, model):
    edit_config(model, architectures=["LlamaForSequenceClassification"], id2label={0: "spam", 1: "ham"})
    data, _ = load(*texts("ham", 0), objective="classify")
    assert (data.label_names, labels_of(data)) == (("spam", "ham"), [1, 0])


@pytest.mark.parametrize("label", ["SPAM", "spam."])
def test_a_second_spelling_of_a_label_is_refused(load, label):
    with pytest.raises(InputError, match=f"line 3: the label '{label}' is nearly the earlier 'spam'"):
        load(*texts("spam", "ham", label), objective="classify")


def test_one_class_is_refused(load):
    with pytest.raises(InputError, match=r"rows\.jsonl: there is only the label '1'"):
        load(*texts(1, 1), objective="classify")
