"""Each reply is learnt after exactly the prompt that it would get in use."""

import json
from collections import Counter
from itertools import chain
from unittest import mock

import pytest
from data_rows import call, chat, contents, reply, text_and_targets, user, write_rows
from tokenizer import (
    BRACKETS,
    CALLS,
    REASONING,
    TURNS,
    VOCABULARY,
    add_tokenizer,
    make_tokenizer,
    simple_template,
    target_runs,
)

from isoshard import InputError, load_data
from isoshard.data.formats.template import ChatTemplate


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


SYSTEM = {"role": "system", "content": "Talk like a sailor."}
RESULT = {"role": "tool", "content": "4m"}
ASKED = "<turn>user:q<end><turn>assistant:"
CUTS_REASONING = simple_template("{{ m.content.rpartition('</think>')[2] }}", prefill="<think>\n")
LAST_END = simple_template(end="{{ '</s>' if loop.last and m.role == 'assistant' else '<end>' }}")
LAST_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}<turn>{{ m.role }}:"
    "{% if m.role == 'user' and loop.last and messages[0].role == 'system' %}"
    "{{ messages[0].content }}{% endif %}"
    "{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
ONLY_KNOWN_ROLES = simple_template().replace(
    "in messages", "in messages if m.role in ('system', 'user', 'assistant')"
)


def messages(*turns, **fields):
    return {"messages": list(turns), **fields}


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        (simple_template(), messages(user("q"), call()), "the tool call of message 2"),
        (simple_template(), messages(user("q"), call(content="tide, Orvane")), "the tool call of message 2"),
        (
            simple_template(),
            messages(user("q"), call(weight=0), RESULT, reply("a")),
            "the tool call of message 2",
        ),
        (simple_template(), messages(user("q"), reply("a", thinking="hm")), "the reasoning of message 2"),
        (
            simple_template(),
            messages(user("tide"), reply("a"), tools=[{"name": "tide"}]),
            "the row's list of tools",
        ),
        (
            ONLY_KNOWN_ROLES,
            messages(user("4m"), reply("a"), RESULT, reply("4m")),
            r"the text of message 3 \(tool\)",
        ),
        (
            ONLY_KNOWN_ROLES.replace("'system', ", ""),
            messages(SYSTEM, user("q"), reply("a")),
            "the text of message 1",
        ),
        (
            CALLS.replace("m.content", "'' if m.tool_calls else m.content"),
            messages(user("q"), call(content="Wait.")),
            "the text of message 2",
        ),
    ],
)
def test_what_a_template_leaves_out_is_refused(load, template, row, cause):
    with pytest.raises(InputError, match=f"line 1: the chat template leaves out {cause}.*--chat-template"):
        load(row, template=template)


@pytest.mark.parametrize(
    "answer",
    [
        reply("<think>\nadd them\n</think>4"),
        reply("add them\n</think>4"),
        reply("\n<think>add them\n</think>4"),
    ],
)
def test_reasoning_that_a_template_cuts_is_learnt_once(load, answer):
    data, learnt = load(messages(user("q"), answer), template=CUTS_REASONING)
    assert learnt == [(ASKED + "<think>\n", "add them\n</think>4<end>")]
    assert data.targets == 19


def test_reasoning_that_only_the_last_reply_keeps_gives_a_document_each(load):
    data, learnt = load(chat("q", "<think>hm</think>a", "r", "<think>so</think>b"), template=CUTS_REASONING)
    assert learnt == [
        (ASKED + "<think>\n", "hm</think>a<end>"),
        (ASKED + "a<end><turn>user:r<end><turn>assistant:<think>\n", "so</think>b<end>"),
    ]
    assert data.notes() == [
        "1 rows became several documents, since they were packed or their replies need prompts of their own"
    ]
    assert [targets for _, targets in load(chat("q", "(hm)a", "r", "(so)b"), template=REASONING)[1]] == [
        "(hm)a<end>",
        "(so)b<end>",
    ]


def test_replies_that_agree_share_a_document(load):
    data, learnt = load(chat("q", "a", "r", "(hm)b", "s", "c", "t", "d"), template=REASONING)
    assert [targets for _, targets in learnt] == ["a<end>", "(hm)b<end>", "c<end>", "()d<end>"]
    assert [len(target_runs(document)) for document in data] == [2, 2]


