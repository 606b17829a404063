"""Files to documents to steps."""

import gzip
import json
import shutil
from itertools import groupby
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import edit_config, make_model
from tokenizer import BRACKETS, TURNS, VOCABULARY, add_tokenizer

from isoshard import Document, InputError, load_data
from isoshard.data.formats import rows as readers
from isoshard.engine.step_plan import plan_step
from isoshard.model.hf.folder import ModelFolder
from isoshard.objectives.examples import to_examples


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), vocab_size=VOCABULARY)


@pytest.fixture
def model(original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "model")
    add_tokenizer(folder)
    return folder


def write_rows(model, *rows, name="rows.jsonl"):
    path = model.parent / name
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chat(*contents, first=()):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
    return {"messages": [*first, *turns]}


def text_and_targets(model, row, template=TURNS):
    tokenizer = add_tokenizer(model, template)
    (document,) = load_data(write_rows(model, row), model)
    runs = groupby(document.labels[1:].tolist(), key=lambda label: label != -100)
    return tokenizer.decode(document.ids), [
        tokenizer.decode(list(ids)) for is_target, ids in runs if is_target
    ]


def contents(dataset):
    return [(document.ids.tolist(), document.labels.tolist()) for document in dataset]


def test_text_ends_with_the_end_token_even_if_that_is_the_padding(model):
    assert text_and_targets(model, {"text": "né 🙂"}) == ("<s>né 🙂</s>", ["né 🙂</s>"])


def test_prompt_and_completion(model):
    assert text_and_targets(model, {"prompt": "2+2=", "completion": "4"}) == ("<s>2+2=4</s>", ["4</s>"])
    assert text_and_targets(model, {"prompt": "?", "completion": ""}) == ("<s>?</s>", ["</s>"])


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


def test_text_is_cut_into_pieces_and_other_rows_only_on_request(model):
    path = model.parent / "book.txt"
    path.write_text("abc\n" * 300)
    whole, pieces = load_data(path, model), load_data(path, model, seq_len=100)
    assert [len(document) for document in whole] == [512, 512, 178]
    assert [len(document) for document in pieces] == [100] * 12 + [2]
    assert [i for d in pieces for i in d.ids] == [i for d in whole for i in d.ids]

    rows = write_rows(model, {"input_ids": [1, 2]}, {"input_ids": [3] * 600})
    with pytest.raises(InputError, match=r"line 2: 600 tokens are more than the model's 512 .* --seq-len"):
        load_data(rows, model)
    cut = load_data(rows, model, seq_len=5)
    assert ([len(document) for document in cut], cut.truncated, pieces.truncated) == ([2, 5], 1, 0)


