"""From a micro-batch's documents to the tokens that one seat of the layout takes."""

from collections.abc import Mapping
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from isoshard.data.documents import IGNORED, Integers
from isoshard.engine.step_plan import MicroBatch
from isoshard.kernels.upload import upload
from isoshard.model.architecture import Architecture
from isoshard.objectives.examples import Example
from isoshard.parallel.balancing.transfers import fair_shares, transfers
from isoshard.parallel.context.partition import TokenSpans, place
from isoshard.parallel.route import Moves
from isoshard.parallel.tokens import Tokens, TokenSplit


class Step(NamedTuple):
    key: int | None  # None in evaluation
    tokens: int


def to_tokens(
    batch: MicroBatch, arch: Architecture, token_split: TokenSplit, step: Step, device: torch.device
) -> Tokens:
    on_device = partial(upload, device=device)
    examples = {example.number: example for example in batch}
    rows = token_split.row.size
    ring_spans = place(
        {n: len(example) for n, example in examples.items()},
        token_split.cp.size * rows,
        set(arch.window_sizes),
    )
    parts = [token_spans.split(token_split.ulysses.size) for token_spans in ring_spans]
    # For each tensor axis of this replica, what its holders hold.
    groups = [
        [
            held
            for row in range(rows)
            for held in parts[cp * rows + row][ulysses].split(token_split.sequence.size)
        ]
        for cp, ulysses in product(range(token_split.cp.size), range(token_split.ulysses.size))
    ]
    group = token_split.cp.rank * token_split.ulysses.size + token_split.ulysses.rank
    holder = token_split.row.rank * token_split.sequence.size + token_split.sequence.rank
    answers = [[_taken(examples, "answers", held) for held in peers] for peers in zip(*groups, strict=True)]
    wanted = [[x[x != IGNORED] for x in peers] for peers in answers]
    # Rows move between like holders. Taken as kinds, the holders also even out the tensor axes' totals.
    counts = np.array([list(map(len, peers)) for peers in wanted]).T
    shares = fair_shares(counts)
    evened = (_evened(peers, counts[:, [i]], shares[:, [i]], group) for i, peers in enumerate(wanted))
    targets, moves = zip(*evened, strict=True)
    return Tokens(
        ids=on_device(_taken(examples, "ids", *groups[group])),
        sizes=list(map(len, groups[group])),
        held=groups[group][holder],
        positions=parts[token_split.cp.rank * rows + token_split.row.rank][
            token_split.ulysses.rank
        ].coordinates(device)[1],
        ring_spans=ring_spans,
        target_rows=on_device(np.flatnonzero(answers[holder][group] != IGNORED)),
        target_moves=moves[holder],
        target_ids=on_device(np.concatenate(targets)),
        target_sizes=list(map(len, targets)),
        step_key=step.key,
        step_tokens=step.tokens,
        documents=on_device(np.array(sorted(examples), dtype=np.int64)),
    )


def _taken(examples: Mapping[int, Example], field: str, *ring_spans: TokenSpans) -> Integers:
    spans = (
        getattr(examples[n], field)[start:stop]
        for token_spans in ring_spans
        for n, start, stop in token_spans.spans
    )
    return np.concatenate([np.empty(0, dtype=np.int64), *spans])


def _evened(
    targets: list[Integers], counts: Integers, shares: Integers, rank: int
) -> tuple[Integers, Moves | None]:
    """The targets that ``rank`` has once all ranks' are balanced, and the moves that bring their rows."""
    if (shares == counts).all():
        return targets[rank], None
    sent, received = (table[:, 0] for table in transfers(counts, shares, rank))
    arriving = [
        targets[source][transfers(counts, shares, int(source))[0][:rank].sum() :][: received[source]]
        for source in np.flatnonzero(received)
    ]
    return np.concatenate([targets[rank][:0], *arriving]), Moves(sent.tolist(), received.tolist())
