"""Models from the hub, against a stand-in for its client."""

import shutil
import sys
from unittest import mock

import pytest
from huggingface_hub import file_download
from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars
from oracle import make_model
from runs import DOCUMENTS, OPTIONS, contents, edit_weight, record, write_documents

from isoshard.model.hf.folder import ModelFolder

FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It has two commits, of which ``newest`` is the one that it gives by default."""

    def download(name, revision, allow_patterns):
        if hub.failures:
            hub.failures -= 1
            file_download.logger.warning("Trying again...")
            raise ConnectionDroppedError("peer closed connection\nwithout sending the whole body")
        commit = revision or hub.newest
        (cached := tmp_path / "cache" / commit).mkdir(parents=True, exist_ok=True)
        for file in (file for pattern in allow_patterns for file in (tmp_path / commit).glob(pattern)):
            shutil.copy(file, cached)
        hub.bars += not are_progress_bars_disabled()
        return str(cached)

    shutil.copytree(make_model(tmp_path / FIRST), tmp_path / SECOND)
    edit_weight(tmp_path / SECOND, "model.norm.weight", 0, 2.0)
    hub = mock.Mock(side_effect=download, newest=FIRST, failures=0, bars=0)
    monkeypatch.setattr("huggingface_hub.snapshot_download", hub)
    monkeypatch.setattr("isoshard.model.hf.hub.time", mock.Mock())
    return hub


class ConnectionDroppedError(Exception):
    """Like the errors of the hub's HTTP client, this is no ``OSError``."""


def test_a_run_resumes_and_exports_on_the_commit_that_it_began_with(cli, hub, tmp_path):
    data, run = write_documents(tmp_path / "data.jsonl", DOCUMENTS), tmp_path / "run"
    command = "train", "some/model", data, *OPTIONS, "--lora-rank", 2, "--out", run, "--steps"
    assert cli(*command, 1)[0] == 0
    hub.newest = SECOND
    assert cli(*command, 2)[0] == cli("export", run, tmp_path / "out")[0] == 0
    assert record(run)["commit"] == FIRST
    assert contents(tmp_path / "out") == contents(run / "model")
    assert ModelFolder.open("some/model").commit == SECOND


def test_a_dropped_download_is_retried_and_then_told_in_one_line(cli, hub, caplog):
    hub.failures = 2
    assert ModelFolder.open("some/model").stored
    hub.failures = 3
    status, _, stderr = cli("bench", "some/model")
    assert (status, stderr.count("\n"), "peer closed connection" in stderr) == (1, 1, True)
    assert "Trying again" not in caplog.text


def test_only_weights_that_are_not_cached_show_progress(hub, monkeypatch):
    monkeypatch.setattr(sys, "stderr", mock.Mock(isatty=lambda: True))
    enable_progress_bars()  # An earlier test may have had Transformers turn them off.
    ModelFolder.open("some/model")
    assert hub.bars == 1
    ModelFolder.open("some/model")
    assert hub.bars == 1
