"""The kinds of row, and their fields."""

import shutil

import pytest
from data_rows import contents, text_and_targets, write_rows
from oracle import edit_config

from isoshard import InputError, load_data


def test_text_ends_with_the_end_token_even_if_that_is_the_padding(model):
    assert text_and_targets(model, {"text": "né 🙂"}) == ("<s>né 🙂</s>", ["né 🙂</s>"])


def test_prompt_and_completion(model):
    assert text_and_targets(model, {"prompt": "2+2=", "completion": "4"}) == ("<s>2+2=4</s>", ["4</s>"])
    assert text_and_targets(model, {"prompt": "?", "completion": ""}) == ("<s>?</s>", ["</s>"])


def test_ids_need_no_tokenizer_and_may_be_large(original, tmp_path):
    model = shutil.copytree(original, tmp_path / "model")
    edit_config(model, vocab_size=200_000)
    rows = {"input_ids": [65_536, 199_999]}, {"input_ids": [1, 2, 3], "labels": [-100, 70_000, -100]}
    assert contents(load_data(write_rows(model, *rows), model)) == [
        ([65_536, 199_999], [65_536, 199_999]),
        ([1, 2, 3], [-100, 70_000, -100]),
    ]
    with pytest.raises(InputError, match="has no tokenizer"):
        load_data(write_rows(model, {"text": "a"}), model)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a"', "not valid JSON"),
        ("[" * 100_000, "nested deeper than the limit of 100"),
        ('"text"', "must be an object"),
        ('{"body": "a"}', r"a row needs text, .* has \['body'\]"),
        ('{"text": 5}', "text must be a string"),
        ('{"text": "\\ud83d"}', "surrogate"),
        ('{"text": "a", "completion": "b"}', "both completion and text"),
        ('{"completion": "b"}', "prompt must be a string, but is missing"),
        ('{"messages": "hi"}', "messages must be a list"),
        ('{"messages": [{"role": "asistant", "content": "a"}]}', "has the role 'asistant'"),
        ('{"messages": [{"role": "user"}]}', "content of message 1"),
        ('{"input_ids": [1, 260]}', "token id 260 is outside"),
        ('{"input_ids": [1, 2], "labels": [1, -1]}', "label -1 is outside"),
        ('{"input_ids": [1, 2], "labels": [1]}', "2 input_ids but 1 labels"),
        ('{"input_ids": [1.5, 2]}', "list of integers"),
        ('{"input_ids": [[1], [2, 3]]}', "list of integers"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_is_named_by_file_and_line(model, line, message):
    path = model.parent / "bad.jsonl"
    path.write_text(f'{{"text": "fine"}}\n\n{line}\n')
    with pytest.raises(InputError, match=rf"bad\.jsonl, line 3: .*{message}"):
        load_data(path, model)
