"""``isoshard.recompute``, and the trainer's modes."""

import gc
import weakref
from collections import Counter
from unittest import mock

import pytest
import ranks
import torch
from oracle import assert_steps_match, config_only, make_documents, make_model
from torch.nn.functional import dropout

import isoshard
from isoshard import InputError, collectives
from isoshard.model.hf.folder import ModelFolder

DOCUMENTS = make_documents()


def awkward(x, parts, *, power, mask, label, twin, weight, nothing):
    assert twin is x
    first, second = parts["pair"]
    y = dropout(x.t().view(-1), 0.5).view(x.shape[::-1]).t() ** power * mask
    with torch.autocast("cpu", torch.bfloat16, enabled=False):
        scalar = (second * first[::2].sum()).sin()
    return {"y": y.float() @ weight, "rest": (label, [scalar + nothing.sum(), mask.sum()], None)}


def gradients_of_awkward(mesh, recomputed, **options):
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((7, 5), (14,), (), (0, 3))]
    weight = torch.nn.Parameter(torch.randn(7, 3) + mesh.rank)
    x, mask = leaves[0].exp().t(), (torch.rand(5, 1) < 0.7).expand(5, 7)
    before, seen = x.clone(), (x.data_ptr(), x.stride())
    args = x, {"pair": (leaves[1][1::2], leaves[2])}
    kwargs = {"power": 2, "mask": mask, "label": "text", "twin": x, "weight": weight, "nothing": leaves[3]}
    with torch.autocast("cpu", torch.bfloat16):
        if recomputed:
            out = isoshard.recompute(awkward, *args, partition=mesh.tp, **options, **kwargs)
        else:
            out = awkward(*args, **kwargs)
    assert (out["y"].dtype, out["rest"][0]) == (torch.bfloat16, "text")
    loss, draw = out["y"].float().square().sum() + out["rest"][1][0], torch.rand(1)
    gradients = [torch.autograd.grad(loss, [*leaves, weight], retain_graph=True) for _ in range(2)]
    assert x.equal(before)
    assert (x.data_ptr(), x.stride()) == seen
    return gradients, draw, torch.rand(1)


@pytest.mark.parametrize("layout", ["tp=1", "tp=2", "tp=3", "dp=2,tp=4"])
@pytest.mark.parametrize("offload", [False, True])
def test_any_arguments_results_and_sizes(on_ranks, layout, offload):
    expected = on_ranks(gradients_of_awkward, layout, False)
    torch.testing.assert_close(
        on_ranks(gradients_of_awkward, layout, True, offload=offload), expected, rtol=0, atol=0
    )


def test_nested_segments_with_collectives_and_second_derivatives(on_ranks):
    def derivatives(mesh, recomputed):
        def call(fn, x):
            return isoshard.recompute(fn, x, partition=mesh.tp) if recomputed else fn(x)

        def inner(x):
            return collectives.all_reduce((collectives.copy(x, mesh.tp) * (mesh.rank + 1)).sin(), mesh.tp)

        x = torch.linspace(0, 1, 11, dtype=torch.float64, requires_grad=True)
        y = call(lambda x: call(inner, call(inner, x).tanh()) * x, call(inner, x))
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return first.detach(), torch.autograd.grad(first.square().sum(), x)

    torch.testing.assert_close(
        *(on_ranks(derivatives, "tp=3", flag) for flag in (True, False)), rtol=1e-12, atol=0
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda x, rank: [x, x + (rank == 2) * 1e-6],
            r"tensor 2 of 2 \(here \[4, 6\].* between ranks 0 and 2",
        ),
        (lambda x, rank: [x.roll(rank, 0)], "tensor 1 of 1"),
        (lambda x, rank: [x * (-1) ** rank], "tensor 1 of 1"),
        (lambda x, rank: [x[: rank + 1]], "tensor 1 of 1"),
        (lambda x, rank: [x.t().contiguous().t() if rank else x], "tensor 1 of 1"),
        (lambda x, rank: [x + 0 for _ in range(rank)], r"gave \[0, 1, 2\]"),
    ],
)
def test_inputs_that_differ_between_ranks_are_an_error(on_ranks, make, message):
    def attempt(mesh):
        inputs = make(torch.linspace(0, 1, 24).view(4, 6).requires_grad_(), mesh.rank)
        with pytest.raises(InputError, match="the same on every rank.*" + message):
            isoshard.recompute(lambda *_: None, *inputs, partition=mesh.tp)

    on_ranks(attempt, "tp=3")


def test_only_shares_are_kept_and_the_next_is_fetched_ahead(on_ranks):
    def events(mesh):
        seen, gather, inputs = [], isoshard.Axis.gather, []

        def layer(x, number):
            seen.append(f"run {number}")
            return x.sin()

        x = torch.ones(10, requires_grad=True)
        for number in range(3):
            x = x + 1
            inputs.append(weakref.ref(x.untyped_storage()))
            x = isoshard.recompute(layer, x, number, partition=mesh.tp)
        gc.collect()
        assert [storage() for storage in inputs] == [None] * 3
        seen.clear()
        with mock.patch.object(isoshard.Axis, "gather", lambda *a: seen.append(len(a[1])) or gather(*a)):
            x.sum().backward()
        return seen

    for seen, share in zip(on_ranks(events, "tp=3"), (4, 3, 3), strict=True):
        assert seen == [share, share, "run 2", share, "run 1", "run 0"]


