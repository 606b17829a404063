"""Each command with each objective, and the options that choose one."""

import json
import math
import shutil
from unittest import mock

import pytest
from losses import logprobs_of, reference_figures, write_rows
from oracle import config_only, edit_config, load_reference, make_model
from runs import OPTIONS, assert_same_run, edit_weight, metrics, record
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import isoshard
from isoshard.commands import charts
from isoshard.commands.launch import Launch

FIGURES = {
    "dpo": ["accuracy", "margin"],
    "grpo": ["reward", "kl"],
    "reward": ["accuracy", "margin"],
    "classify": ["accuracy"],
    "distill": [],
}
LAYOUTS = {"dpo": "pp=2", "grpo": "cp=2", "reward": "tp=2", "classify": "fsdp=2", "distill": "tp=2"}
JOB = OPTIONS[: OPTIONS.index("--lr")]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("teacher"), "qwen3")


@pytest.fixture(params=FIGURES)
def objective(request, teacher):
    """An objective's name, and the options that choose it."""
    more = {"grpo": ["--beta", 0.2], "distill": ["--teacher", teacher]}.get(request.param, [])
    return request.param, ["--objective", request.param, *more]


@pytest.mark.parametrize("lora", [[], ["--lora-rank", 2]], ids=["whole", "lora"])
def test_train_resume_and_eval(command, model, teacher, tmp_path, objective, lora):
    (name, choice), run = objective, tmp_path / "run"
    data, held_out = write_rows(tmp_path / "a.jsonl", name), write_rows(tmp_path / "b.jsonl", name, 5, seed=1)
    train = "train", model, data, *choice, *OPTIONS, *lora, "--eval-data", held_out, "--eval-every", 2
    with mock.patch("isoshard.commands.metrics.plot", side_effect=charts.plot if lora else None) as plot:
        command(*train, "--out", tmp_path / "unbroken", "--steps", 4)
    with mock.patch("isoshard.commands.metrics.plot"):
        command(*train, "--out", run, "--steps", 2)
    command(*train, "--out", run, "--steps", 4, "--layout", LAYOUTS[name])
    assert_same_run(run, tmp_path / "unbroken")

    names, last = ["loss", *FIGURES[name]], metrics(run)[-1]
    logged = {*names, *(f"eval_{x}" for x in names)}
    assert logged <= last.keys() & set(EventAccumulator(str(run / "tensorboard")).Reload().Tags()["scalars"])
    assert list(plot.call_args.args[1]) == FIGURES[name]

    # The held-out figures are those of the exported model, with the run's own starting model.
    rows = next(isoshard.load_data(held_out, model, objective=name).row_steps(10**6))
    base = load_reference(model)
    starting = [[logprobs_of(base, x).detach() for x in row.documents] for row in rows]
    beta = record(run)["settings"]["--beta"]
    expected = reference_figures(
        name, load_reference(run / "model"), rows, starting, beta, load_reference(teacher)
    )
    expected["loss"] = expected["loss"].item()
    assert {x: last[f"eval_{x}"] for x in names} == pytest.approx(expected, rel=1e-9)
    printed = json.loads(command("eval", run / "model", held_out, *choice, *JOB, "--json")[0])
    assert printed.pop("targets") > 0
    assert printed == pytest.approx(expected, rel=1e-9)


def test_verify_plan_and_bench(command, model, tmp_path, objective):
    name, choice = objective
    for data in ([], [write_rows(tmp_path / "rows.jsonl", name), "--lora-rank", 2]):
        report = json.loads(command("verify", model, *data, *choice, "--layout", LAYOUTS[name], "--json")[0])
        assert [verdict["norms"][0] > 1e-3 for verdict in report["verdicts"]] == [True, True]
    sizes = "--seq-len", 20, "--batch-tokens", 30, "--json"
    tokens = 40 if name in ("dpo", "grpo", "reward") else 20  # A step has at least one whole row.
    plan = json.loads(command("plan", model, *choice, *sizes, "--devices", 2, "--hardware", "h100")[0])
    assert (plan["tokens"], f"--objective {name}" in plan["rows"][0]["command"]) == (tokens, True)
    assert json.loads(command("bench", model, *choice, *sizes, "--steps", 1)[0])["tokens"] == tokens


