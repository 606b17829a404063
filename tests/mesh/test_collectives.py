"""Every collective: fixed vectors, plain-PyTorch definitions and the adjoint identity."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import gloo_axis

from isoshard import Axis, InputError, collectives
from isoshard.mesh.transport.shm_group import BACKEND


def test_vectors_on_eight_ranks(on_ranks):
    def main(mesh):
        g, tp = mesh.rank, mesh.tp
        x = torch.tensor(0.0, requires_grad=True)
        collectives.copy(x, tp).backward(torch.tensor(float(g)))
        same = torch.arange(32.0).view(8, 4)
        return {
            "ranks": tp.ranks,
            "all_reduce": collectives.all_reduce(torch.tensor(g), tp).item(),
            "copy": x.grad.item(),
            "columns": collectives.split(same, tp, -1).tolist(),
            "rows": collectives.split(same, tp, 0).tolist(),
            "all_gather": collectives.all_gather(torch.full((4,), g), tp, 0).tolist(),
            "equal": collectives.reduce_scatter(torch.arange(4)[:, None].expand(4, 4), tp, 0).tolist(),
            "unequal": collectives.reduce_scatter(
                100 * g + 10 * torch.arange(4)[:, None] + torch.arange(2), tp, 0
            ).tolist(),
        }

    for g, result in enumerate(on_ranks(main, "tp=4,pp=2")):
        r, first, total, base = g % 4, g // 4 * 4, (6, 22)[g // 4], (600, 2200)[g // 4]
        assert result == {
            "ranks": tuple(range(first, first + 4)),
            "all_reduce": total,
            "copy": total,
            "columns": [[4 * row + r] for row in range(8)],
            "rows": [list(range(8 * r, 8 * r + 4)), list(range(8 * r + 4, 8 * r + 8))],
            "all_gather": [first + i // 4 for i in range(16)],
            "equal": [[4 * r] * 4],
            "unequal": [[base + 40 * r, base + 4 + 40 * r]],
        }


# name: the call; its definition on all ranks' inputs; whether the input and the output are one value
# copied to all ranks; whether the inputs' sizes may differ
CASES = {
    "copy": (lambda x, axis, d, e: collectives.copy(x, axis), lambda xs, r, d, e: xs[r], True, False, False),
    "all_reduce": (
        lambda x, axis, d, e: collectives.all_reduce(x, axis),
        lambda xs, r, d, e: sum(xs),
        False,
        True,
        False,
    ),
    "split": (
        lambda x, axis, d, e: collectives.split(x, axis, d),
        lambda xs, r, d, e: xs[r].tensor_split(len(xs), d)[r],
        True,
        False,
        False,
    ),
    "gather_slice": (
        lambda x, axis, d, e, **k: collectives.all_gather(x, axis, d, grad="slice", **k),
        lambda xs, r, d, e: torch.cat(xs, d),
        False,
        True,
        True,
    ),
    "gather_sum": (
        lambda x, axis, d, e, **k: collectives.all_gather(x, axis, d, grad="sum", **k),
        lambda xs, r, d, e: torch.cat(xs, d),
        False,
        False,
        True,
    ),
    "reduce_scatter": (
        lambda x, axis, d, e: collectives.reduce_scatter(x, axis, d),
        lambda xs, r, d, e: sum(xs).tensor_split(len(xs), d)[r],
        False,
        False,
        False,
    ),
    "all_to_all": (
        lambda x, axis, d, e, **k: collectives.all_to_all(x, axis, e, d, **k),
        lambda xs, r, d, e: torch.cat([x.tensor_split(len(xs), e)[r] for x in xs], d),
        False,
        False,
        True,
    ),
    "ring_shift": (
        lambda x, axis, d, e, **k: collectives.ring_shift(x, axis, **k),
        lambda xs, r, d, e: xs[r - 1],
        False,
        False,
        True,
    ),
}


def apply(mesh, name, inputs, upstream, dims, options, over_gloo):
    x = inputs[mesh.rank].clone().requires_grad_()
    y = CASES[name][0](x, gloo_axis(mesh) if over_gloo else mesh.tp, *dims, **options)
    grad = upstream[mesh.rank].clone()
    y.backward(grad)
    assert torch.equal(x, inputs[mesh.rank])
    assert torch.equal(grad, upstream[mesh.rank])
    return y.detach(), x.grad


def check(on_ranks, name, shape, sizes, dims, pass_sizes=False, over_gloo=False):
    _, definition, copied_in, copied_out, uneven = CASES[name]
    n = len(sizes)
    torch.manual_seed(0)
    shapes = [list(shape) for _ in sizes]
    for own, size in zip(shapes, sizes, strict=True):
        own[dims[0]] = size if uneven else sizes[0]
    inputs = [torch.randn(own[::-1], dtype=torch.float64).permute(2, 1, 0) for own in shapes]
    inputs = inputs[:1] * n if copied_in else inputs
    expected = [definition(inputs, rank, *dims) for rank in range(n)]
    upstream = [torch.randn_like(y) for y in expected]
    upstream = upstream[:1] * n if copied_out else upstream
    options = {"sizes": sizes} if pass_sizes and uneven and (name != "ring_shift" or dims[0] == 0) else {}

    outputs, grads = zip(
        *on_ranks(apply, f"tp={n}", name, inputs, upstream, dims, options, over_gloo), strict=True
    )
    torch.testing.assert_close(list(outputs), expected, rtol=0, atol=1e-12)
    if copied_in:
        torch.testing.assert_close(grads, grads[:1] * n, rtol=0, atol=1e-12)
    # <A x, g> = <x, A* g>, where a value copied to all ranks counts once.
    forward = sum(
        (y * g).sum() for y, g in list(zip(outputs, upstream, strict=True))[: 1 if copied_out else n]
    )
    backward = sum((x * g).sum() for x, g in list(zip(inputs, grads, strict=True))[: 1 if copied_in else n])
    torch.testing.assert_close(forward, backward, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("over_gloo", [False, True])
@settings(max_examples=25)
@given(
    shape=st.tuples(*[st.integers(0, 7)] * 3),
    sizes=st.lists(st.integers(0, 5), min_size=2, max_size=4),
    dims=st.tuples(*[st.integers(-3, 2)] * 2),
    pass_sizes=st.booleans(),
)
def test_definition_and_adjoint(on_ranks, name, over_gloo, shape, sizes, dims, pass_sizes):
    check(on_ranks, name, shape, sizes, dims, pass_sizes, over_gloo)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("sizes", [[301, 97], [301, 0, 150]])
def test_tensors_larger_than_the_shared_memory(on_ranks, name, sizes):
    check(on_ranks, name, (1, 43, 31), sizes, (0, 1))


def test_one_rank_costs_nothing(on_ranks):
    x = torch.ones(3, 2)
    assert on_ranks(lambda mesh: [case[0](x, mesh.tp, 0, 1) is x for case in CASES.values()], "tp=1") == [
        [True] * 8
    ]


def test_bf16_sums_round_once_and_alike(on_ranks):
    def main(mesh):
        x = torch.full((100_000,), 256.0 if mesh.rank == 0 else 1.0, dtype=torch.bfloat16)
        return [collectives.all_reduce(part, mesh.tp).unique().tolist() for part in (x, x[:3])]

    assert on_ranks(main, "tp=3") == [[[258.0], [258.0]]] * 3


def test_results_can_be_changed_in_place(on_ranks):
    def main(mesh):
        x = torch.ones(4, 2, requires_grad=True)
        for name in sorted(CASES.keys() - {"copy"}):
            CASES[name][0](x, mesh.tp, 0, 1).mul_(0).sum().backward()
        return x.tolist(), x.grad.abs().sum().item()

    assert on_ranks(main, "tp=2")[0] == ([[1, 1]] * 4, 0)


def test_given_sizes_are_not_exchanged(on_ranks):
    def main(mesh):
        with mock.patch.object(Axis, "gather_integers", side_effect=AssertionError):
            return collectives.all_gather(torch.ones(mesh.rank), mesh.tp, 0, sizes=[0, 1]).tolist()

    assert on_ranks(main, "tp=2") == [[1], [1]]


def test_mistakes_are_named(on_ranks):
    def main(mesh):
        x = torch.ones(2, 3 + mesh.rank)
        with pytest.raises(InputError, match=r"\[\[2, 3\], \[2, 4\]\] may differ in dimension 0 only"):
            collectives.all_gather(x, mesh.tp, 0)
        with pytest.raises(InputError, match="add up to 2"):
            collectives.split(x, mesh.tp, 0, sizes=[1, 2])
        with pytest.raises(InputError, match="neither 'slice' nor 'sum'"):
            collectives.all_gather(x, mesh.tp, 1, grad="mean")

    on_ranks(main, "tp=2")


def test_torch_distributed_works_over_shared_memory(on_ranks):
    def main(mesh):
        group, rank = mesh.dp.group, mesh.dp.rank
        largest, mean, sent = (torch.full((2, 2), float(rank)).t() for _ in range(3))
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=group)
        dist.all_reduce(mean, dist.ReduceOp.AVG, group=group, async_op=True).wait()
        dist.broadcast(sent, group_src=1, group=group)
        gathered, swapped, share = [torch.empty(1), torch.empty(1)], torch.empty(2), torch.empty(1)
        dist.all_gather(gathered, torch.tensor([float(mesh.rank)]), group=group)
        dist.all_to_all_single(swapped, torch.tensor([0.0, 1]) + 10 * rank, group=group)
        dist.reduce_scatter(share, [torch.ones(1), torch.ones(1) * 2], group=group)
        dist.barrier(group)
        tensors = largest.unique(), mean.unique(), sent.unique(), torch.cat(gathered), swapped, share
        return dist.get_backend(group), [tensor.tolist() for tensor in tensors]

    assert on_ranks(main, "dp=2,tp=2")[3] == (BACKEND, [[1], [0.5], [1], [1, 3], [1, 11], [4]])


@pytest.mark.parametrize("over_gloo", [False, True])
def test_broadcast_and_reduce(on_ranks, over_gloo):
    def main(mesh):
        axis = gloo_axis(mesh) if over_gloo else mesh.tp
        x = torch.full((400_000, 2), 256.0 if mesh.rank == 0 else 1.0 + mesh.rank, dtype=torch.bfloat16)
        total = axis.reduce(x, 2, torch.empty(x.shape)).wait()
        return axis.broadcast(x, 1).wait().unique().tolist(), mesh.rank == 2 and total.unique().tolist()

    assert on_ranks(main, "tp=3") == [([2.0], False), ([2.0], False), ([2.0], [261.0])]
