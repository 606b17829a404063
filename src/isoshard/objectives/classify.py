"""Classification: the cross-entropy of a head that has an output for each label."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from isoshard.data.documents import Document, Row
from isoshard.objectives.objective import Objective, StartingScores, StepLoss

_MADE_UP_LABELS = ("LABEL_0", "LABEL_1")


class Classification(Objective):
    lr = 2e-5
    figures = ("accuracy",)

    def step_loss(self, rows: Sequence[Row], starting: StartingScores) -> StepLoss:
        totals = [partial(_totals, row) for row in rows]
        counts = dict.fromkeys(("loss", *self.figures), len(rows))
        return StepLoss([row.documents[-1:] for row in rows], totals, counts)

    def made_up_row(self, number: int, documents: list[Document]) -> Row:
        return Row(number, documents, [0], label=number % len(_MADE_UP_LABELS))

    def head_labels(self, known: tuple[str, ...]) -> tuple[str, ...]:
        return known or _MADE_UP_LABELS


def _totals(row: Row, scores: list[Tensor]) -> Mapping[str, Tensor]:
    (logits,) = scores
    assert row.label is not None
    return {"loss": -logits.log_softmax(0)[row.label], "accuracy": logits.argmax() == row.label}