def test_every_format_gives_the_same_documents(model):
    rows = [{"text": "é\u2028"}, chat("q", "a"), {"prompt": "p", "completion": "c"}, {"input_ids": [4, 5]}]
    expected, folder = contents(load_data(write_rows(model, *rows), model)), model.parent
    lines = [json.dumps(row | {"id": 1}, ensure_ascii=False) for row in rows]
    (folder / "windows.JSONL").write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    (folder / "array.json").write_text(json.dumps(rows, indent=2))
    write_rows(model, *rows, name="lines.json")
    columns = {name: [row.get(name) for row in rows] for row in rows for name in row}
    pyarrow.parquet.write_table(pyarrow.table(columns), folder / "table.parquet")
    for name in ("windows.JSONL", "array.json", "lines.json", "table.parquet"):
        assert contents(load_data(folder / name, model)) == expected, name
    assert contents(load_data([folder / "array.json", folder / "lines.json"], model)) == expected * 2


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


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"\n", "is empty"),
        ("a.txt", b"caf\xe9", "not UTF-8"),
        ("a.txt", "text".encode("utf-16"), "not UTF-8"),
        ("a.csv", b"text", "must end in"),
        ("a.parquet", b"text", "not a readable Parquet"),
        ("a.jsonl", json.dumps(chat("unanswered")).encode(), "no row has a target"),
        ("a.jsonl", None, "does not exist"),
    ],
)
def test_a_bad_file_is_named(model, name, content, message):
    if content is not None:
        (model.parent / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load_data(model.parent / name, model)


def test_the_cache_is_keyed_on_content_tokenizer_template_and_length(model):
    path = write_rows(model, chat("q", "a"))
    first = load_data(path, model)
    with mock.patch("isoshard.data.store.Encoder", side_effect=AssertionError):
        assert load_data(shutil.copy(path, model.parent / "renamed.jsonl"), model) == first
    assert first.folder.stat().st_mode & 0o077 == 0

    others = [load_data(path, model, seq_len=100), load_data(write_rows(model, chat("q", "b")), model)]
    add_tokenizer(model, BRACKETS)
    others.append(load_data(path, model))
    (model / "tokenizer.json").write_text((model / "tokenizer.json").read_text() + " ")
    others.append(load_data(path, model))
    assert len({data.folder for data in (first, *others)}) == 5


def test_steps_take_whole_documents_and_each_epoch_has_its_own_order(model):
    lengths = [4, 5, 2, 30, 3, 7, 6]
    data = load_data(write_rows(model, *({"input_ids": [1] * n} for n in lengths)), model)

    def steps(**options):
        return [[len(document) for document in step] for step in data.steps(10, **options)]

    assert steps() == [[4, 5], [2], [30], [3, 7], [6]]
    orders = [
        [n for step in steps(seed=s, epoch=e) for n in step] for s, e in ((0, 0), (0, 0), (0, 1), (1, 0))
    ]
    assert all(sorted(order) == sorted(lengths) for order in orders)
    assert orders[0] == orders[1] != orders[2] != orders[3] != orders[0]


@given(st.lists(st.integers(2, 300), max_size=40), st.integers(1, 5), st.integers(1, 400))
def test_a_plan_places_each_document_once(original, lengths, replicas, micro_tokens):
    folder = ModelFolder.open(original)
    documents = to_examples([Document([1] * length) for length in lengths], folder, None)
    plan = plan_step(documents, folder.architecture, replicas, micro_tokens)
    batches = [batch for replica in plan for batch in replica]
    assert sorted(id(document) for batch in batches for document in batch) == sorted(map(id, documents))
    assert [len(replica) for replica in plan] == [len(plan[0])] * replicas
    assert all(len(batch) == 1 or sum(map(len, batch)) <= micro_tokens for batch in batches)


def test_a_plan_balances_work_and_not_counts(original):
    documents = [Document([1] * length) for length in (400, *[50] * 12)]
    folder = ModelFolder.open(original)
    plan = plan_step(to_examples(documents, folder, None), folder.architecture, 2, 1000)
    assert [len(replica[0]) for replica in plan] == [1, 12]


CLEAN = [
    chat("Héllo 🙂", "שלום", "再见", "é", first=[{"role": "system", "content": "Be brief."}]),
    chat("a\n\nb", "c"),
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in CLEAN)
SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt"}


def restyled(change):
    return "".join(json.dumps(change(row["messages"])) + "\n" for row in CLEAN)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", "".join(f"\ufeff{line}\r\n\r\n" for line in LINES.splitlines())),
        ("a.jsonl", LINES.replace("\n", "\r")),
        ("a.JSONL.GZ", LINES),
        ("a.json.gz", json.dumps(CLEAN, indent=2)),
        ("a.json", "\n".join(json.dumps(row, indent=2) for row in CLEAN)),
        ("a.json", " " * 70_000 + json.dumps([row | {"notes": "x" * 200_000} for row in CLEAN])),
        (
            "a.jsonl",
            restyled(
                lambda turns: {
                    "conversations": [{"from": SHAREGPT[t["role"]], "value": t["content"]} for t in turns]
                }
            ),
        ),
        (
            "a.jsonl",
            restyled(
                lambda turns: {
                    "messages": [
                        t | {"content": [{"type": "text", "text": c} for c in t["content"]]} for t in turns
                    ]
                }
            ),
        ),
        (
            "a.jsonl",
            json.dumps(
                {
                    "system": "Be brief.",
                    "history": [["Héllo 🙂", "שלום"]],
                    "instruction": "再见",
                    "input": "",
                    "output": "é",
                }
            )
            + "\n"
            + json.dumps({"instruction": "a", "input": "b", "output": "c", "text": "abc"}),
        ),
    ],
    ids=["marks", "cr", "gzip", "array", "indented", "long", "sharegpt", "parts", "alpaca"],
)
def test_other_ways_of_saving_the_same_chats(model, name, text):
    path = model.parent / name
    path.write_bytes((gzip.compress if name.lower().endswith(".gz") else bytes)(text.encode()))
    assert contents(load_data(path, model)) == contents(load_data(write_rows(model, *CLEAN), model))