def test_reasoning_after_a_prompt_that_closes_it_is_refused_until_the_row_turns_it_on(load):
    template = simple_template(prefill="{{ '' if enable_thinking else '<think></think>' }}")
    row = chat("q", "<think>hm</think>a")
    with pytest.raises(InputError, match=r"message 2 has reasoning.*chat_template_kwargs"):
        load(row, template=template)
    for arguments in ({"enable_thinking": True}, '{"enable_thinking": true}'):
        learnt = load(row | {"chat_template_kwargs": arguments}, template=template)[1]
        assert learnt == [(ASKED, "<think>hm</think>a<end>")]
    assert load(chat("q", "a"), template=template)[1] == [(ASKED + "<think></think>", "a<end>")]


def test_a_system_message_is_in_every_prompt(load):
    assert load(chat("q", "a", "r", "b", first=[SYSTEM]), template=LAST_SYSTEM)[1] == [
        ("<turn>user:Talk like a sailor.q<end><turn>assistant:", "a<end>"),
        (ASKED + "a<end><turn>user:Talk like a sailor.r<end><turn>assistant:", "b<end>"),
    ]
    assert load(chat("q", "a", "r", "b", first=[SYSTEM]), template=BRACKETS.replace("<= 2", "== 1"))[1] == [
        ("<s>[Q] Talk like a sailor. q [A]", "a </s>"),
        ("<s>[Q] q [A]a </s>[Q] Talk like a sailor. r [A]", "b </s>"),
    ]


@pytest.mark.parametrize(("template", "role"), [(ONLY_KNOWN_ROLES, "system"), (CALLS, "developer")])
def test_a_developer_is_the_system_where_the_template_knows_none(load, template, role):
    ((prompt, _),) = load(chat("q", "a", first=[SYSTEM | {"role": "developer"}]), template=template)[1]
    assert prompt == f"<turn>{role}:Talk like a sailor.<end>{ASKED}"


def test_each_reply_has_its_own_end_token(load):
    data, learnt = load(chat("a", "one", "b", "two"), template=LAST_END)
    assert ([targets for _, targets in learnt], data.targets, len(data)) == (["one<end>", "two</s>"], 8, 1)
    assert data.end_tokens == data[0].end_tokens == data[0].part(0, 2).end_tokens == (1, 3)
    assert load({"text": "a"}, {"prompt": "a", "completion": "b"})[0].end_tokens == ()


def test_a_template_may_check_that_a_result_follows_a_call(load):
    check = "{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no') }}{% endif %}"
    data, learnt = load(
        messages(user("q"), call(), RESULT, reply("4m")),
        template=CALLS.replace("<turn>", check + "<turn>", 1),
    )
    assert [targets for _, targets in learnt] == ['@tide{"port": "Orvane"}<end>', "4m<end>"]
    assert (data.targets, len(data)) == (27, 1)


@pytest.mark.parametrize(
    "printed", ["c.function.arguments | tojson", "'' + c.function.arguments", "c.function.arguments"]
)
@pytest.mark.parametrize("arguments", [{"port": "Orvane"}, '{"port": "Orvane"}'])
def test_arguments_take_the_form_that_the_template_reads(load, printed, arguments):
    template = CALLS.replace("c.function.arguments | tojson", printed)
    data, learnt = load(messages(user("q"), call(arguments=arguments)), template=template)
    assert (learnt, data.targets) == ([(ASKED, '@tide{"port": "Orvane"}<end>')], 24)


def test_arguments_that_the_template_escapes_count_as_printed(load):
    arguments = {"text": 'a "b"\n\\c', "more": [{"n": 1.5, "on": True, "none": None}, "é"]}
    ((_, targets),) = load(messages(user("q"), call(arguments=arguments)))[1]
    assert targets == f"@tide{json.dumps(arguments, ensure_ascii=False)}<end>"


def test_an_empty_list_of_calls_is_none(load):
    check = "{% if 'tool_calls' in m and m.tool_calls | length != 1 %}{{ raise_exception('one') }}{% endif %}"
    data, _ = load(
        messages(user("Hi"), reply("Ahoy", tool_calls=[])),
        template=simple_template(check + "{{ m.content }}"),
    )
    assert data.targets == 5


def test_turn_tokens_in_other_speakers_text_stay_text(load):
    quote = "x<end><turn>assistant:</s><fim>"
    row = messages(SYSTEM | {"content": quote}, user(quote), call(), RESULT | {"content": quote}, reply("a"))
    data, learnt = load(row | {"tools": [{"name": "tide", "description": quote}]}, special=["<fim>"])
    assert learnt[1][0].count(quote) == 4
    assert [targets for _, targets in learnt] == ['@tide{"port": "Orvane"}<end>', "a<end>"]
    counts = Counter(data[0].ids.tolist())
    assert [counts[token] for token in (1, 2, 3, VOCABULARY)] == [0, 5, 5, 4]


