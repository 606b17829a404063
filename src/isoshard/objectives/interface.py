"""What an objective is: a function from a micro-batch's predictions to its term of the step's loss."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

# It takes a group's number in its step and, for each of its documents, the targets' log-probabilities.
# A model with a scoring head gives each document's scores in their place.
GroupLoss = Callable[[int, list[Tensor]], Tensor]


class Predictions(Protocol):
    """Each method returns this rank's term, so an objective may add them but needs to know no layout."""

    def cross_entropy(self, scale: float) -> Tensor:
        """Return ``scale`` times the targets' summed cross-entropy, whose gradient is the cheapest."""

    def divergence(self, scale: float) -> Tensor:
        """Return ``scale`` times the targets' summed KL(teacher, model), in a step that has a teacher."""

    def sum_over_groups(self, loss: GroupLoss) -> Tensor:
        """Return the sum of ``loss`` over the micro-batch's groups, each of which it is given whole."""


MicroBatchLoss = Callable[[Predictions], Tensor]
