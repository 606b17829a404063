"""The kinds of row, and their fields."""

import json
import shutil

import pytest
from data_rows import call, contents, reply, text_and_targets, user, write_rows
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


HI = [user("Hi"), reply("Ahoy")]
IDS = {"input_ids": [10, 11, 12, 13, 14, 15]}
TIDE = {"name": "tide", "arguments": '{"port": "Orvane"}'}
ROUND_TRIP = [user("q"), call(), {"role": "tool", "content": '{"m": 4}'}, reply("a")]


@pytest.mark.parametrize(
    "flag",
    [
        {"weight": 0},
        {"loss": False},
        {"loss_mask": 0},
        {"loss_weight": 0.0},
        {"train": False},
        {"masked": True},
    ],
    ids=str,
)
def test_a_reply_can_be_left_unlearnt(load, flag):
    data, learnt = load({"messages": [user("a", weight=1), reply("bad", **flag), user("b"), reply("ok")]})
    assert learnt == [
        ("<turn>user:a<end><turn>assistant:bad<end><turn>user:b<end><turn>assistant:", "ok<end>")
    ]
    assert data.targets == 3


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "loss_mask"])
def test_a_mask_beside_ids_chooses_the_targets(load, name):
    row = IDS | {name: [0, 0, 0, 0, 1, 1]}
    data, _ = load(row, row | {"labels": [1, 2, 3, 4, -100, 6]})
    assert [document.labels.tolist() for document in data] == [[-100] * 4 + [14, 15], [-100] * 5 + [6]]