@pytest.mark.parametrize(("name", "lr", "beta"), [("sft", 2e-5, None), ("dpo", 1e-6, 0.1), ("grpo", 1e-6, 0)])
def test_auto_goes_by_the_rows_and_the_defaults_follow(command, model, tmp_path, name, lr, beta):
    train = "train", model, write_rows(tmp_path / "rows.jsonl", name), "--out", tmp_path / "run"
    command(*train)
    settings = record(tmp_path / "run")["settings"]
    assert (settings["--objective"], settings["--lr"], settings["--beta"]) == (name, lr, beta)
    assert (tmp_path / "run" / "starting_scores").exists() == (name == "dpo")
    assert "the run is finished" in command(*train, "--objective", name, "--lr", lr)[1]


def test_a_resume_checks_the_objective_and_its_beta(command, model, tmp_path):
    train = "train", model, write_rows(tmp_path / "rows.jsonl", "dpo"), "--out", tmp_path / "run"
    command(*train)
    assert "--objective was dpo, and is now reward" in command(*train, "--objective", "reward", status=2)[1]
    assert "--beta was 0.1, and is now 0.2" in command(*train, "--beta", 0.2, status=2)[1]


def test_a_resume_checks_the_teacher_but_lets_it_move(command, model, teacher, tmp_path):
    train = "train", model, write_rows(tmp_path / "rows.jsonl", "sft"), "--out", tmp_path / "run", "--teacher"
    assert "objective distill" in command(*train, teacher)[1]
    moved = shutil.copytree(teacher, tmp_path / "moved")
    assert "the run is finished" in command(*train, moved)[1]
    edit_weight(moved, "model.norm.weight", 3, 0.5)
    assert "the teacher differs" in command(*train, moved, status=2)[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"vocab_size": 98}, "has a vocabulary of 98"), ({"max_position_embeddings": 4}, "give --seq-len 4")],
)
def test_a_teacher_that_does_not_suit_is_refused_before_the_run(command, model, tmp_path, settings, message):
    data, other = write_rows(tmp_path / "a.jsonl", "sft"), make_model(tmp_path / "other", "gpt2", **settings)
    assert (
        message in command("train", model, data, "--out", tmp_path / "run", "--teacher", other, status=2)[1]
    )
    assert not (tmp_path / "run").exists()


def test_verify_shrinks_a_teacher_with_its_student(command, tmp_path, monkeypatch):
    monkeypatch.setattr("isoshard.commands.verify.host_memory", lambda: 10**8)
    shape = {"model_type": "llama", "num_attention_heads": 2, "vocab_size": 50_000}
    student, teacher = (config_only(tmp_path / str(n), hidden_size=n, **shape).path for n in (256, 512))
    assert "the teacher and the model were shrunk" in command("verify", student, "--teacher", teacher)[0]


def test_auto_goes_by_a_models_scoring_head(command, tmp_path):
    scorer, data = make_model(tmp_path / "model", labels=1), write_rows(tmp_path / "rows.jsonl", "reward")
    edit_config(scorer, id2label={"0": "helpful"}, label2id={"helpful": 0})
    assert "objective reward" in command("train", scorer, data, "--out", tmp_path / "run")[1]
    assert json.loads((tmp_path / "run/model/config.json").read_text())["id2label"] == {"0": "helpful"}
    assert "has a scoring head" in command("eval", scorer, data, "--objective", "dpo", status=2)[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--beta", 0.1], "--beta is for dpo and grpo, but the objective is sft"),
        (["--objective", "dpo", "--beta", 0], "--beta is 0, at which dpo has no gradient"),
        (["--objective", "grpo", "--beta", -1], "--beta is -1"),
        (["--objective", "distill"], "give --teacher"),
        (["--objective", "sft", "--teacher", "other"], "--teacher is for distill"),
        (["--starting-model", "other"], "--starting-model is for dpo"),
    ],
)
def test_an_option_that_does_not_suit_the_objective(command, model, tmp_path, options, message):
    assert message in command("eval", model, write_rows(tmp_path / "a.jsonl", "sft"), *options, status=2)[1]


