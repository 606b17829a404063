"""``isoshard eval``, and a run's held-out loss and figures."""

import gc
import math
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from isoshard.commands.learner import Learner
from isoshard.commands.run_folder import RunFolder
from isoshard.commands.scored_data import ScoredData
from isoshard.commands.setup import Reporter, Setup, ShowStep
from isoshard.data.documents import Dataset, Integers
from isoshard.errors import InputError, NotFiniteError
from isoshard.mesh.mesh import Mesh
from isoshard.model.hf.folder import ModelFolder
from isoshard.objectives.distill import require_teacher
from isoshard.options import EvalOptions, JobOptions

_LISTED_ROWS = 10


def evaluate(
    model: str, files: list[Path], job: JobOptions, options: EvalOptions, reporter: Reporter
) -> dict[str, float]:
    """Return the loss, the objective's figures and the number of targets."""
    setup = Setup.prepare(model, files, job, reporter, is_training=False)
    means, targets = setup.launch.run(_evaluate_rank, setup, _starting_model(setup, options))[0]
    if not means:
        raise InputError(f"{', '.join(map(str, files))}: the text is so short that no token was masked")
    if setup.data.objective == "sft":
        means["perplexity"] = math.exp(min(means["loss"], 700))
    return means | {"targets": targets}


def means_over(
    learner: Learner, data: ScoredData, batch_tokens: int, after_step: ShowStep
) -> tuple[dict[str, float], int]:
    """Return the loss and the figures of all of ``data``, of which there are none without targets."""
    totals, weights, targets = defaultdict[str, float](float), Counter[str](), 0
    for numbers in data.data.step_row_numbers(batch_tokens, 0, None):
        started, (rows, starting) = time.perf_counter(), data.step(numbers)
        result = learner.evaluate(rows, starting)
        if not math.isfinite(result.loss or 0.0):
            raise NotFiniteError(
                f"the loss is {result.loss} on {list_rows(places_of(data.data, numbers))}; "
                "the model's weights are not finite, or overflow on these rows"
            )
        for name, (value, weight) in result.means.items():
            totals[name], weights[name] = totals[name] + value * weight, weights[name] + weight
        targets += result.targets
        after_step(result.loss, sum(row.tokens for row in rows), time.perf_counter() - started)
    return {name: total / weights[name] for name, total in totals.items()}, targets


def places_of(data: Dataset, numbers: Integers) -> list[str]:
    """Say where the rows with these numbers stand, in the files' order."""
    return list(dict.fromkeys(map(data.row_place, sorted(numbers.tolist()))))


def list_rows(rows: list[str]) -> str:
    more = f"; and {len(rows) - _LISTED_ROWS:,} more" * (len(rows) > _LISTED_ROWS)
    return f"[{'; '.join(rows[:_LISTED_ROWS])}{more}]"


def _starting_model(setup: Setup, options: EvalOptions) -> ModelFolder | None:
    """Unless it is given, it is known only for the ``model/`` of a run that began from stored weights."""
    task = setup.launch.task
    if not task.objective.needs_starting_scores:
        if options.starting_model is not None:
            raise InputError("--starting-model is for dpo, and for grpo with a --beta; leave it out")
        return None
    if options.starting_model is not None:
        starting = ModelFolder.open(options.starting_model)
        try:
            require_teacher(task.folder, starting)  # It too must predict the same tokens by the same ids.
        except InputError:
            raise InputError(
                f"--starting-model {starting.name} must be a causal language model "
                f"with the vocabulary of {task.folder.name}"
            ) from None
        return starting
    run = RunFolder(task.folder.path.parent)
    if run.model == task.folder.path and (record := run.find_record()) and record.has_stored_model:
        return record.open_model("give --starting-model")
    return None


def _evaluate_rank(mesh: Mesh, setup: Setup, starting: ModelFolder | None) -> tuple[dict[str, float], int]:
    launch, reporter, data = setup.launch, setup.reporter_of(mesh), ScoredData(setup.data, mesh)
    batch_tokens = launch.options.batch_tokens
    with tempfile.TemporaryDirectory() as scratch:
        if starting is not None:
            reporter.note(f"the starting model is {starting.name}")
            first = replace(launch, task=replace(launch.task, folder=starting))
            steps = setup.data.step_row_numbers(batch_tokens, 0, None)
            data.score(first.load_learner(mesh), steps, Path(scratch), reporter)
            gc.collect()  # The starting model goes before the other is loaded.
        elif launch.task.objective.needs_starting_scores:
            reporter.note("there is no --starting-model, so the figures are of the model's own probabilities")
        learner = setup.load_learner(mesh)
        with reporter.progress(setup.count_steps(1, None)) as show:
            return means_over(learner, data, batch_tokens, show)
