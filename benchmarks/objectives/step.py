"""Time isoshard on one job, with the steps of ``isoshard train``. ``speed.py`` starts it."""

import json
import sys
from pathlib import Path

import isoshard
from benchmarks.engine.step import timed, write_report
from isoshard.commands.setup import Setup
from isoshard.options import JobOptions


def rank(mesh, setup: Setup, job: dict, result: Path) -> None:
    learner = setup.launch.load_learner(mesh)
    objective, optimizer = learner.objective, isoshard.Optimizer(learner.model, lr=job["lr"])

    def score(numbers):
        rows = list(map(setup.data.row, numbers))
        if not objective.needs_starting_scores:
            return rows, [None] * len(rows)
        return rows, list(map(objective.starting_scores, rows, learner.logprobs(rows)))

    def train(scored):
        read_result = learner.start_backward(*scored)
        optimizer.step()
        return read_result().loss

    # As in a run, the starting model scores all the rows first. Each step is charged for its own.
    scoring, scored = zip(*timed(score, job["steps"]), strict=True)
    training, losses = zip(*timed(train, scored), strict=True)
    write_report(list(map(sum, zip(scoring, training, strict=True))), losses, result)


def main(contender: str, job_file: str, result: str) -> None:
    job = json.loads(Path(job_file).read_text())
    given = {name: job[name] for name in ("objective", "teacher", "precision")}
    options = JobOptions(**given, layout=contender.split()[1], device="cpu", batch_tokens=max(job["tokens"]))
    setup = Setup.prepare(job["model"], [Path(job["file"])], options, reporter=None)
    setup.launch.run(rank, setup, job, Path(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
