"""Writing rows to a file, and reading back what a model would learn from them."""

import json
from itertools import groupby

from tokenizer import TURNS, add_tokenizer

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
