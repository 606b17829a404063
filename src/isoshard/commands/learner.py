"""An objective's steps on a model, with the loss and the figures that they give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from isoshard.commands.task import Task
from isoshard.data.documents import Row
from isoshard.engine.model import Model
from isoshard.engine.teacher import Teacher
from isoshard.objectives.interface import GroupLoss
from isoshard.objectives.objective import StartingScores, StepLoss


class Mean(NamedTuple):
    value: float
    weight: int  # It is the mean of this many targets, rows or completions.


@dataclass(frozen=True)
class StepResult:
    means: dict[str, Mean]  # These are the "loss" and the figures. A step without targets has none.
    targets: int
    flops: int  # These are the model FLOPs of training on the documents that were computed.

    @property
    def loss(self) -> float | None:
        return self.means["loss"].value if self.means else None


class Learner:
    """All ranks make the same calls, and get the same results."""

    def __init__(self, model: Model, task: Task) -> None:
        self.model, self.objective = model, task.objective
        self._teacher = None if task.teacher is None else Teacher(task.teacher, model)

    def start_backward(
        self, rows: Sequence[Row], starting: StartingScores, dropout: bool = True
    ) -> Callable[[], StepResult]:
        """Take the step's gradient without waiting for the device. Calling the result waits."""
        step = _Step(self.model, rows, self.objective.step_loss(rows, starting))
        dropout = dropout and self.objective.has_dropout
        return step.reader(
            self.model.start_backward(step.groups, step.loss or self._teacher, dropout=dropout)
        )

    def evaluate(self, rows: Sequence[Row], starting: StartingScores) -> StepResult:
        step = _Step(self.model, rows, self.objective.step_loss(rows, starting))
        loss = self.model.evaluate(step.groups, step.loss or self._teacher)
        return step.reader(lambda: loss)()

    def logprobs(self, rows: Sequence[Row]) -> list[list[Tensor]]:
        """Return those of each row's documents, from the micro-batches that a step of these rows has.

        So they round as that step's do, and a model that has not moved is exactly its starting model.
        """
        found = iter(self.model.logprobs(self.objective.step_loss(rows, [None] * len(rows)).groups))
        return [[next(found) for _ in row.documents] for row in rows]


class _Step:
    """It gives the engine a step's groups and their loss, and sums the figures as the groups come by."""

    def __init__(self, model: Model, rows: Sequence[Row], step: StepLoss) -> None:
        documents = [document for row in rows for document in row.documents]
        if not step.groups:  # The gradient is 0, but the optimizer must still see it, for its momentum.
            cheapest = min(documents, key=lambda document: (not document.targets, len(document)))
            step = replace(step, groups=[[cheapest]], totals=[lambda outputs: {"loss": 0 * outputs[0].sum()}])
        self._model, self._step, self._documents, self.groups = model, step, documents, step.groups
        self._figures = [name for name in step.counts if name != "loss"]
        self._sums = torch.zeros(len(self._figures), dtype=torch.float64, device=model.mesh.device)

    @property
    def loss(self) -> GroupLoss | None:
        return None if self._step.totals is None else self._group_loss

    def _group_loss(self, number: int, outputs: list[Tensor]) -> Tensor:
        assert self._step.totals is not None
        totals = self._step.totals[number](outputs)
        for place, name in enumerate(self._figures):
            if name in totals:
                self._sums[place] += totals[name].detach()
        return totals["loss"] / self._step.counts["loss"]

    def reader(self, read_loss: Callable[[], float | None]) -> Callable[[], StepResult]:
        """Call this once the engine has had the step."""
        step, model = self._step, self._model
        sums = model.sum_once(self._sums) if self._figures else self._sums
        computed = [document for group in step.groups for document in group]
        passed_over = sum(x.targets for x in self._documents) - sum(x.targets for x in computed)
        targets = model.targets + passed_over * (not model.traits.labels)
        cost = model.traits.cost
        flops = sum(cost.model_flops(len(x), 0) for x in computed) + cost.model_flops(0, model.targets)

        def read() -> StepResult:
            if (loss := read_loss()) is None:
                return StepResult({}, targets, flops)
            means = {"loss": Mean(loss, step.counts.get("loss", targets))}
            for name, total in zip(self._figures, sums.tolist(), strict=True):
                means[name] = Mean((total + step.known.get(name, 0)) / step.counts[name], step.counts[name])
            return StepResult(means, targets, flops)

        return read
