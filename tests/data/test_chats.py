"""Each reply is learnt after exactly the prompt that it would get in use."""

import json

import pytest
from data_rows import chat, contents, text_and_targets, write_rows
from tokenizer import TURNS, add_tokenizer

from isoshard import load_data


def test_a_chat_has_one_start_token_and_only_replies_as_targets(model):
    text, targets = text_and_targets(model, chat("Say: yes", " yes\n", "yes<end>\n", "🙂"))
    assert text == (
        "<s><turn>user\nSay: yes<end>\n<turn>assistant\nyes<end>\n"
        "<turn>user\nyes<end><end>\n<turn>assistant\n🙂<end>\n"
    )
    assert targets == ["yes<end>", "🙂<end>"]


ECHO = "a<end>\n<turn>user\nq<end>\n<turn>assistant\nb"


CALL = [
    {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]},
    {"role": "tool", "content": "7"},
]


@pytest.mark.parametrize(
    ("template", "row", "targets"),
    [
        (TURNS, chat("q", "", "r", "b", "unanswered"), ["<end>", "b<end>"]),
        (TURNS, chat("q", ECHO, "q", "c"), [ECHO + "<end>", "c<end>"]),
        (TURNS, chat("q", "a", first=CALL), ["[call f]<end>", "a<end>"]),
    ],
)
def test_replies_are_found_whatever_the_template_does(model, template, row, targets):
    assert text_and_targets(model, row, template)[1] == targets


def test_tool_calls_as_strings_and_replies_of_weight_0(model):
    add_tokenizer(model, TURNS.replace("call.name", "call.function.name ~ call.function.arguments.x"))
    call = {"name": "f", "arguments": {"x": 7}}
    turns = [("human", "q"), ("function_call", json.dumps(call)), ("observation", "8"), ("gpt", "a")]
    sharegpt = {"conversations": [{"from": role, "value": value} for role, value in turns]}
    openai = chat("q", None, "8", "a")
    openai["messages"][1]["tool_calls"] = [{"function": call | {"arguments": '{"x": 7}'}}]
    openai["messages"][2]["role"] = "tool"
    first, second = load_data(write_rows(model, sharegpt, openai), model)
    assert contents([first]) == contents([second])
    assert first.targets == len("[call f7]") + 1 + len("a") + 1
    openai["messages"][1]["weight"] = 0
    assert load_data(write_rows(model, openai), model).targets == len("a") + 1


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day(model):
    tokenizer = add_tokenizer(model, "{{ strftime_now('%d %b %Y') }}" + TURNS)
    (document,) = load_data(write_rows(model, chat("a", "b")), model)
    assert tokenizer.decode(document.ids).startswith("26 Jul 2024")
