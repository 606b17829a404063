"""A reward model: a head of one output, which learns to score the chosen completion higher."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from isoshard.data.documents import Document, Row
from isoshard.objectives.objective import Objective, StartingScores, StepLoss
from isoshard.objectives.pairs import PAIR_FIGURES, pair_counts, pair_totals


class Reward(Objective):
    lr = 1e-4
    figures = PAIR_FIGURES
    has_dropout = False
    keeps_rows_whole = True
    made_up_documents = 2

    def step_loss(self, rows: Sequence[Row], starting: StartingScores) -> StepLoss:
        totals = [partial(_totals, row.margin) for row in rows]
        return StepLoss([_last_documents(row) for row in rows], totals, pair_counts(rows))

    def head_labels(self, known: tuple[str, ...]) -> tuple[str, ...]:
        return known if len(known) == 1 else ("LABEL_0",)  # Transformers gives a lone output this name.


def _last_documents(row: Row) -> list[Document]:
    """A completion is scored at its end."""
    last = dict(zip(row.completion_of, row.documents, strict=True))
    return [last[0], last[1]]


def _totals(margin: float, scores: list[Tensor]) -> Mapping[str, Tensor]:
    (chosen,), (rejected,) = scores
    return pair_totals(chosen - rejected, margin)
