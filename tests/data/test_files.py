"""The kinds of file, and folders of them."""

import gzip
import json
import pickle
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from data_rows import call, chat, contents, user, write_rows
from tokenizer import simple_template

from isoshard import InputError, load_data
from isoshard.data.cache import prepare
from isoshard.data.formats import rows as readers
from isoshard.model.hf.folder import ModelFolder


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


def test_parquet_gives_a_call_only_its_own_arguments(load, model):
    rows = [
        {"messages": [user("Tide?"), call()]},
        {"messages": [user("Boat?"), call("boat", {"pier": 2})]},
    ]
    assert load(*rows)[0].targets == 41
    for row, name in zip(rows, ("port", "pier"), strict=True):
        row["tools"] = [{"name": "f", "parameters": {"properties": {name: {"type": "string"}}}}]
    rows.append({"input_ids": [4, 5, 6, 7], "completion_mask": [0, 1, 0, 1], "seq_lengths": [2, 2]})
    columns = {name: [row.get(name) for row in rows] for row in rows for name in row}
    pyarrow.parquet.write_table(pyarrow.table(columns), model.parent / "table.parquet")
    assert load_data(model.parent / "table.parquet", model).digest == load(*rows)[0].digest


@pytest.mark.parametrize(
    ("names", "train", "held_out"),
    [
        (["test-00000-of-00001", "train-00000-of-00002", "train-00001-of-00002"], [1, 2], [0]),
        (["en/test/0", "en/train/0", "en/validation/0"], [1], [2]),
        (["extra", "test_sft", "train_sft"], [0, 2], [1]),
        (["data", "test"], [0], [1]),
        (["contest", "test-pilots", "trains"], [0, 1, 2], [0, 1, 2]),
        (["train"], [0], "only a train split"),
        (["dev", "test"], "only a test and a validation split", [0]),
    ],
)
def test_a_folder_stands_for_one_split(model, names, train, held_out):
    folder = model.parent / "data"
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(model, {"input_ids": [number, 9]}, name=f"data/{name}.jsonl")
    for split, expected in (("train", train), ("held-out", held_out)):
        if isinstance(expected, str):
            with pytest.raises(InputError, match=expected):
                prepare([folder], ModelFolder.open(model), None, split)
            continue
        data = prepare([folder], ModelFolder.open(model), None, split)
        assert [document.ids[0] for document in data] == expected
        skipped = [str(folder / f"{name}.jsonl") for at, name in enumerate(names) if at not in expected]
        assert data.notes() == [
            f"{len(skipped)} files of other splits were skipped: {', '.join(skipped)}"
        ] * bool(skipped)


def test_a_document_knows_its_file_and_line(model):
    first = model.parent / "a.jsonl"
    first.write_text(
        '\n{"input_ids": [1, 2, 3, 4], "seq_lengths": [2, 2]}\n{"input_ids": []}\n{"text": "abcde"}'
    )
    second = model.parent / "b.json"
    second.write_text('[\n{"input_ids": [1, 2]},\n\n{"input_ids": [1, 2, 3, 4, 5]}]')
    data = pickle.loads(pickle.dumps(load_data([first, second], model, seq_len=4)))
    assert [data.place(index) for index in range(len(data))] == [
        *[f"{first}, line 2"] * 2,
        *[f"{first}, line 4"] * 2,
        f"{second}, row 1, line 2",
        f"{second}, row 2, line 4",
    ]
    assert data.notes()[0] == "1 rows lost their end to --seq-len 4"
    renamed = first.rename(model.parent / "c.jsonl")
    assert load_data([renamed, second], model, seq_len=4).place(0) == f"{renamed}, line 2"


def test_a_parquet_map_is_an_object(load, model):
    row = chat("q", "a") | {"chat_template_kwargs": {"title": "Sir"}}
    expected, learnt = load(row, template=simple_template(before="{{ title }}"))
    arguments = pyarrow.array([[("title", "Sir")]], pyarrow.map_(pyarrow.string(), pyarrow.string()))
    table = pyarrow.table({"messages": [row["messages"]], "chat_template_kwargs": arguments})
    pyarrow.parquet.write_table(table, model.parent / "table.parquet")
    assert learnt[0][0].startswith("Sir<turn>")
    assert load_data(model.parent / "table.parquet", model).digest == expected.digest
