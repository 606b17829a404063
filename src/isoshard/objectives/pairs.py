"""The Bradley-Terry loss of a pair, which DPO and reward models share."""

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.nn.functional import logsigmoid

from isoshard.data.documents import Row

PAIR_FIGURES = ("accuracy", "margin")
_TIE = 1e-9  # Until DPO's first update every lead is 0, and rounding must not count as being right.


def pair_totals(lead: Tensor, margin: float = 0.0) -> Mapping[str, Tensor]:
    """The chosen completion's reward is higher by ``lead``, and should be by at least ``margin``."""
    return {"loss": -logsigmoid(lead - margin), "accuracy": lead > _TIE, "margin": lead}


def pair_counts(rows: Sequence[Row]) -> Mapping[str, int]:
    return dict.fromkeys(("loss", *PAIR_FIGURES), len(rows))
