"""Direct preference optimization (Rafailov et al. 2023)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from isoshard.data.documents import Row
from isoshard.errors import InputError
from isoshard.objectives.objective import Objective, StartingScores, StepLoss
from isoshard.objectives.pairs import PAIR_FIGURES, pair_counts, pair_totals


@dataclass(frozen=True)
class Dpo(Objective):
    """A completion's reward is ``beta`` times its log-probability, less that under the starting model."""

    beta: float = 0.1

    lr = 1e-6
    figures = PAIR_FIGURES
    has_dropout = False
    needs_causal_model = keeps_rows_whole = needs_starting_scores = True
    made_up_documents = 2

    def __post_init__(self) -> None:
        if not self.beta:
            raise InputError("--beta is 0, at which dpo has no gradient; give more, or leave it out")

    def step_loss(self, rows: Sequence[Row], starting: StartingScores) -> StepLoss:
        totals = [partial(self._totals, *pair) for pair in zip(rows, starting, strict=True)]
        return StepLoss([row.documents for row in rows], totals, pair_counts(rows))

    def starting_scores(self, row: Row, logprobs: list[Tensor]) -> Tensor:
        return _log_odds(row, logprobs)[None]

    def _totals(self, row: Row, starting: Tensor | None, logprobs: list[Tensor]) -> Mapping[str, Tensor]:
        return pair_totals(self.beta * (_log_odds(row, logprobs) - (0 if starting is None else starting[0])))


def _log_odds(row: Row, logprobs: list[Tensor]) -> Tensor:
    """Return the chosen completion's log-probability less the rejected one's. They may nearly cancel."""
    signed = [-x if is_rejected else x for x, is_rejected in zip(logprobs, row.completion_of, strict=True)]
    return torch.cat(signed).sum(dtype=torch.float64)
