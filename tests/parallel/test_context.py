"""Ring attention and Ulysses: the public ``Context``, the placement of tokens, and the plan of the hops."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import ranks
import torch
from flash import flash_on_the_cpu
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import config_only
from plain import plain_attention, visible

import isoshard
from isoshard import InputError
from isoshard.kernels.attention.interface import WindowSize
from isoshard.parallel.context.partition import place
from isoshard.parallel.context.ring_plan import plan_ring

CPU = torch.device("cpu")
CAUSAL = WindowSize.of(True, None)


def inputs(lengths, dtype=torch.float64, heads=(6, 2, 2, 6), size=8):
    """q, k, v and the output's gradient, all exact in bf16."""
    torch.manual_seed(0)
    return [torch.randn(sum(lengths), n, size).bfloat16().to(dtype) for n in heads]


def attend(mesh, lengths, tensors, causal=True, window=None, flash=False, **options):
    *wholes, upstream = tensors
    context = isoshard.Context(lengths, mesh, causal=causal, window=window)
    mine = [context.split(x).requires_grad_() for x in wholes]
    with flash_on_the_cpu() if flash else nullcontext():
        out = context.gather(context.attend(*mine, **options))
        gradients = torch.autograd.grad(out, mine, upstream)
    assert context.gather(context.positions).tolist() == [n for length in lengths for n in range(length)]
    return [x.detach().double() for x in (out, *map(context.gather, gradients))]


