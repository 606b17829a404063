"""The plan for balancing tokens by kind (after ERNIE 4.5) is a pure function of the ranks' counts.

Tables are ``[ranks, kinds]``.
"""

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]


def fair_quotas(counts: Counts) -> Counts:
    """Return what each rank ends with. Within each kind, and in total, two ranks differ by at most one."""
    base, spare = np.divmod(counts.sum(axis=0), len(counts))
    if np.ptp(counts.sum(axis=1)) <= 1 and (np.ptp(counts, axis=0) <= 1).all():
        return counts
    quotas = np.tile(base, (len(counts), 1))
    extras = np.zeros(len(counts), dtype=np.int64)
    for kind in np.flatnonzero(spare):
        # The ranks with the fewest so far; among those, first the ones that need not be sent it.
        chosen = np.lexsort((counts[:, kind] <= base[kind], extras))[: spare[kind]]
        quotas[chosen, kind] += 1
        extras[chosen] += 1
    return quotas


def transfers(counts: Counts, quotas: Counts, rank: int) -> tuple[Counts, Counts]:
    """Return how many rows ``rank`` sends to each rank and receives from each. Those it keeps are in both.

    Each kind's surpluses and deficits are laid along a line in rank order, and rows go where they overlap.
    """
    surplus = np.maximum(counts - quotas, 0)
    deficit = np.maximum(quotas - counts, 0)
    tables = []
    for own, others in ((surplus, deficit), (deficit, surplus)):
        end, ends = own[: rank + 1].sum(axis=0), others.cumsum(axis=0)
        table = np.maximum(np.minimum(end, ends) - np.maximum(end - own[rank], ends - others), 0)
        table[rank] = np.minimum(counts[rank], quotas[rank])
        tables.append(table)
    return tables[0], tables[1]