@pytest.fixture(scope="module", params=["gpt2", "bert", "qwen3"])
def plain(request, tmp_path_factory):
    folder = ModelFolder.open(make_model(tmp_path_factory.mktemp("model"), request.param, dropout=0.5))
    return folder, isoshard.run(ranks.step, "dp=1", folder, DOCUMENTS)[0]


@pytest.mark.parametrize("layout", ["dp=1", "dp=2,tp=2", "tp=3", "tp=2x3", "cp=3", "cp=2,ulysses=2,tp=2"])
@pytest.mark.parametrize("mode", ["selective", "most", "full"])
def test_gradients_with_dropout_equal_those_without_recompute(on_ranks, plain, layout, mode):
    def in_tiles(mesh, *args, **options):
        with mock.patch("isoshard.parallel.recompute.policy.TILE_TOKENS", 7):
            return ranks.step(mesh, *args, **options)

    folder, expected = plain
    for main, options in [
        (ranks.step, {"micro_tokens": 30, "offload": True}),
        (in_tiles, {"sequence_parallel": layout == "tp=3"}),
    ]:
        assert_steps_match(
            on_ranks(main, layout, folder, DOCUMENTS, recompute=mode, **options)[-1], expected, 1e-9
        )


@pytest.mark.parametrize(
    ("mode", "tile", "products", "attentions"),
    [
        ("none", 99, 12, 1),
        ("selective", 99, 12, 1),
        ("most", 99, 15, 1),
        ("full", 99, 15, 2),
        ("full", 40, 22, 2),
    ],
)
def test_each_mode_computes_again_what_it_says(on_ranks, tmp_path, mode, tile, products, attentions):
    """The last product is never computed again, since no gradient needs its result. The head adds one."""
    from isoshard.kernels.attention.tiles import Tiles
    from isoshard.kernels.gemm.matmul import add_matmul_, matmul

    folder, calls = ModelFolder.open(make_model(tmp_path, num_hidden_layers=1)), Counter()
    forward = Tiles.forward
    with (
        mock.patch("isoshard.parallel.recompute.policy.TILE_TOKENS", tile),
        mock.patch.multiple(
            "isoshard.kernels.gemm.linear",
            matmul=lambda *a: calls.update(["product"]) or matmul(*a),
            add_matmul_=lambda *a: calls.update(["product"]) or add_matmul_(*a),
        ),
        mock.patch.object(Tiles, "forward", lambda *a, **k: calls.update(["attention"]) or forward(*a, **k)),
    ):
        on_ranks(ranks.step, "dp=1", folder, DOCUMENTS, recompute=mode)
    assert calls == {"product": products + 1, "attention": attentions}


def test_saved_inputs_wait_in_one_buffer(on_ranks, tmp_path):
    def buffers(mesh, folder):
        model, seen = isoshard.Model(folder, mesh, recompute="full", micro_tokens=40), []
        for documents in (DOCUMENTS, DOCUMENTS[:2], DOCUMENTS):
            model.backward(documents)
            seen += model.parallelism.recompute._workspace._buffers.values()
        return len(seen), len({buffer.data_ptr() for buffer in seen})

    assert on_ranks(buffers, "tp=2", ModelFolder.open(make_model(tmp_path))) == [(3, 1)] * 2


SHAPE = {"model_type": "gpt2", "n_embd": 256, "n_head": 4, "n_layer": 4, "n_positions": 1024, "vocab_size": 8}


@ranks.needs_allocator_counts
def test_partitioned_inputs_are_all_that_full_recompute_keeps(on_ranks, tmp_path):
    def saved(layers):
        folder = config_only(tmp_path, **SHAPE | {"n_layer": layers, "n_inner": 16})
        options = {"recompute": "full", "sequence_parallel": False, "layers_only": True}
        return torch.tensor(on_ranks(ranks.kept, "tp=4", folder, [128] * 16, **options))[:, 0]

    assert (saved(6) - saved(2)).tolist() == pytest.approx([4 * 2048 * 256 / 4 * 4] * 4, rel=0.1)


@ranks.needs_allocator_counts
def test_selective_recompute_saves_a_quarter(on_ranks, tmp_path):
    folder = config_only(tmp_path, **SHAPE)
    none, selective, most, full = (
        on_ranks(ranks.kept, "dp=1", folder, [1024], recompute=mode)[0][0]
        for mode in ("none", "selective", "most", "full")
    )
    assert full < most < selective < 0.75 * none


def test_offload_needs_something_to_move(on_ranks, tmp_path):
    with pytest.raises(InputError, match="recompute is none"):
        on_ranks(ranks.step, "dp=1", make_model(tmp_path), DOCUMENTS, recompute="none", offload=True)


@pytest.mark.parametrize("mode", ["selective", "most", "full"])
def test_recompute_costs_no_accuracy_in_bf16(on_ranks, tmp_path, mode):
    folder, documents = ModelFolder.open(make_model(tmp_path)), make_documents([500])
    expected, actual = (
        on_ranks(ranks.step, "dp=1", folder, documents, "bf16", recompute=choice)[0]
        for choice in ("none", mode)
    )
    assert_steps_match(actual, expected, 2**-8)
