"""Time one contender on one job: whole steps, with AdamW and clipping. ``run.py`` starts it."""

import json
import os
import resource
import sys
import time
from pathlib import Path

LEARNING_RATE = 2e-5


def time_steps(step, job, result: Path) -> None:
    seconds, losses = [], []
    for documents in job["steps"]:
        started = time.perf_counter()
        losses.append(step(documents))
        seconds.append(time.perf_counter() - started)
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    report = {"seconds": seconds, "loss": losses[-1], "peak_gib": peak_gib}
    (result / f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(report))


def isoshard_rank(mesh, folder, job, result: Path) -> None:
    import isoshard

    model = isoshard.Model(folder, mesh, precision=job["precision"], **job.get("options", {}))
    optimizer = isoshard.Optimizer(model, lr=LEARNING_RATE)

    def step(documents):
        loss = model.backward([isoshard.Document(*document) for document in documents])
        optimizer.step()
        return loss

    time_steps(step, job, result)


def main(contender: str, job_file: str, result: str) -> None:
    job = json.loads(Path(job_file).read_text())
    if contender.startswith("isoshard"):
        import isoshard
        from isoshard.model.folder import ModelFolder

        folder = ModelFolder.open(job["model"])  # before the ranks start, as `isoshard train` does
        isoshard.run(isoshard_rank, contender.split()[1], folder, job, Path(result), device="cpu")
    else:
        import peers

        with peers.training_step(contender, job["model"], job["precision"], LEARNING_RATE) as step:
            time_steps(step, job, Path(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
