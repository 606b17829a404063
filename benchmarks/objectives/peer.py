"""One job under TRL's own trainer, at its best settings: no recomputation, SDPA and fused AdamW.

The trainers are given the job's steps in place of their samplers'. GRPO and distillation are also given their
completions, so that no time goes into generating. ``speed.py`` and ``learning.py`` start it.
"""

import json
import os
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import datasets
import numpy as np
import torch
import trl
from torch.utils.data import DataLoader
from transformers import TrainerCallback
from trl.trainer.utils import pad

import isoshard
from benchmarks.engine.step import write_report

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class GivenSteps:
    """A trainer with this takes ``steps``, each of which is a list of this rank's micro-batches."""

    steps: list[list[dict]]
    precompute_seconds = 0.0

    def get_train_dataloader(self):
        return DataLoader(range(len(self.steps)), batch_size=None, collate_fn=lambda at: {"step": at})

    def training_step(self, model, inputs, num_items_in_batch=None):
        batches, total = self.steps[inputs["step"]], 0
        self.current_gradient_accumulation_steps = len(batches)
        for batch in batches:
            with nullcontext() if batch is batches[-1] else self.accelerator.no_sync(model):
                total = total + super().training_step(model, batch, None)
        return total

    def _prepare_inputs(self, inputs):
        return inputs


class DPOTrainer(GivenSteps, trl.DPOTrainer):
    def _prepare_dataset(self, rows, tokenizer, *arguments):
        """TRL also learns the line break after an end token. Without it, both have the same targets."""

        def through_end_token(ids):
            return ids[:-1] if ids[-2:-1] == [tokenizer.eos_token_id] else ids

        prepared = super()._prepare_dataset(rows, tokenizer, *arguments)
        return prepared.map(
            lambda row: {x: through_end_token(row[x]) for x in ("chosen_ids", "rejected_ids")}
        )

    def _precompute_ref_logps(self, *arguments):
        started = time.perf_counter()
        scored = super()._precompute_ref_logps(*arguments)
        self.precompute_seconds = time.perf_counter() - started
        return scored


class Clock(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *_, **__):
        self._started = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.seconds.append(time.perf_counter() - self._started)


def given_steps(trainer_class):
    return type(trainer_class.__name__, (GivenSteps, trainer_class), {})


def micro_batches(items: list, length, is_unpadded: bool) -> list[list]:
    """Return this rank's. Neighbours in length go to different ranks, which evens the work."""
    own = sorted(items, key=length)[RANK::RANKS]
    return [[item] for item in own] if is_unpadded else [own]


def pair_trainer(job: dict, settings: dict, variants: list[str]):
    """TRL reads and tokenises the rows itself. Its ranks share precomputed scores through a folder."""
    rows = datasets.Dataset.from_json(job["file"], cache_dir=job["scratch"])
    rows = rows.select([number for step in job["steps"] for number in step])
    if job["objective"] == "dpo":
        arguments = trl.DPOConfig(
            **settings, max_length=None, precompute_ref_log_probs="precomputed" in variants
        )
        trainer = DPOTrainer(job["model"], args=arguments, train_dataset=rows)
    else:
        arguments = trl.RewardConfig(**settings, max_length=None)
        trainer = given_steps(trl.RewardTrainer)(job["model"], args=arguments, train_dataset=rows)

    def length(pair):
        return len(pair.get("prompt_ids", ())) + max(len(pair["chosen_ids"]), len(pair["rejected_ids"]))

    pairs = iter(trainer.train_dataset)
    steps = (micro_batches([next(pairs) for _ in x], length, "unpadded" in variants) for x in job["steps"])
    trainer.steps = [list(map(trainer.data_collator, batches)) for batches in steps]
    return trainer


def completion_trainer(job: dict, settings: dict, variants: list[str]):
    data = isoshard.load_data(job["file"], job["model"], objective=job["objective"])
    steps = [completion_batches(map(data.row, step), "unpadded" in variants) for step in job["steps"]]
    prompts = datasets.Dataset.from_dict({"prompt": ["unused"]})
    if job["objective"] == "grpo":
        # TRL divides a step's loss by its tokens only if the step is as long as a round of generating.
        settings |= {"per_device_train_batch_size": 2, "steps_per_generation": len(steps[0])}
        arguments = trl.GRPOConfig(**settings, num_generations=2)
        trainer = given_steps(trl.GRPOTrainer)(job["model"], lambda **_: [], arguments, prompts)
    else:
        dtype = "bfloat16" if settings["bf16"] else "float32"
        arguments = trl.DistillationConfig(**settings, beta=0.0, teacher_model_init_kwargs={"dtype": dtype})
        trainer = given_steps(trl.DistillationTrainer)(job["model"], job["teacher"], arguments, prompts)
    trainer.steps = steps
    return trainer


def completion_batches(rows, is_unpadded: bool) -> list[dict]:
    """Return this rank's micro-batches, as TRL has them once it has generated and scored."""
    completions = []
    for row in rows:
        rewards = np.array(row.rewards or (0, 0))
        advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
        completions += zip(row.documents, advantages[row.completion_of], strict=True)
    targets = torch.tensor(float(sum(document.targets for document, _ in completions)))
    batches = micro_batches(completions, lambda completion: len(completion[0]), is_unpadded)
    return [padded(*zip(*batch, strict=True)) | {"num_items_in_batch": targets} for batch in batches]


def padded(documents, advantages) -> dict:
    parts = []
    for document in documents:
        ids, is_target = torch.tensor(document.ids), torch.tensor(document.labels != -100)
        start, last = is_target.nonzero()[[0, -1], 0].tolist()
        parts.append((ids[:start], ids[start : last + 1], is_target[start : last + 1].long()))
    prompts, completions, masks = map(list, zip(*parts, strict=True))
    return {
        "prompt_ids": pad(prompts, padding_side="left"),
        "prompt_mask": pad(list(map(torch.ones_like, prompts)), padding_side="left"),
        "completion_ids": pad(completions),
        "completion_mask": pad(list(map(torch.ones_like, completions))),
        "tool_mask": pad(masks),
        "advantages": torch.tensor(advantages, dtype=torch.float32),
    }


def main(contender: str, job_file: str, result: str) -> None:
    job, variants, clock = json.loads(Path(job_file).read_text()), contender.split(", ")[1:], Clock()
    settings = {
        "output_dir": job["scratch"],
        "model_init_kwargs": {"dtype": torch.float32, "attn_implementation": "sdpa"},
        "use_cpu": True,
        "bf16": job["precision"] == "bf16",
        "activation_checkpointing": False,
        "ddp_find_unused_parameters": False,
        "optim": "adamw_torch_fused",
        "learning_rate": job["lr"],
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": 1 if "unpadded" in variants else len(job["steps"][0]) // RANKS,
        "max_steps": len(job["steps"]),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    build = pair_trainer if job["objective"] in ("dpo", "reward") else completion_trainer
    trainer = build(job, settings, variants)
    trainer.add_callback(clock)
    trainer.train()
    if "out" in job:
        trainer.save_model(job["out"])
    scoring = trainer.precompute_seconds * np.array(job["tokens"]) / sum(job["tokens"])
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    write_report((scoring + clock.seconds).tolist(), losses, Path(result))
    os._exit(0)  # Freeing DDP can deadlock.


if __name__ == "__main__":
    main(*sys.argv[1:])
