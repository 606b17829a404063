"""What the commands need of an objective: its defaults, and what it makes of a step's rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from isoshard.data.documents import Document, Row

# It maps the model's output for each document of a group to that group's totals: the "loss", and each figure.
Totals = Callable[[list[Tensor]], Mapping[str, Tensor]]
# This has ``Objective.starting_scores`` for each row of a step, or None where there is no starting model.
StartingScores = Sequence[Tensor | None]


@dataclass(frozen=True)
class StepLoss:
    """A step's loss and each of its figures is a mean: a sum over the groups, divided by a known count.

    A group's documents go through the model together, and each group has one of the ``totals``. Without
    those, every group is one document, and the loss is the engine's own mean over the targets.
    """

    groups: Sequence[Sequence[Document]]
    totals: Sequence[Totals] | None = None
    counts: Mapping[str, int] = field(default_factory=dict)
    known: Mapping[str, float] = field(default_factory=dict)  # These sums need no model.


@dataclass(frozen=True)
class Objective(ABC):
    """An objective knows neither the model nor the layout. Its defaults are TRL's."""

    beta: float | None = None  # An objective that has a use for it gives it a default.

    lr: ClassVar[float]
    figures: ClassVar[tuple[str, ...]] = ()  # A run's plot shows these beside the loss.
    has_dropout: ClassVar[bool] = True  # The balancing loss of a mixture of experts goes with it.
    has_teacher: ClassVar[bool] = False
    needs_causal_model: ClassVar[bool] = False
    keeps_rows_whole: ClassVar[bool] = False  # Then a row is one group, and so lies in one micro-batch.
    made_up_documents: ClassVar[int] = 1  # A made-up row has this many.

    @abstractmethod
    def step_loss(self, rows: Sequence[Row], starting: StartingScores) -> StepLoss: ...

    def made_up_row(self, number: int, documents: list[Document]) -> Row:
        """Return a row for the commands that have no data. Each document is a completion."""
        return Row(number, documents, list(range(len(documents))))

    def head_labels(self, known: tuple[str, ...]) -> tuple[str, ...]:
        """Name the outputs of the scoring head that is needed, given the data's or the model's own names.

        A language model needs none.
        """
        return ()

    @property
    def needs_starting_scores(self) -> bool:
        return False

    def starting_scores(self, row: Row, logprobs: list[Tensor]) -> Tensor:
        """Return, flat and in fp64, what to keep of the starting model's ``logprobs`` for each document."""
        return torch.cat(logprobs).double()
