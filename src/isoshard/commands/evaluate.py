"""``isoshard eval``, and a run's held-out loss."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

from isoshard.commands.setup import Reporter, Setup, ShowStep
from isoshard.data.documents import Dataset, Integers
from isoshard.engine.model import Model
from isoshard.errors import InputError, NotFiniteError
from isoshard.mesh.mesh import Mesh
from isoshard.options import JobOptions

_LISTED_ROWS = 10


@dataclass(frozen=True)
class Evaluation:
    loss: float
    perplexity: float
    targets: int


def evaluate(model: str, files: list[Path], options: JobOptions, reporter: Reporter) -> Evaluation:
    setup = Setup.prepare(model, files, options, reporter, is_training=False)
    loss, targets = setup.launch.run(_evaluate_rank, setup)[0]
    if loss is None:
        raise InputError(f"{', '.join(map(str, files))}: the text is so short that no token was masked")
    return Evaluation(loss, math.exp(min(loss, 700)), targets)


def mean_loss(
    model: Model, data: Dataset, batch_tokens: int, after_batch: ShowStep
) -> tuple[float | None, int]:
    """Return the mean loss over all of ``data``, which is None without targets, and their number."""
    total, targets = 0.0, 0
    for indices in data.step_indices(batch_tokens, 0, None):
        started, documents = time.perf_counter(), [data[index] for index in indices.tolist()]
        loss = model.evaluate(documents)
        if not math.isfinite(loss or 0.0):
            raise NotFiniteError(
                f"the loss is {loss} on {list_rows(rows_of(data, indices))}; "
                "the model's weights are not finite, or overflow on these rows"
            )
        total, targets = total + (loss or 0.0) * model.targets, targets + model.targets
        after_batch(loss, sum(map(len, documents)), time.perf_counter() - started)
    return total / targets if targets else None, targets


def rows_of(data: Dataset, indices: Integers) -> list[str]:
    """Name the rows that gave the documents at ``indices``, in the files' order."""
    return list(dict.fromkeys(map(data.place, sorted(indices.tolist()))))


def list_rows(rows: list[str]) -> str:
    more = f"; and {len(rows) - _LISTED_ROWS:,} more" * (len(rows) > _LISTED_ROWS)
    return f"[{'; '.join(rows[:_LISTED_ROWS])}{more}]"


def _evaluate_rank(mesh: Mesh, setup: Setup) -> tuple[float | None, int]:
    model, reporter = setup.load_model(mesh), setup.reporter_of(mesh)
    with reporter.progress(setup.count_steps(1, None)) as show:
        return mean_loss(model, setup.data, setup.launch.options.batch_tokens, show)
