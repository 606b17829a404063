"""From a micro-batch's documents to the tokens that one rank takes, and from its logits to the objective."""

from collections.abc import Mapping
from functools import partial
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from isoshard import collectives
from isoshard.data.documents import IGNORED, Integers
from isoshard.kernels.upload import upload
from isoshard.mesh.axis import Axis
from isoshard.model.network import Traits
from isoshard.objectives.examples import Example
from isoshard.objectives.interface import GroupLoss, MicroBatchLoss
from isoshard.parallel.balancing.transfers import fair_quotas, transfers
from isoshard.parallel.context.partition import TokenSpans, place
from isoshard.parallel.parallelism import Parallelism
from isoshard.parallel.route import Moves
from isoshard.parallel.tensor.loss import ChunkedLogits
from isoshard.parallel.tokens import Logits, Rows, Tokens

Groups = Mapping[int, list[Example]]  # The keys are the groups' numbers in their step.


class Step(NamedTuple):
    objective: MicroBatchLoss
    key: int | None  # Without it, dropout and the balancing loss are off.
    tokens: int
    targets: int


def to_tokens(groups: Groups, step: Step, traits: Traits, parallelism: Parallelism) -> Tokens:
    """Return this rank's part of a micro-batch.

    The ring has a part for each grid row of each ``cp`` rank. The ``ulysses`` ranks split that, and under
    sequence parallelism the tensor ranks split their part again.
    """
    mesh, sequence, row = parallelism.mesh, parallelism.tp.sequence, parallelism.mesh.grid.column
    on_device = partial(upload, device=mesh.device)
    examples = [example for group in groups.values() for example in group]
    lengths = {example.number: len(example) for example in examples}
    starts = dict(zip(lengths, accumulate(lengths.values(), initial=0), strict=False))
    ids, answers = _joined([x.ids for x in examples]), _joined([x.answers for x in examples])

    def indices(spans: TokenSpans) -> Integers:
        return _joined([np.arange(starts[n] + start, starts[n] + stop) for n, start, stop in spans.spans])

    ring_spans = place(lengths, mesh.cp.size * row.size, traits.cost.per_pair.keys())
    parts = [spans.split(mesh.ulysses.size) for spans in ring_spans]
    # For each rank of the context axis, this has the tokens of each holder on its tensor axis.
    held = [
        [x for at in range(row.size) for x in parts[cp * row.size + at][ulysses].split(sequence.size)]
        for cp in range(mesh.cp.size)
        for ulysses in range(mesh.ulysses.size)
    ]
    own, holder = mesh.context.rank, row.rank * sequence.size + sequence.rank
    by_holder = [list(map(indices, peers)) for peers in zip(*held, strict=True)]
    predicting = [[x[answers[x] != IGNORED] for x in peers] for peers in by_holder]
    # Rows move between like holders. Taken as kinds, the holders also even out the tensor axes' totals.
    counts = np.array([list(map(len, peers)) for peers in predicting]).T
    fair = fair_quotas(counts) if traits.moves_targets else counts
    evened = (_evened(peers, counts[:, [i]], fair[:, [i]], own) for i, peers in enumerate(predicting))
    arriving, moves = zip(*evened, strict=True)
    targets = np.concatenate(arriving)
    places = np.cumsum(answers != IGNORED)[targets] - 1
    return Tokens(
        ids=on_device(ids[_joined([peers[own] for peers in by_holder])]),
        rows=Rows(list(map(len, held[own]))),
        held=held[own][holder],
        positions=parts[mesh.cp.rank * row.size + row.rank][mesh.ulysses.rank].coordinates(mesh.device)[1],
        ring_spans=ring_spans,
        target_rows=on_device(np.flatnonzero(answers[by_holder[holder][own]] != IGNORED)),
        target_moves=moves[holder],
        target_ids=on_device(answers[targets]),
        target_sizes=list(map(len, arriving)),
        loss=lambda logits: step.objective(_Predictions(logits, groups, places, mesh.context)),
        step_key=step.key,
        step_tokens=step.tokens,
        step_targets=max(step.targets, 1),
        documents=on_device(np.array(sorted(lengths), dtype=np.int64)),
    )


class _Predictions(NamedTuple):
    """This rank has the ``logits``, or the scores, of those of the ``groups``' targets at ``places``."""

    logits: Logits | Tensor
    groups: Groups
    places: Integers
    context: Axis

    def cross_entropy(self, scale: float) -> Tensor:
        assert not isinstance(self.logits, Tensor)
        return self.logits.summed_loss(scale)

    def divergence(self, scale: float) -> Tensor:
        assert isinstance(self.logits, ChunkedLogits)
        return self.logits.divergence(scale)

    def sum_over_groups(self, loss: GroupLoss) -> Tensor:
        own = self.logits if isinstance(self.logits, Tensor) else self.logits.logprobs()
        sizes = [example.targets for group in self.groups.values() for example in group]
        spread = own.new_zeros(sum(sizes), *own.shape[1:]).index_copy(0, upload(self.places, own.device), own)
        whole = collectives.all_reduce(spread, self.context)
        by_document = map(torch.flatten, whole.split(sizes) if sizes else ())
        total = whole[:0].sum()  # Backward must reach the head on every rank, whatever the losses depend on.
        for number, group in self.groups.items():
            total = total + torch.as_tensor(loss(number, list(islice(by_document, len(group))))).reshape(())
        # Every context rank has the same total, and needs its gradient. Only the first one's value counts.
        return total if self.context.rank == 0 else total - total.detach()


def _joined(arrays: list[Integers]) -> Integers:
    return np.concatenate([np.empty(0, dtype=np.int64), *arrays])


def _evened(
    rows: list[Integers], counts: Integers, fair: Integers, rank: int
) -> tuple[Integers, Moves | None]:
    """Return the ``rows`` that ``rank`` has once all ranks' are balanced, and the moves that bring them."""
    if (fair == counts).all():
        return rows[rank], None
    sent, received = (table[:, 0] for table in transfers(counts, fair, rank))
    arriving = [
        rows[source][transfers(counts, fair, int(source))[0][:rank].sum() :][: received[source]]
        for source in np.flatnonzero(received)
    ]
    return _joined(arriving), Moves(sent.tolist(), received.tolist())
