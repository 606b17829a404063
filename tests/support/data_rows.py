"""Writing rows to a file, and reading back what a model would learn from them."""

import json
from itertools import groupby

from tokenizer import TURNS, add_tokenizer, target_runs

from isoshard import load_data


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


def prompts_and_targets(data, tokenizer):
    """Returns each run of targets as text, with all that its document has before it."""
    return [
        (tokenizer.decode(document.ids[:start]), tokenizer.decode(document.ids[start:stop]))
        for document in data
        for start, stop in target_runs(document)
    ]


def call(name="tide", arguments=None, **fields):
    function = {"name": name, "arguments": arguments or {"port": "Orvane"}}
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"type": "function", "function": function}],
        **fields,
    }


def user(text, **fields):
    return {"role": "user", "content": text, **fields}


def reply(text, **fields):
    return {"role": "assistant", "content": text, **fields}