def test_a_folder_stands_for_its_data_files_in_order(model):
    for name in ("data/run", "elsewhere"):
        (model.parent / name).mkdir(parents=True)
    (model.parent / "data" / "license").symlink_to(model.parent / "elsewhere")
    for name, row in zip(("data/a.jsonl", "data/license/readme.json"), CLEAN, strict=True):
        write_rows(model, row, name=name)
    for name in (
        "README.md",
        "LICENSE.txt",
        ".DS_Store",
        "_SUCCESS",
        "run/.isoshard-lock",
        "run/metrics.jsonl",
    ):
        (model.parent / "data" / name).write_text("not data")
    assert contents(load_data(model.parent / "data", model)) == contents(
        load_data(write_rows(model, *CLEAN), model)
    )
    (model.parent / "data" / "more.csv").write_text("text\nwould be lost")
    with pytest.raises(InputError, match=r"more\.csv: data files must end in"):
        load_data(model.parent / "data", model)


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


ROW = b'{"text": "fine"}'


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", ROW + b'\n\n{"text": "caf\xe9"}', "line 3: this is not UTF-8"),
        ("a.txt", b"fine\n" * 20_000 + b"caf\xe9", "line 20001: this is not UTF-8"),
        ("a.txt", "fine".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(ROW * 9)[:-12], "gzip file is damaged or cut off"),
        ("a.json", b"[\n" + ROW + b",\n" + ROW, "line 3: not valid JSON"),
        ("a.json", b"[\n" + ROW + b",\n]", "line 3: not valid JSON"),
        ("a.json", b"[" + ROW + b"]\n[" + ROW + b"]", "line 2: not valid JSON: Extra data"),
        ("a.json", b"[\n" + ROW + b',\n{"txet": 1}]', "row 2, line 3: a row needs"),
        ("a.json", b"[ ]", "is empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n", "is empty"),
        (
            "a.jsonl",
            b'{"text": "a", "x": ' + b"[" * 101 + b"1" + b"]" * 101 + b"}",
            "line 1: .*limit of 100 levels",
        ),
        ("a.jsonl", b'{"text": "' + b"a" * 300_000 + b'"}', "line 1: the row is longer than the limit"),
        ("a.json", b'[{"text": "' + b"a" * 900_000, "line 1: the row is longer than the limit"),
        ("a.jsonl", json.dumps(chat([{"type": "image_url"}], "a")).encode(), "line 1: .*type 'image_url'"),
        (
            "a.jsonl",
            b'{"instruction": "a", "output": "b", "completion": "b"}',
            "both instruction and completion",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_its_line(model, name, data, message):
    (model.parent / name).write_bytes(data)
    with (
        mock.patch.object(readers, "MAX_ROW_CHARACTERS", 200_000),
        pytest.raises(InputError, match=message) as raised,
    ):
        load_data(model.parent / name, model)
    assert str(raised.value).count(name) == 1


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-bert/bert-base-uncased", "sentencepiece"])
def test_a_long_text_in_windows_has_the_tokens_of_the_whole(tmp_path, name):
    import random

    from tokenizers import Tokenizer, models, normalizers, trainers
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    draw = random.Random(0)
    words = [
        "the",
        " quick",
        " brown",
        "  ",
        "\n\n",
        "'s",
        "1234567",
        "é",
        "e\u0301",
        "🙂",
        "你好世界" * 300,
        "=" * 1500,
        " " * 900,
    ]
    text = "".join(draw.choices(words, [60] * 10 + [1] * 3, k=20_000))
    if name == "sentencepiece":  # as Llama 2's: a mark before the text, and no cut into words
        backend = Tokenizer(models.BPE())
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.train_from_iterator(
            text[:30_000].split("\n\n"), trainers.BpeTrainer(vocab_size=200, special_tokens=["</s>"])
        )
        name = make_model(tmp_path / "model", vocab_size=200)
        PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    (tmp_path / "long.txt").write_text(text)
    with mock.patch("isoshard.data.formats.windows.WINDOW", 2000):
        data = load_data(tmp_path / "long.txt", name, seq_len=500)
    expected = tokenizer(text)["input_ids"] + [tokenizer.eos_token_id] * (tokenizer.eos_token_id is not None)
    assert [token for document in data for token in document.ids.tolist()] == expected
    assert {len(document) for document in data[:-1]} == {500}


def test_a_repetitive_text_is_still_cut_into_windows():
    from transformers import AutoTokenizer

    from isoshard.data.formats.windows import WINDOW, windows

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2").backend_tokenizer
    for pattern in ("The quick brown fox. ", "a ", "你好。"):
        cut = windows([pattern * 1000] * 100, lambda text: tokenizer.encode(text).ids)
        assert max(len(window.text) for window in cut) < 2 * WINDOW


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day(model):
    tokenizer = add_tokenizer(model, "{{ strftime_now('%d %b %Y') }}" + TURNS)
    (document,) = load_data(write_rows(model, chat("a", "b")), model)
    assert tokenizer.decode(document.ids).startswith("26 Jul 2024")
