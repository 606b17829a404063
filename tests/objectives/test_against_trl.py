"""``isoshard train`` against TRL's own trainers: three steps, each on all the rows, in fp32."""

import json

import pytest
import torch
import trl
from datasets import Dataset
from losses import write_rows
from oracle import load_reference, make_model
from runs import metrics
from tokenizer import VOCABULARY, add_tokenizer

from isoshard.objectives.choice import OBJECTIVES

LR, STEPS = 0.02, 3
PAIRS = [
    {"prompt": "Two and two?", "chosen": " Four.", "rejected": " Twenty-two, surely."},
    {"prompt": "Hi", "chosen": " Hello to you.", "rejected": " No."},
    {"prompt": "Name a colour:", "chosen": " red", "rejected": " rude"},
]
THEIR_NAMES = {"dpo": {"accuracy": "rewards/accuracies", "margin": "rewards/margins"}}


def their_arguments(out, batch):
    return {
        "output_dir": str(out),
        "per_device_train_batch_size": batch,
        "max_steps": STEPS,
        "learning_rate": LR,
        "optim": "sgd",
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "save_strategy": "no",
        "report_to": [],
    }


def assert_same_steps(cli, trainer, name, model, data, *options):
    out = data.with_name("run")
    settings = "--optimizer", "sgd", "--lr", LR, "--schedule", "constant", "--precision", "fp32"
    status, _, stderr = cli(
        "train", model, data, "--objective", name, "--out", out, "--steps", STEPS, *settings, *options
    )
    assert status == 0, stderr
    trainer.train()
    ours = metrics(out)
    assert abs(ours[0]["grad_norm"] / ours[-1]["grad_norm"] - 1) > 0.01  # The steps have had an effect.
    for line, theirs in zip(ours, trainer.state.log_history[:STEPS], strict=True):
        for key in line.keys() & {"loss", "grad_norm", *OBJECTIVES[name].figures}:
            expected = theirs[THEIR_NAMES.get(name, {}).get(key, key)]
            assert line[key] == pytest.approx(expected, rel=1e-3, abs=1e-5), (line["step"], key)


def tiny(folder, **settings):
    path = make_model(folder, dtype=torch.float32, vocab_size=VOCABULARY, pad_token_id=2, **settings)
    tokenizer = add_tokenizer(path)
    tokenizer.pad_token = "<turn>"
    return path, tokenizer


def test_dpo(cli, tmp_path):
    (model, tokenizer), data = tiny(tmp_path / "model"), tmp_path / "pairs.jsonl"
    data.write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS))
    trainer = trl.DPOTrainer(
        *(load_reference(model, torch.float32) for _ in range(2)),
        args=trl.DPOConfig(**their_arguments(tmp_path / "theirs", len(PAIRS))),
        train_dataset=Dataset.from_list(PAIRS),
        processing_class=tokenizer,
    )
    assert_same_steps(cli, trainer, "dpo", model, data)


def test_reward(cli, tmp_path):
    (model, tokenizer), data = tiny(tmp_path / "model", labels=1), tmp_path / "pairs.jsonl"
    pairs = [pair | {"margin": number / 2} for number, pair in enumerate(PAIRS)]
    data.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    trainer = trl.RewardTrainer(
        load_reference(model, torch.float32),
        args=trl.RewardConfig(**their_arguments(tmp_path / "theirs", len(pairs))),
        train_dataset=Dataset.from_list(pairs),
        processing_class=tokenizer,
    )
    assert_same_steps(cli, trainer, "reward", model, data)


@pytest.mark.filterwarnings("ignore:.*rollout_func")
@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_grpo(cli, tmp_path, beta):
    (model, tokenizer), data = tiny(tmp_path / "model"), write_rows(tmp_path / "groups.jsonl", "grpo", 3)
    groups = list(map(json.loads, data.read_text().splitlines()))

    def replay(prompts, _):
        """Each prompt is a group's number, and comes three times in a row."""
        chosen = [(groups[int(prompt)], place % 3) for place, prompt in enumerate(prompts)]
        return {
            "prompt_ids": [group["prompt_ids"] for group, _ in chosen],
            "completion_ids": [group["completion_ids"][index] for group, index in chosen],
            "given": [group["rewards"][index] for group, index in chosen],
            "logprobs": None,
        }

    trainer = trl.GRPOTrainer(
        load_reference(model, torch.float32),
        reward_funcs=lambda given, **_: given,
        args=trl.GRPOConfig(num_generations=3, beta=beta, **their_arguments(tmp_path / "theirs", 9)),
        train_dataset=Dataset.from_dict({"prompt": ["0", "1", "2"]}),
        processing_class=tokenizer,
        rollout_func=replay,
    )
    assert_same_steps(cli, trainer, "grpo", model, data, "--beta", beta)


@pytest.mark.parametrize("name", ["sft", "dpo", "grpo", "reward"])
def test_the_defaults(name):
    theirs = {"sft": trl.SFTConfig, "dpo": trl.DPOConfig, "grpo": trl.GRPOConfig, "reward": trl.RewardConfig}
    ours = OBJECTIVES[name]
    assert (ours.lr, ours.beta) == (theirs[name].learning_rate, getattr(theirs[name], "beta", None))