@pytest.mark.parametrize(
    ("fields", "documents"),
    [
        ({"position_ids": [0, 1, 2, 3, 4, 5]}, [[10, 11, 12, 13, 14, 15]]),
        ({"position_ids": [0, 1, 0, 0, 1, 2]}, [[10, 11], [12], [13, 14, 15]]),
        ({"seq_lengths": [2, 4]}, [[10, 11], [12, 13, 14, 15]]),
        (
            {"position_ids": [1, 0, 1, 0, 1, 2], "attention_mask": [0, 1, 1, 1, 1, 1]},
            [[11, 12], [13, 14, 15]],
        ),
        ({"seq_lengths": [2, 3], "attention_mask": [0, 1, 1, 1, 1, 1]}, [[11, 12], [13, 14, 15]]),
        ({"seq_lengths": [3, 3], "attention_mask": [0, 1, 1, 1, 1, 0]}, [[11, 12], [13, 14]]),
    ],
)
def test_a_packed_row_is_several_documents(load, fields, documents):
    assert [document.ids.tolist() for document in load(IDS | fields)[0]] == documents


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": HI, "label": False}, '"label": false'),
        ({"prompt": "p", "completion": "c", "label": False}, '"label": false'),
        ({"prompt": "p", "completion": "c", "label": 0}, '"label": false'),
        ({"messages": HI, "label": False}, "pass --objective classify"),
        ({"prompt": "p", "completion": "c", "system": "Be brief."}, "system beside completion"),
        ({"prompt": "p", "completion": "c", "instruction": "Be brief."}, "instruction beside completion"),
        ({"prompt": "p", "completion": "c", "tools": [{"name": "f"}]}, "has tools"),
        ({"prompt": "Why?", "text": "So."}, "prompt beside text"),
        ({"text": "Why?", "output": "So."}, "output beside text"),
        (
            {"instruction": "Shorten", "text": "A long tale", "output": "tale"},
            "text beside instruction.*input",
        ),
        ({"messages": HI[:1], "response": "Ahoy"}, "response beside messages"),
        ({"messages": HI, "history": [["a", "b"]]}, "history beside messages"),
        ({"messages": HI, "images": ["a.png"]}, "has images"),
        ({"messages": HI, "weight": 0.5}, "weight of 0.5"),
        ({"messages": HI, "completion_mask": [1]}, "completion_mask but no input_ids"),
        ({"messages": HI, "chat_template_kwargs": {"chat_template": "x"}}, "cannot set chat_template"),
        ({"messages": HI, "chat_template_kwargs": [1]}, "chat_template_kwargs must be an object"),
        ({"messages": [user("q"), reply("a", loss_weight=0.5)]}, "loss_weight of message 2 is 0.5"),
        ({"messages": [user("q"), reply("a", loss=True, weight=0)]}, "weight and loss of message 2 disagree"),
        ({"messages": [user("q", train=True), reply("a")]}, "message 1 has train set"),
        ({"messages": [user("q"), reply("a", train_detail=[{"begin_offset": 0}])]}, "has train_detail"),
        (
            {"messages": [user("q"), reply("", tool_calls=[{"function": {}}])]},
            "name in the tool calls of message 2",
        ),
        ({"messages": [user("q"), call(arguments="{")]}, "arguments in message 2 is not valid JSON"),
        ({"prompt": HI[:1], "completion": HI[:1]}, "completion has no message of the assistant's"),
        (IDS | {"completion_mask": [1]}, "completion_mask must be a 0 or 1 for each of the 6"),
        (IDS | {"position_ids": [0, 1, 2, 7, 8, 9]}, "position_ids must count up by 1"),
        (IDS | {"seq_lengths": [2, 2]}, "seq_lengths must add up to the 6"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_that_cannot_be_used_is_refused_by_name(load, row, cause):
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        load(row)


@pytest.mark.parametrize(
    ("row", "plain"),
    [
        ({"prompt": HI[:1], "completion": HI[1:]}, {"messages": HI}),
        ({"prompt": HI[:1], "completion": "Ahoy"}, {"messages": HI}),
        (
            {"prompt": [*HI, user("q")], "completion": [reply("a")], "system": "s"},
            {
                "messages": [
                    {"role": "system", "content": "s"},
                    HI[0],
                    reply("Ahoy", weight=0),
                    user("q"),
                    reply("a"),
                ]
            },
        ),
        (
            {"messages": [one | {"content": [{"type": "text", "value": one["content"]}]} for one in HI]},
            {"messages": HI},
        ),
        ({"messages": json.dumps(HI)}, {"messages": HI}),
        ({"messages": [json.dumps(one) for one in HI]}, {"messages": HI}),
        ({"messages": [HI[0], HI[1] | {"role": "model"}]}, {"messages": HI}),
        (
            {"messages": HI, "prompt": "Hi", "label": True, "id": 7, "chosen": HI, "rejected": HI},
            {"messages": HI},
        ),
        (
            {"instruction": "Hi", "output": "Ahoy", "text": "### Hi ### Ahoy", "prompt": "### Hi"},
            {"messages": HI},
        ),
        ({"text": "Hi there", "prompt": "Hi", "label": False, "weight": 2.5}, {"text": "Hi there"}),
        (
            {"messages": [*ROUND_TRIP[:2], {"role": "tool", "content": {"m": 4}}, reply("a")]},
            {"messages": ROUND_TRIP},
        ),
        (
            {
                "messages": [
                    user("q"),
                    reply(None, function_call=TIDE),
                    ROUND_TRIP[2] | {"role": "function"},
                    reply("a"),
                ],
                "functions": [{"name": "tide"}],
            },
            {"messages": ROUND_TRIP, "tools": [{"type": "function", "function": {"name": "tide"}}]},
        ),
        ({"text": "<s>hello</s>"}, {"text": "hello"}),
        ({"prompt": "<s>a", "completion": "b</s>"}, {"prompt": "a", "completion": "b"}),
    ],
)
def test_other_ways_of_writing_the_same_row(load, row, plain):
    first, second = contents(load(row, plain)[0])
    assert first == second


def test_a_text_keeps_the_special_tokens_that_it_has(load):
    assert load({"text": "<s>hello</s>"})[0].targets == 6
    assert load({"text": "<s>a</s>\n"})[1] == [("<s>", "a</s>\n")]
