"""Every chat template that TRL ships gives exactly the replies, or refuses the chat with the cause."""

import json
import re
from contextlib import suppress
from datetime import datetime
from importlib.metadata import distribution
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
from data_rows import reply, user
from jinja2 import TemplateError
from tokenizer import make_tokenizer, target_runs
from transformers.utils.chat_template_utils import render_jinja_template

from isoshard import InputError
from isoshard.data.formats.chat_tokens import ChatEncoder
from isoshard.data.formats.dialects import to_chat

FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
SOURCES = {file.stem: file.read_text() for file in sorted(FOLDER.glob("*.jinja"))}
TAG = re.compile(r"<[|｜][^<>\s'\"]+>|<[\w/]+\|?>|\[/?[A-Z_]{4,}\]")  # noqa: RUF001 (DeepSeek's bar)
NOT_SPECIAL = re.compile(r"</?(think|tool_call|tool_response|tools|function\w*|parameter\w*|arg_\w+)>")


def call(name, port):
    function = {"name": name, "arguments": {"port": port}}
    return reply("", tool_calls=[{"type": "function", "id": f"call{name[-5:]}", "function": function}])


def result(name, text):
    return {"role": "tool", "name": name, "tool_call_id": f"call{name[-5:]}", "content": text}


def tool(name):
    port = {"type": "string", "description": "A port."}
    parameters = {"type": "object", "properties": {"port": port}, "required": ["port"]}
    return {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": parameters}}


# Each text that a chat says is a word that begins with "zz", and stands in it once.
SYSTEM = {"role": "system", "content": "zzrules"}
ONE, TWO = [user("zzask1"), reply("zzsay1")], [user("zzask2"), reply("zzsay2")]
TIDES = [user("zzask1"), call("zztides", "zzorvane"), result("zztides", "zzhigh"), reply("zzsay1")]
BOATS = [user("zzask2"), call("zzboats", "zzkelm"), result("zzboats", "zznone"), reply("zzsay2")]
TOOLS = [tool("zztides"), tool("zzboats")]
REASONED = [user("zzask1"), reply("zzsay1", reasoning_content="zzwhy1")]
REASONED += [user("zzask2"), reply("zzsay2", reasoning_content="zzwhy2")]
INLINE = [user("zzask1"), reply("<think>\nzzwhy1\n</think>\n\nzzsay1")]
INLINE += [user("zzask2"), reply("<think>\nzzwhy2\n</think>\n\nzzsay2")]
THINKING = {"enable_thinking": True, "thinking": True}
CHATS = {
    "plain": {"messages": ONE},
    "plain turns": {"messages": [*ONE, *TWO, user("zzask3"), reply("zzsay3")]},
    "plain unanswered": {"messages": [*ONE, user("zzask2")]},
    "system": {"messages": [SYSTEM, *ONE]},
    "system turns": {"messages": [SYSTEM, *ONE, *TWO]},
    "call": {"messages": TIDES[:2], "tools": TOOLS},
    "call turns": {"messages": [SYSTEM, *TIDES, *BOATS], "tools": TOOLS},
    "call without tools": {"messages": TIDES},
    "reasoning": {"messages": REASONED[:2]},
    "reasoning turns": {"messages": REASONED, "chat_template_kwargs": THINKING},
    "inline reasoning": {"messages": INLINE[:2]},
    "inline reasoning turns": {"messages": INLINE, "chat_template_kwargs": THINKING},
}


@pytest.fixture(scope="module")
def tokenizer():
    tags = sorted({tag for source in SOURCES.values() for tag in TAG.findall(source)})
    tokenizer = make_tokenizer(special=[tag for tag in tags if not NOT_SPECIAL.fullmatch(tag)])
    tokenizer.add_tokens([tag for tag in tags if NOT_SPECIAL.fullmatch(tag)])
    tokenizer.backend_tokenizer.no_truncation()
    return tokenizer


def learnt(encoder, tokenizer, row):
    """Returns the prompt and the text of each reply that is learnt."""
    pairs = []
    for transcript in encoder.render(to_chat(row, "messages")).transcripts:
        encoding = tokenizer.backend_tokenizer.encode(transcript.text, add_special_tokens=False)
        for document in encoder.documents(transcript, encoding):
            ids = document.ids.tolist()
            pairs += [
                (tokenizer.decode(ids[:a]), tokenizer.decode(ids[a:b])) for a, b in target_runs(document)
            ]
    return pairs


def words(value):
    return re.findall(r"zz[a-z]+\d?", str(value))


def forms(messages):
    """Yields the chat in each of the spellings that some template reads."""
    for as_parts, as_strings, inline in product((False, True), repeat=3):
        form = json.loads(json.dumps(messages))
        for message in form:
            for one in message.get("tool_calls", []) if as_strings else ():
                one["function"]["arguments"] = json.dumps(one["function"]["arguments"])
            if inline and "reasoning_content" in message:
                message["content"] = (
                    f"<think>\n{message.pop('reasoning_content')}\n</think>\n\n{message['content']}"
                )
            elif inline and "</think>" in message["content"]:
                message["reasoning_content"], message["content"] = words(message["content"])
            if as_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
        yield form


def prompts_in_use(tokenizer, source, row, index):
    for form in forms(row["messages"][:index]):
        with suppress(TypeError, TemplateError):
            yield tokenizer.apply_chat_template(
                form,
                row.get("tools"),
                chat_template=source,
                tokenize=False,
                add_generation_prompt=True,
                **row.get("chat_template_kwargs", {}),
            )


def marked_by_twin(tokenizer, twin, row):
    """Returns the text within the twin's generation markers."""
    for form in forms(row["messages"]):
        with suppress(TypeError, TemplateError):
            (text,), (spans,) = render_jinja_template(
                [form],
                row.get("tools"),
                chat_template=twin,
                return_assistant_tokens_mask=True,
                **tokenizer.special_tokens_map,
            )
            if set(words(form)) <= set(words(text)):
                return text[spans[0][0] : spans[-1][1]]
    raise AssertionError("the twin takes no form of the chat")


@pytest.fixture(autouse=True)
def fixed_date():
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime(2024, 7, 26)
        yield


def test_trl_ships_the_templates():
    assert len(SOURCES) > 200


@pytest.mark.parametrize("name", SOURCES)
def test_each_reply_is_learnt_once_after_its_own_prompt_or_the_chat_is_refused(tokenizer, name):
    encoder, twin = ChatEncoder(tokenizer, SOURCES[name]), SOURCES.get(f"{name}_training")
    for kind, row in CHATS.items():
        try:
            pairs = learnt(encoder, tokenizer, row)
        except InputError as error:
            pairs, refusal = None, str(error)
        if pairs is None:
            assert not kind.startswith("plain"), refusal
            assert re.search("(leaves out|refuses this|without any).*--chat-template", refusal)
            continue
        replies = [index for index, message in enumerate(row["messages"]) if message["role"] == "assistant"]
        assert len(pairs) == len(replies), kind
        for index, (prompt, text) in zip(replies, pairs, strict=True):
            assert prompt in prompts_in_use(tokenizer, SOURCES[name], row, index), (kind, index)
            assert set(words(text)) == set(words(row["messages"][index])), (kind, index)
            assert text.count("zzsay") + text.count("zzwhy") == len(
                re.findall("zzsay|zzwhy", str(row["messages"][index]))
            )
            assert text.count("<think>") + prompt.rstrip().endswith("<think>") <= 1, (kind, index)
            # The model is stopped by the reply's last token, and by none before it.
            stops = [
                token in encoder.end_tokens for token in tokenizer.encode(text, add_special_tokens=False)
            ]
            assert stops.index(True) == len(stops) - 1, (kind, index)
        assert set(words([row["messages"][: replies[-1]], row.get("tools")])) <= set(words(pairs)), kind
        if twin and kind in ("plain", "call", "reasoning"):
            assert_marked(*pairs[0], marked_by_twin(tokenizer, twin, row))


def assert_marked(prompt, text, marked):
    """A twin may also mark the end of the prompt and of the chat. OLMo's ends all replies alike."""
    prompt, text, marked = (part.strip().replace("<|im_end|>", "</s>") for part in (prompt, text, marked))
    before, found, after = marked.partition(text)
    assert found
    assert prompt.endswith(before.rstrip())
    assert after.strip() in ("", "</s>")