def test_eval_of_dpo_with_and_without_a_starting_model(command, model, tmp_path):
    data = write_rows(tmp_path / "pairs.jsonl", "dpo")
    line = command("eval", model, data, *JOB, "--starting-model", model)[0]
    assert line.startswith(f"loss {math.log(2):.6f}  accuracy 0.0000  margin 0.0000  targets ")
    other = make_model(tmp_path / "other", vocab_size=98)
    assert "with the vocabulary of" in command("eval", model, data, "--starting-model", other, status=2)[1]
    stdout, stderr = command("eval", model, data, *JOB, "--json")
    rows = next(isoshard.load_data(data, model).row_steps(10**6))
    expected = reference_figures("dpo", load_reference(model), rows, [[0, 0]] * len(rows), 0.1)
    assert "there is no --starting-model" in stderr
    assert json.loads(stdout)["margin"] == pytest.approx(expected["margin"], rel=1e-9)


def test_a_group_of_equal_rewards_is_counted_but_not_computed(command, model, tmp_path):
    data, original = write_rows(tmp_path / "groups.jsonl", "grpo", 2), isoshard.Model.start_backward
    rows = next(isoshard.load_data(data, model).row_steps(10**6))
    train = "train", model, data, *OPTIONS, "--no-shuffle"
    with mock.patch.object(isoshard.Model, "start_backward", autospec=True, side_effect=original) as steps:
        command(*train, "--out", tmp_path / "together", "--batch-tokens", 1000)
    (line,), expected = metrics(tmp_path / "together"), reference_figures("grpo", load_reference(model), rows)
    assert len(steps.call_args.args[1]) == len(rows[0].documents)
    assert line["targets"] == sum(document.targets for row in rows for document in row.documents)
    assert (line["loss"], line["reward"]) == pytest.approx((expected["loss"].item(), expected["reward"]))

    # A step of nothing else has a gradient of 0, and AdamW still moves by its momentum.
    command(*train, "--out", tmp_path / "apart", "--batch-tokens", 1)
    line = metrics(tmp_path / "apart")[1]
    manifest = json.loads((tmp_path / "apart/checkpoints/step-00000002/manifest.json").read_text())
    assert (line["loss"], line["grad_norm"], line["reward"], manifest["updates"]) == (0, 0, 1, 2)


def test_the_plan_is_for_a_row_that_is_larger_than_a_step(command, model, tmp_path):
    row = {"prompt_ids": [3], "completion_ids": [[4 + n] * 9 for n in range(6)], "rewards": list(range(6))}
    (data := tmp_path / "groups.jsonl").write_text(json.dumps(row))
    with mock.patch.object(Launch, "plan", side_effect=Launch.plan) as plan:
        command("eval", model, data, "--batch-tokens", 10)
    assert plan.call_args.args[2:4] == (6, 10)


def test_the_plan_keeps_a_pair_in_one_micro_batch(command, model):
    def activations(name):
        sizes = "--seq-len", 100, "--micro-tokens", 1, "--batch-tokens", 400, "--recompute", "none"
        plan = command(
            "plan", model, "--objective", name, *sizes, "--devices", 1, "--hardware", "h100", "--json"
        )
        return json.loads(plan[0])["rows"][0]["memory_mib"]["activations"]

    assert activations("dpo") == pytest.approx(2 * activations("grpo"))
