"""The docs' examples, run in order with a tiny model in place of the named one, and their links."""

import re
import shlex
from pathlib import Path

import pytest
from oracle import make_model
from tokenizer import VOCABULARY, add_tokenizer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if {"python", "sh"} & dict(blocks(page)).keys()],
    ids=lambda page: page.name,
)
def test_examples(page, cli, tmp_path, monkeypatch):
    model = make_model(tmp_path / "tiny", vocab_size=VOCABULARY)
    add_tokenizer(model)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in blocks(page):
        code = code.replace(MODEL, str(model))
        if language == "python":
            exec(code, names)
        for line in code.splitlines() if language == "sh" else ():
            program, *arguments = shlex.split(line, comments=True)
            status, _, errors = cli(*arguments)
            assert (program, status) == ("isoshard", 0), errors


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_blocks_are_labelled_and_links_lead_somewhere(page):
    assert {language for language, _ in blocks(page)} <= {"python", "sh", "text", "json"}
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_table_has_rows(page):
    assert not re.search(r"^\|[ |-]+\|\n(?!\|)", page.read_text(), re.MULTILINE)