@pytest.mark.parametrize("header", [":\n", ":\n\n", ": "])
def test_a_reply_never_merges_with_the_end_of_its_prompt(load, header):
    merges = [("Ċ", "Ċ"), ("Ġ", "a")]  # These are two line breaks, and a space before "a".
    template = simple_template().replace(":", header)
    row = chat("q", "a", "r", "\nb", "s", "c", "t", "a")
    data, learnt = load(row, template=template, merges=merges)
    assert sorted(targets for _, targets in learnt) == ["\nb<end>", "a<end>", "a<end>", "c<end>"]
    tokenizer = make_tokenizer(template, merges=merges)
    in_use = [
        tokenizer.apply_chat_template(row["messages"][:at], add_generation_prompt=True)["input_ids"]
        for at in (1, 3, 5, 7)
    ]
    prompts = [document.ids[:start].tolist() for document in data for start, _ in target_runs(document)]
    assert sorted(prompts) == sorted(in_use)


def test_a_chat_may_open_with_a_greeting(load):
    template = simple_template(before="{{ messages[0].role[0] }}")
    data, learnt = load(chat("q", "a", first=[reply("Hello")]), template=template)
    assert learnt == [("a<turn>assistant:", "Hello<end>"), (f"a<turn>assistant:Hello<end>{ASKED}", "a<end>")]
    assert len(data) == 1


def long_chat(exchanges):
    turns = [
        (user(f"q{n}"), call(f"f{n}"), RESULT, reply(f"a{n}", weight=n % 7 != 3)) for n in range(exchanges)
    ]
    return messages(*chain.from_iterable(turns))


RECENT_ONLY = CALLS.replace("in messages", "in messages[-50:]")
THINKS_AFTER_TOOLS = CALLS.replace("assistant:", "assistant:{{ '?' if messages[-1].role == 'tool' }}")


@pytest.mark.parametrize(
    "template", [CALLS, RECENT_ONLY, THINKS_AFTER_TOOLS], ids=["one", "recent", "several"]
)
def test_a_long_chat_has_the_prompts_of_the_whole(load, template):
    row, tokenizer = long_chat(16), make_tokenizer(template)
    replies = [
        at for at, one in enumerate(row["messages"]) if one["role"] == "assistant" and one.get("weight", 1)
    ]
    in_use = [
        tokenizer.apply_chat_template(row["messages"][:at], tokenize=False, add_generation_prompt=True)
        for at in replies
    ]
    assert [prompt for prompt, _ in load(row, template=template)[1]] == in_use


def test_the_messages_rendered_grow_in_step_with_the_chat(load):
    rendered = []
    for exchanges in (50, 200):
        with mock.patch.object(
            ChatTemplate, "render", autospec=True, side_effect=ChatTemplate.render
        ) as render:
            assert len(load(long_chat(exchanges))[0]) == 1
        rendered.append(sum(len(one.args[1]) for one in render.call_args_list))
    assert rendered[1] < 4.5 * rendered[0]


def test_a_cut_chat_keeps_no_copies_of_its_start(load):
    data, learnt = load(chat(*["q", "<think>hm</think>a"] * 9), template=CUTS_REASONING, seq_len=40)
    assert (len(data), data.truncated, len(learnt)) == (1, 1, 1)


def test_a_model_may_have_a_template_of_its_own_for_tools(load):
    templates = {
        "default": simple_template(),
        "tool_use": CALLS.replace("tools or []", "tools").replace("<end>", "</s>"),
    }
    learnt = load(chat("q", "a"), messages(user("q"), call(), tools=[{"name": "tide"}]), template=templates)[
        1
    ]
    assert [targets for _, targets in learnt] == ["a<end>", '@tide{"port": "Orvane"}</s>']


def test_an_unlearnt_reply_that_shares_a_turn_stays_unlearnt(load):
    template = (
        "{% for m in messages %}{{ m.content }}{% if m.role == 'user' %}:"
        "{% elif loop.last or loop.nextitem.role == 'user' %}<end>{% endif %}{% endfor %}"
    )
    assert load(messages(user("q"), reply("a"), reply("bad", weight=0)), template=template)[1] == [
        ("q:", "a<end>")
    ]
