"""A chat template that takes the place of the model's own."""

import json

import pytest
from data_rows import call, chat, prompts_and_targets, user, write_rows
from tokenizer import BRACKETS, CALLS, TURNS, add_tokenizer, make_tokenizer, simple_template
from transformers import AutoTokenizer

from isoshard import InputError, load_data
from isoshard.model.hf.folder import ModelFolder


@pytest.fixture(params=["file", "model"])
def lend(request, tmp_path):
    """``lend(template)`` gives a Jinja file or a tokenizer's folder that has the template."""

    def save(template, **options):
        if request.param == "model":
            add_tokenizer(tmp_path / "other", template, **options)
            return tmp_path / "other"
        (tmp_path / "other.jinja").write_text(template)
        return tmp_path / "other.jinja"

    return save


def test_it_renders_chats_and_completions(model, lend):
    path = write_rows(
        model, {"messages": [user("q"), call()]}, {"prompt": "p", "completion": "c", "system": "s"}
    )
    data = load_data(path, model, chat_template=lend(CALLS))
    assert prompts_and_targets(data, make_tokenizer()) == [
        ("<turn>user:q<end><turn>assistant:", '@tide{"port": "Orvane"}<end>'),
        ("<turn>system:s<end><turn>user:p<end><turn>assistant:", "c<end>"),
    ]
    assert load_data(path, model, chat_template=lend(CALLS.replace("@", "#"))).digest != data.digest


def test_tokens_that_the_model_lacks_are_named(model, lend):
    template = simple_template(end="<|stop|>").replace("<turn>", "<|go|>")
    with pytest.raises(
        InputError, match=r"special tokens <\|go\|>, <\|stop\|>, which the model's tokenizer lacks"
    ):
        load_data(
            write_rows(model, chat("q", "a")),
            model,
            chat_template=lend(template, special=["<|go|>", "<|stop|>"]),
        )


def test_a_tag_that_is_plain_text_is_no_lack(model, lend):
    template = simple_template().replace("<turn>", "<|go|>")
    assert load_data(write_rows(model, chat("q", "a")), model, chat_template=lend(template)).targets == 2


@pytest.mark.parametrize("templates", [CALLS, {"default": CALLS, "rag": TURNS}], ids=["one", "named"])
def test_it_replaces_all_of_the_models_templates_in_a_copy(model, tmp_path, templates):
    add_tokenizer(model, {"default": TURNS, "tool_use": BRACKETS})
    add_tokenizer(tmp_path / "other", templates)
    (tmp_path / "copy").mkdir()
    ModelFolder.open(model).with_chat_template(tmp_path / "other").copy_description(tmp_path / "copy")
    assert AutoTokenizer.from_pretrained(tmp_path / "copy").chat_template == templates


def test_a_source_without_a_template_is_refused(model, tmp_path):
    add_tokenizer(tmp_path / "base", None)
    (tmp_path / "notes.txt").write_text("no template")
    for name, cause in (
        ("base", "has no default chat"),
        ("notes.txt", "is no Jinja"),
        ("gone.jinja", "No such file"),
    ):
        with pytest.raises(InputError, match=f"--chat-template .*{name}.*{cause}"):
            load_data(write_rows(model, chat("q", "a")), model, chat_template=tmp_path / name)


def test_it_reaches_a_runs_tokens_its_record_and_its_exports(model, tmp_path, cli):
    rows, run = write_rows(model, {"messages": [user("q"), call()]}), tmp_path / "run"
    command = ("train", model, rows, "--out", run, "--layout", "dp=1", "--device", "cpu", "--lora-rank", 1)
    assert "--chat-template" in cli(*command)[2]
    (file := tmp_path / "calls.jinja").write_text(CALLS)
    assert cli(*command, "--chat-template", file)[0] == 0
    assert json.loads((run / "run.json").read_text())["settings"]["chat template"] == {"default": CALLS}
    file.write_text(CALLS + "{# The tokens are the same. #}")
    assert "the chat template differs" in cli(*command, "--chat-template", file)[2]
    file.unlink()
    assert cli("export", run, tmp_path / "again")[0] == 0
    for export in (run / "model", tmp_path / "again"):
        assert AutoTokenizer.from_pretrained(export).chat_template == CALLS
