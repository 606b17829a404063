"""Group relative policy optimization (Shao et al. 2024), averaged over the step's completion tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isoshard.data.documents import Document, Row
from isoshard.kernels.upload import upload
from isoshard.objectives.objective import Objective, StartingScores, StepLoss

_CLIP = 0.2
_LEAST_DEVIATION = 1e-4


@dataclass(frozen=True)
class Grpo(Objective):
    """Once the advantages are known the documents are independent, so each is a group for the engine."""

    beta: float = 0.0

    lr = 1e-6
    figures = ("reward", "kl")
    has_dropout = False
    needs_causal_model = True
    made_up_documents = 2

    def step_loss(self, rows: Sequence[Row], starting: StartingScores) -> StepLoss:
        groups, totals = [], []
        for row, scores in zip(rows, starting, strict=True):
            advantages = _advantages(row.rewards)
            by_document = None if scores is None else scores.split([x.targets for x in row.documents])
            for index, document in enumerate(row.documents):
                advantage = advantages[row.completion_of[index]]
                if self.beta or (advantage and document.targets):  # The others have no gradient.
                    sampled = row.sampler_logprobs[index] if row.sampler_logprobs else None
                    at_start = by_document[index] if by_document else None
                    groups.append([document])
                    totals.append(partial(self._totals, advantage, sampled, at_start))
        tokens = sum(document.targets for row in rows for document in row.documents)
        rewards = [reward for row in rows for reward in row.rewards]
        counts = {"loss": tokens, "reward": len(rewards)} | ({"kl": tokens} if self.beta else {})
        return StepLoss(groups, totals, counts, known={"reward": sum(rewards)})

    def made_up_row(self, number: int, documents: list[Document]) -> Row:
        completions = range(len(documents))
        return Row(number, documents, list(completions), rewards=tuple(map(float, completions)))

    @property
    def needs_starting_scores(self) -> bool:
        return self.beta > 0

    def _totals(
        self,
        advantage: float,
        sampled: NDArray[np.float64] | None,
        starting: Tensor | None,
        logprobs: list[Tensor],
    ) -> Mapping[str, Tensor]:
        own = logprobs[0].double()
        ratio = (own - (own.detach() if sampled is None else upload(sampled.copy(), own.device))).exp()
        loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - _CLIP, 1 + _CLIP) * advantage).sum()
        if not self.beta:
            return {"loss": loss}
        # This is Schulman's estimator. The ratio makes it, and its gradient, unbiased under the sampler.
        gap = (own.detach() if starting is None else starting) - own
        divergence = (ratio * (gap.expm1() - gap)).sum()
        return {"loss": loss + self.beta * divergence, "kl": divergence}


def _advantages(rewards: Sequence[float]) -> list[float]:
    if min(rewards) == max(rewards):  # Their mean may be off by a rounding, and one has no deviation.
        return [0.0] * len(rewards)
    values = np.array(rewards)
    return list(map(float, (values - values.mean()) / (values.std(ddof=1) + _LEAST_DEVIATION)))
