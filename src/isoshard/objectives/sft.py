"""The means over a step's targets: of the cross-entropy, or of the divergence from a teacher."""

from collections.abc import Sequence

from isoshard.data.documents import Row
from isoshard.objectives.objective import Objective, StartingScores, StepLoss


class Sft(Objective):
    lr = 2e-5

    def step_loss(self, rows: Sequence[Row], starting: StartingScores) -> StepLoss:
        return StepLoss([[document] for row in rows for document in row.documents])


class Distillation(Sft):
    """The teacher takes the cross-entropy's place."""

    has_teacher = True