def expected(lengths, tensors, causal=True, window=None):
    *wholes, upstream = (x.double().clone().requires_grad_() for x in tensors)
    groups = (wholes[0].shape[1] // wholes[1].shape[1],) * wholes[1].shape[1]
    out = plain_attention(*wholes, lengths, groups, WindowSize.of(causal, window))
    return [out.detach(), *torch.autograd.grad(out, wholes, upstream)]


@settings(max_examples=150)
@given(
    st.sampled_from(
        ["cp=1", "cp=2", "cp=3", "cp=4", "cp=8", "ulysses=4", "cp=2,ulysses=4", "cp=3,ulysses=2"]
    ),
    st.lists(st.integers(0, 5) | st.integers(0, 150), max_size=5),
    st.booleans(),
    st.none() | st.integers(1, 100),
    st.booleans(),
)
def test_any_documents_and_masks(on_ranks, layout, lengths, causal, window, flash):
    case = lengths, inputs(lengths), causal, window
    torch.testing.assert_close(
        on_ranks(attend, layout, *case, flash)[-1], expected(*case), rtol=0, atol=1e-12
    )


@pytest.mark.parametrize("layout", ["cp=3", "cp=2,ulysses=4"])
@pytest.mark.parametrize(("causal", "window"), [(True, None), (False, 30)])
def test_dropout_ignores_the_layout(on_ranks, layout, causal, window):
    case = (90, 2, 31), inputs((90, 2, 31)), causal, window
    one_device, other_seed = (
        on_ranks(attend, "cp=1", *case, dropout=0.5, seed=seed)[0] for seed in ("a", "b")
    )
    assert not torch.allclose(one_device[0], other_seed[0])
    torch.testing.assert_close(
        on_ranks(attend, layout, *case, dropout=0.5, seed="a")[0], one_device, rtol=0, atol=1e-12
    )


def test_a_change_in_one_document_leaves_the_others_alone(on_ranks):
    lengths, tensors = (50, 41, 3), inputs((50, 41, 3))
    before = on_ranks(attend, "cp=3", lengths, tensors)[0]
    for x in tensors[:3]:
        x[7] += 1
    for old, new in zip(before, on_ranks(attend, "cp=3", lengths, tensors)[0], strict=True):
        assert not old[:50].equal(new[:50])
        assert old[50:].equal(new[50:])


@pytest.mark.parametrize("rise", [0, 200, -200])
def test_bf16_on_a_ring_of_8_with_blocks_far_apart(on_ranks, rise):
    lengths, tensors = (1024,), inputs((1024,), torch.bfloat16, (2, 1, 1, 2), 64)
    tensors[0][..., 0] = 8
    tensors[1][..., 0] = (torch.arange(1024) // 64 % 3 == 1)[:, None] * rise
    truth = expected(lengths, tensors)
    ring, one_device = (on_ranks(attend, layout, lengths, tensors)[0] for layout in ("cp=8", "cp=1"))
    for mine, single, exact in zip(ring, one_device, truth, strict=True):
        assert (mine - exact).norm() < 2 * (single - exact).norm()


def pairs_in(block):
    if block.window_size == (None, None):
        return sum(q * k for q, k in zip(block.queries, block.keys, strict=True))
    before, after = (max(block.keys, default=0) if side is None else side for side in block.window_size)
    rows = [(np.arange(length), length) for length in block.queries]
    return sum((np.minimum(i, before) + 1 + np.minimum(length - 1 - i, after)).sum() for i, length in rows)


def plans(lengths, ring, window_size):
    ring_spans = place(dict(enumerate(lengths)), ring, [window_size])
    return ring_spans, [plan_ring(ring_spans, rank, window_size, (1,), CPU) for rank in range(ring)]


def work(plan):
    return pairs_in(plan.own) + sum(pairs_in(visit.block) for hop in plan.hops for visit in hop.visits)


def the_mix(seed, tokens=65_536):
    ends = np.random.default_rng(seed).lognormal(np.log(1000), 1.5, 500).astype(int).cumsum()
    return np.diff([0, *ends[ends < tokens], tokens]).tolist()


@pytest.mark.parametrize("lengths", [[65_536], [65_537], *map(the_mix, range(5))])
@pytest.mark.parametrize(
    "window_size",
    [CAUSAL, WindowSize.of(False, None), WindowSize.of(True, 4096), WindowSize.of(True, 30_000)],
)
def test_ranks_get_equal_work_and_equal_tokens(lengths, window_size):
    ring_spans, by_rank = plans(lengths, 8, window_size)
    for loads in (list(map(work, by_rank)), list(map(len, ring_spans))):
        assert max(loads) <= 1.05 * np.mean(loads)


@given(
    st.lists(st.integers(1, 80), min_size=1, max_size=6),
    st.integers(2, 5),
    st.booleans(),
    st.none() | st.integers(1, 50),
)
def test_nothing_hidden_is_computed_or_sent(lengths, ring, causal, window):
    window_size, starts = WindowSize.of(causal, window), torch.tensor([0, *lengths]).cumsum(0)
    (ring_spans, by_rank), seen = plans(lengths, ring, window_size), visible(lengths, window_size)
    rows = [
        starts[documents] + positions for documents, positions in (s.coordinates(CPU) for s in ring_spans)
    ]
    assert torch.cat(rows).sort().values.equal(torch.arange(sum(lengths)))
    for rank, plan in enumerate(by_rank):
        assert work(plan) == seen[rows[rank]].sum()
        for hop in plan.hops[1:]:
            needed = seen[rows[(rank + hop.steps) % ring]][:, rows[rank]].any(dim=0)
            assert hop.sent.equal(needed.nonzero()[:, 0])


def test_documents_that_even_out_whole_are_not_cut():
    assert all(not plan.hops for plan in plans([512] * 16, 4, CAUSAL)[1])


def test_a_hop_sends_kv_heads_only_and_sets_off_before_the_work(on_ranks):
    def events(mesh):
        from isoshard.kernels.attention.tiles import Tiles

        seen, shift, forward = [], isoshard.Axis.shift, Tiles.forward
        context = isoshard.Context([60], mesh, causal=False)
        with (
            mock.patch.object(isoshard.Axis, "shift", lambda *a: seen.append(a[1].shape) or shift(*a)),
            mock.patch.object(Tiles, "forward", lambda *a: seen.append("block") or forward(*a)),
        ):
            context.attend(*map(context.split, inputs([60])[:3]))
        return seen

    assert on_ranks(events, "cp=3")[0] == [(20, 2, 2, 8), "block", (20, 2, 2, 8), "block", "block"]


@ranks.needs_allocator_counts
def test_a_ranks_activations_are_its_share_and_linear_in_length(on_ranks, tmp_path):
    shape = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 1, "num_key_value_heads": 1}
    folder = config_only(
        tmp_path, model_type="mistral", num_hidden_layers=1, sliding_window=600, vocab_size=8, **shape
    )
    whole = on_ranks(ranks.kept, "dp=1", folder, [4096])[0][0]
    for length in (4096, 40_960):
        for activations, _ in on_ranks(ranks.kept, "cp=4", folder, [length]):
            assert activations == pytest.approx(whole / 4096 * length / 4, rel=0.15)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mesh, q: isoshard.Context([5, -1], mesh), "a length is -1"),
        (lambda mesh, q: isoshard.Context([5], mesh, window=0), "window is 0"),
        (lambda mesh, q: isoshard.Context(torch.tensor([5]), mesh, window=2.5), "window is 2.5"),
        (lambda mesh, q: isoshard.Context(iter([4]), mesh).split(q), "5 rows, but the documents have 4"),
        (lambda mesh, q: isoshard.Context([5], mesh).attend(q, q[:, :4], q[:, :4]), "multiple of"),
        (lambda mesh, q: isoshard.Context([5], mesh).attend(q, q, q.double()), "one dtype"),
        (lambda mesh, q: isoshard.Context([5], mesh).attend(q, q, q, dropout=0.1), "needs a seed"),
    ],
)
def test_mistakes(on_ranks, call, message):
    with pytest.raises(InputError, match=message):
        on_ranks(call, "cp=1", torch.ones(5, 6, 8))
