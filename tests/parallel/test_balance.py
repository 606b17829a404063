"""Balancing tokens by kind: the plan, the exchange, and the trainer's use of it."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from oracle import make_model

import isoshard
from isoshard import Document, InputError
from isoshard.model.hf.folder import ModelFolder
from isoshard.parallel.balancing.transfers import fair_quotas, transfers


@settings(max_examples=300)
@given(
    arrays(
        np.int64,
        array_shapes(min_dims=2, max_dims=2, max_side=9),
        elements=st.integers(0, 3) | st.integers(0, 99),
    )
)
def test_the_plan(counts):
    shares = fair_quotas(counts)
    assert (shares.sum(axis=0) == counts.sum(axis=0)).all()
    assert max(np.ptp(shares, axis=0).max(), np.ptp(shares.sum(axis=1))) <= 1
    assert (fair_quotas(shares) == shares).all()
    sent, received = np.stack([transfers(counts, shares, rank) for rank in range(len(counts))], axis=1)
    assert (sent == received.transpose(1, 0, 2)).all()
    assert (sent >= 0).all()
    assert (sent.sum(axis=1) == counts).all()
    assert (received.sum(axis=1) == shares).all()
    # A rank keeps all that it can, so it never both sends and receives one kind.
    assert (np.minimum(counts, shares) == sent.diagonal().T).all()


def balanced(mesh, kinds_by_rank, replicated=False):
    """The kinds and the numbers of the tokens that this rank ends with."""
    own = torch.tensor(kinds_by_rank[mesh.rank], dtype=torch.int64)
    numbers = torch.arange(len(own)) + sum(map(len, kinds_by_rank[: mesh.rank]))
    before = mesh.job.log.sent
    given = [kind for kinds in kinds_by_rank for kind in kinds] if replicated else own
    plan = isoshard.balance(given, mesh.tp, replicated=replicated)
    assert not replicated or mesh.job.log.sent == before
    arrived = plan.apply(numbers)
    assert plan.apply(own).equal(plan.kinds)
    for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.complex64):
        for shape in ((), (0,), (2, 3)):
            rows = (numbers % 3).view(-1, *[1] * len(shape)).expand(-1, *shape).to(dtype)
            assert plan.restore(plan.apply(rows)).equal(rows)

    x = numbers.double()[:, None].repeat(1, 2).requires_grad_()
    with mock.patch.object(
        isoshard.Axis, "exchange", autospec=True, side_effect=isoshard.Axis.exchange
    ) as exchange:
        y = plan.apply(x)
    assert exchange.call_count <= 1
    (y**2).sum().backward()
    assert x.grad.equal(2 * x)
    y = y.detach().requires_grad_()
    (plan.restore(y) ** 2).sum().backward()
    assert y.grad.equal(2 * y)
    return plan.kinds.tolist(), arrived.tolist()


@settings(max_examples=60)
@given(st.lists(st.lists(st.sampled_from([-3, 0, 1, 2**40]), max_size=12), min_size=1, max_size=4))
def test_every_token_arrives_once_grouped_by_kind(on_ranks, kinds_by_rank):
    everything = [kind for kinds in kinds_by_rank for kind in kinds]
    results = on_ranks(balanced, f"tp={len(kinds_by_rank)}", kinds_by_rank)
    assert sorted(number for _, numbers in results for number in numbers) == list(range(len(everything)))
    assert np.ptp([len(kinds) for kinds, _ in results]) <= 1
    for kinds, numbers in results:
        assert kinds == sorted(kinds) == [everything[number] for number in numbers]
    assert all(np.ptp([kinds.count(kind) for kinds, _ in results]) <= 1 for kind in everything)


def test_eight_ranks_of_three_tokens(on_ranks):
    kinds = [int(token not in (9, 10, 11, 12, 15, 16)) for token in range(1, 25)]
    by_rank = [kinds[start : start + 3] for start in range(0, 24, 3)]
    results = on_ranks(balanced, "tp=8", by_rank)
    assert sorted(kinds for kinds, _ in results) == [[0, 1, 1]] * 6 + [[1, 1, 1]] * 2
    assert on_ranks(balanced, "tp=8", by_rank, replicated=True) == results


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda axis: isoshard.balance([0.5], axis), "flat list of integers"),
        (lambda axis: isoshard.balance(["text"], axis), "flat list of integers"),
        (lambda axis: isoshard.balance([0], None), "must be an axis"),
        (lambda axis: isoshard.balance([[0]], axis), "flat list of integers"),
        (lambda axis: isoshard.balance([0, 1], axis).apply(torch.ones(3)), r"apply takes 2 rows .* \[3\]"),
        (lambda axis: isoshard.balance([0, 1], axis).restore(torch.ones(())), "restore takes 2 rows"),
    ],
)
def test_mistakes(on_ranks, call, message):
    with pytest.raises(InputError, match=message):
        on_ranks(lambda mesh: call(mesh.tp), "tp=1")


@pytest.mark.parametrize("layout", ["cp=3", "ulysses=4", "cp=2,ulysses=2,tp=2", "cp=2,tp=2x2", "tp=2x2"])
def test_ranks_share_the_head_evenly_when_the_answer_is_at_the_end(on_ranks, tmp_path, layout):
    def targets_through_the_head(mesh, folder):
        from isoshard.parallel.tensor import loss

        with mock.patch.object(loss, "exponentiate_", wraps=loss.exponentiate_) as chunk:
            isoshard.Model(folder, mesh).backward([Document([1] * 400, [-100] * 350 + [1] * 50)])
        return sum(len(call.args[0]) for call in chunk.call_args_list), mesh.context.size

    for rows, ranks in on_ranks(targets_through_the_head, layout, ModelFolder.open(make_model(tmp_path))):
        assert abs(rows - 50 / ranks) < 1


def test_the_multimodal_example():
    script = Path(__file__).parents[2] / "examples" / "multimodal.py"
    output = subprocess.check_output([sys.executable, script], text=True, timeout=120)
    assert output.count("160 after") == 2
    assert "gradients equal one device's" in output
