"""Steps that are not finite, and getting past them."""

import pytest
from oracle import make_documents, make_model
from runs import assert_same_run, edit_weight, metrics, record, saved, write_documents
from safetensors.torch import load_file


@pytest.mark.parametrize("rate", [1e30, 1e39])
def test_what_is_not_finite_reaches_no_checkpoint(train, tmp_path, rate):
    status, stderr = train(9, "--precision", "fp32", "--lr", rate, "--save-every", 1)
    assert (status, "try a lower rate" in stderr, (tmp_path / "run" / "model").exists()) == (1, True, False)
    files = list((tmp_path / "run").glob("checkpoints/*/*.safetensors"))
    assert len(files) == (rate < 1e38)
    assert all(x.isfinite().all() for file in files for x in load_file(file).values())


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    """A model, and five rows of a step each. It overflows on the third."""
    folder = tmp_path_factory.mktemp("poisoned")
    model = make_model(folder / "model", "gpt2", tie_word_embeddings=False)
    edit_weight(model, "transformer.wte.weight", 96, 1.7e308)
    edit_weight(model, "transformer.wpe.weight", 21, 1.7e308)
    documents = make_documents([20, 20, 23, 20, 20], vocabulary=96)
    documents[2].ids[21] = 96
    return {"model": model, "data": write_documents(folder / "data.jsonl", documents)}


@pytest.mark.parametrize("layout", ["dp=1", "pp=2"])
def test_the_state_before_a_bad_step_is_saved_and_the_step_can_be_skipped(train, poisoned, tmp_path, layout):
    run = tmp_path / "run"
    status, stderr = train(5, "--no-shuffle", "--layout", layout, **poisoned)
    assert (status, saved(run), len(metrics(run))) == (1, ["step-00000002"], 2)
    (row,) = record(run)["not_finite"]["rows"]
    assert row.startswith(str(poisoned["data"]))
    assert row.endswith(" 3")
    assert all(words in stderr for words in ("step 3: the loss is nan", row, "--skip-step 3"))
    assert "2 of the run's 5 steps are done" in train(5, "--no-shuffle", "--skip-step", 2, **poisoned)[1]

    assert train(3, "--no-shuffle", "--skip-step", 3, **poisoned)[0] == 0
    assert train(5, "--no-shuffle", **poisoned)[0] == 0
    assert record(run)["skipped_steps"] == [3]
    assert [line.get("skipped", False) for line in metrics(run)] == [False, False, True, False, False]
    assert train(5, "--no-shuffle", "--skip-step", 3, out="unbroken", **poisoned)[0] == 0
    assert_same_run(run, tmp_path / "unbroken")


def test_only_a_stuck_run_may_lower_its_rate(train, poisoned, tmp_path):
    train(2, "--no-shuffle", **poisoned)
    assert "--lr was 0.01" in train(5, "--no-shuffle", "--lr", 0.001, **poisoned)[1]
    assert train(5, "--no-shuffle", **poisoned)[0] == 1
    assert "--lr was 0.01" in train(5, "--no-shuffle", "--lr", 0.1, **poisoned)[1]
    assert train(5, "--no-shuffle", "--lr", 0.001, "--skip-step", 3, **poisoned)[0] == 0
    assert [line["lr"] for line in metrics(tmp_path / "run")] == [0.01] * 2 + [0.001] * 3
    assert record(tmp_path / "run")["rate_changes"] == [{"after_step": 2, "--lr": [0.01, 0.001]}]
    assert "--lr was 0.001" in train(6, "--no-shuffle", "--lr", 0.0001, **poisoned)[1]


@pytest.mark.parametrize(("rate", "layout"), [(1e30, "dp=1"), (1e30, "dp=2"), (1e39, "dp=1")])
def test_a_lower_rate_goes_back_past_weights_that_diverged(train, tmp_path, rate, layout):
    assert train(3, "--precision", "fp32", "--lr", rate)[0] == 1
    assert train(3, "--precision", "fp32", "--layout", layout)[0] == 0
    assert train(3, "--precision", "fp32", "--layout", layout, out="unbroken")[0] == 0
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert record(tmp_path / "run")["rate_changes"] == [{"after_step": 0, "--lr": [rate, 0.01]}]
    assert sum(name.startswith("diverged-") for name in saved(tmp_path / "run")) == (rate < 1e38)


def test_a_loss_that_is_not_finite_is_an_error_of_eval(cli, poisoned):
    status, stdout, stderr = cli("eval", *poisoned.values(), "--json", "--precision", "fp64")
    assert (status, stdout, "the loss is nan" in stderr) == (1, "", True)


def test_held_out_rows_that_overflow_cost_no_training(train, poisoned, tmp_path):
    data = write_documents(tmp_path / "sound.jsonl", make_documents([20] * 3, vocabulary=96))
    status, stderr = train(
        3, "--eval-data", poisoned["data"], "--eval-every", 1, model=poisoned["model"], data=data
    )
    assert (status, stderr.count("the loss is nan"), (tmp_path / "run" / "model").exists()) == (1, 3, True)
    assert ["eval_loss" in line for line in metrics(tmp_path / "run")] == [False] * 3
