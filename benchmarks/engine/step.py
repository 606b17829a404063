"""Time one contender on one job: whole steps, with AdamW and clipping. ``__main__.py`` starts it."""

import json
import os
import resource
import sys
import time
from pathlib import Path

LEARNING_RATE = 2e-5
_SHORTHANDS = {"tuned": "kernels=tuned", "fp8": "precision=fp8"}


def parse_contender(contender: str) -> tuple[str, dict]:
    """The layout and ``Model``'s options in a name such as "isoshard dp=2, tuned, lora_rank=8, offload"."""
    name, *variants = contender.split(", ")
    options = {}
    for variant in variants:
        key, _, value = _SHORTHANDS.get(variant, variant).partition("=")
        options[key] = int(value) if value.isdigit() else value or True
    return name.split()[1], options


def timed(step, steps):
    """Each step's seconds and loss. A step must return only once its device has done."""
    for documents in steps:
        started = time.perf_counter()
        loss = step(documents)
        yield time.perf_counter() - started, loss


def time_steps(step, job, result: Path) -> None:
    write_report(*zip(*timed(step, job["steps"]), strict=True), result)


def write_report(seconds, losses, result: Path) -> None:
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    report = {"seconds": seconds, "losses": losses, "loss": losses[-1], "peak_gib": peak_gib}
    (result / f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(report))


def isoshard_step(mesh, folder, options: dict):
    import isoshard
    from isoshard.mesh.machine import keep_freed_memory

    keep_freed_memory(mesh.device)  # as the command does, also for a single rank
    model = isoshard.Model(folder, mesh, **options)
    optimizer = isoshard.Optimizer(model, lr=LEARNING_RATE)

    def step(documents):
        read_loss = model.start_backward([isoshard.Document(*document) for document in documents])
        optimizer.step()
        return read_loss()

    return step


def model_options(job: dict) -> dict:
    return {"precision": job["precision"], "lora_rank": job.get("lora_rank")} | job.get("options", {})


def isoshard_rank(mesh, folder, job, options: dict, result: Path) -> None:
    time_steps(isoshard_step(mesh, folder, model_options(job) | options), job, result)


def main(contender: str, job_file: str, result: str) -> None:
    job = json.loads(Path(job_file).read_text())
    if contender.startswith("isoshard"):
        import isoshard
        from isoshard.model.hf.folder import ModelFolder

        folder = ModelFolder.open(job["model"])  # before the ranks start, as `isoshard train` does
        layout, options = parse_contender(contender)
        isoshard.run(isoshard_rank, layout, folder, job, options, Path(result), device="cpu")
    else:
        from benchmarks.engine import peers

        arguments = contender, job["model"], job["precision"], LEARNING_RATE
        with peers.training_step(*arguments, lora_rank=job.get("lora_rank")) as step:
            time_steps(step, job, Path(result))
        os._exit(0)  # freeing DDP can deadlock: it holds the GIL while it waits for Gloo's threads


if __name__ == "__main__":
    main(*sys.argv[1:])
