"""``isoshard eval``, and a run's held-out loss."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from isoshard.commands.setup import Reporter, Setup
from isoshard.data.documents import Dataset
from isoshard.engine.model import Model
from isoshard.errors import InputError
from isoshard.mesh.mesh import Mesh
from isoshard.options import JobOptions


@dataclass(frozen=True)
class Evaluation:
    loss: float
    perplexity: float
    targets: int


def evaluate(model: str, files: list[Path], options: JobOptions, reporter: Reporter) -> Evaluation:
    setup = Setup.prepare(model, files, options, reporter, is_training=False)
    total, targets = setup.launch.run(_evaluate_rank, setup)[0]
    if not targets:
        raise InputError(f"{', '.join(map(str, files))}: the text is so short that no token was masked")
    return Evaluation(total / targets, math.exp(min(total / targets, 700)), targets)


def summed_loss(
    model: Model,
    data: Dataset,
    batch_tokens: int,
    show: Callable[[float | None, int, float], None] | None = None,
) -> tuple[float, int]:
    """With the number of targets."""
    total, targets = 0.0, 0
    for documents in data.steps(batch_tokens):
        started, loss = time.perf_counter(), model.evaluate(documents)
        total = total + (loss or 0.0) * model.targets
        targets = targets + model.targets
        if show is not None:
            show(loss, sum(map(len, documents)), time.perf_counter() - started)
    return total, targets


def _evaluate_rank(mesh: Mesh, setup: Setup) -> tuple[float, int]:
    model = setup.load_model(mesh)
    with setup.reporter.progress(setup.count_steps(1, None)) if mesh.rank == 0 else nullcontext() as show:
        return summed_loss(model, setup.data, setup.launch.options.batch_tokens, show)
