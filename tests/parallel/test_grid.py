"""SUMMA's products, and what a grid sends and keeps."""

from fractions import Fraction
from unittest import mock

import pytest
import ranks
import torch
from oracle import config_only, make_documents, make_model

import isoshard
from isoshard import InputError, summa
from isoshard.model.hf.folder import ModelFolder

PRODUCTS = {"ab": lambda a, b: a @ b, "abt": lambda a, b: a @ b.T, "atb": lambda a, b: a.T @ b}


def block(x, grid):
    row, column, _ = grid
    return x.tensor_split(column.size, 0)[column.rank].tensor_split(row.size, 1)[row.rank]


def products_match(mesh, sizes, dtype, tolerance):
    m, k, n = sizes
    for form, shapes in {"ab": ((m, k), (k, n)), "abt": ((m, n), (k, n)), "atb": ((m, k), (m, n))}.items():
        torch.manual_seed(0)
        wholes = [torch.randn(shape).to(dtype).double().requires_grad_() for shape in shapes]
        expected = PRODUCTS[form](*wholes)
        upstream = torch.randn_like(expected).to(dtype)
        expected = [expected, *torch.autograd.grad(expected, wholes, upstream.double())]

        blocks = [block(x.detach(), mesh.grid).to(dtype).requires_grad_() for x in wholes]
        out = getattr(summa, form)(*blocks, mesh.grid, k=k if form == "abt" else None)
        actual = [out, *torch.autograd.grad(out, blocks, block(upstream, mesh.grid))]
        getattr(summa, form)(*(x * 0 for x in blocks), mesh.grid)  # would overwrite a result that is a buffer
        for mine, whole in zip(actual, expected, strict=True):
            scale = whole.abs().max().item() if whole.numel() else 0
            torch.testing.assert_close(mine.double(), block(whole, mesh.grid), rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize("layout", ["tp=1x1", "tp=1x3", "tp=3x1", "tp=2x2", "tp=2x3", "tp=3x2", "tp=3x3"])
@pytest.mark.parametrize("sizes", [(12, 12, 12), (13, 29, 7), (1, 2, 1), (5, 1, 0), (3, 0, 4)])
def test_the_products_and_their_gradients(on_ranks, layout, sizes):
    on_ranks(products_match, layout, sizes, torch.float64, 1e-14)
    on_ranks(products_match, layout, sizes, torch.bfloat16, 2**-6)


def test_blocks_that_do_not_fit_are_refused(on_ranks):
    with pytest.raises(InputError, match=r"must be \[2, 3\] and \[3, 5\]"):
        on_ranks(lambda mesh: summa.ab(torch.ones(2, 3), torch.ones(4, 5), mesh.grid), "tp=1x1")


def test_the_next_panel_sets_off_before_this_one_is_multiplied(on_ranks):
    def events(mesh):
        seen, broadcast = [], isoshard.Axis.broadcast
        with (
            mock.patch.object(isoshard.Axis, "broadcast", lambda *a: seen.append("send") or broadcast(*a)),
            mock.patch(
                "isoshard.kernels.gemm.linear.matmul", lambda a, b, *_: seen.append("multiply") or a @ b
            ),
            mock.patch(
                "isoshard.kernels.gemm.linear.add_matmul_", side_effect=lambda *_: seen.append("multiply")
            ),
        ):
            summa.ab(torch.ones(2, 2), torch.ones(2, 2), mesh.grid, k=6)
        return seen

    assert on_ranks(events, "tp=3x3")[0] == ["send"] * 4 + ["multiply"] + ["send"] * 2 + ["multiply"] * 2


def test_buffers_are_made_in_the_first_step_only(on_ranks, tmp_path):
    def addresses(mesh, folder, documents):
        model, seen = isoshard.Model(folder, mesh, precision="fp64"), []
        optimizer, workspaces = (
            isoshard.Optimizer(model, lr=0.1),
            [mesh.grid.workspace, model.state.workspace],
        )
        for _ in range(3):
            model.backward(documents)
            gradients = dict(model.gradients())
            seen.append(([dict(workspace._buffers) for workspace in workspaces], gradients, str(gradients)))
            optimizer.step()
        assert all(str(gradients) == as_made for _, gradients, as_made in seen)
        return [[x.data_ptr() for buffers in step for x in buffers.values()] for step, _, _ in seen]

    for first, *later in on_ranks(
        addresses, "tp=2x3", ModelFolder.open(make_model(tmp_path)), make_documents()
    ):
        assert len(first) > 10
        assert later == [first, first]


@pytest.mark.parametrize(
    ("layout", "sequence_parallel"),
    [("tp=4", True), ("tp=4", False), *((f"tp={grid}", True) for grid in ("2x2", "2x3", "3x2", "3x3"))],
)
def test_a_layer_sends_what_the_docs_say(on_ranks, tmp_path, layout, sequence_parallel):
    def sent(mesh, folder, documents):
        model = isoshard.Model(folder, mesh, precision="fp64", sequence_parallel=sequence_parallel)
        before = mesh.job.log.sent
        with mock.patch("isoshard.engine.state.bucket.Bucket.reduce"):  # the docs count it with the optimizer
            model.backward(documents)
        return mesh.job.log.sent - before

    hidden, documents, tokens = 24, make_documents([10] * 6), 60
    shape = {"model_type": "gpt2", "n_embd": hidden, "n_head": 12, "vocab_size": 97}
    one, two = (
        sum(on_ranks(sent, layout, config_only(tmp_path, **shape, n_layer=n), documents)) for n in (1, 2)
    )
    if "x" in layout:
        rows, columns = map(int, layout[3:].split("x"))
        products = 3 * (7 * tokens * hidden * (columns - 1) + 12 * hidden**2 * (rows - 1))
        expected = products + 16 * tokens * (columns - 1)
    else:
        expected = (10 if sequence_parallel else 8) * tokens * hidden * 3
    assert Fraction(two - one, 8) == expected


@ranks.needs_allocator_counts
def test_a_rank_keeps_its_share_of_activations_and_weights(on_ranks, tmp_path):
    shape = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4, "num_key_value_heads": 2}
    folder = config_only(tmp_path, model_type="llama", num_hidden_layers=4, vocab_size=512, **shape)
    (whole,), parts = (on_ranks(ranks.kept, layout, folder, [512] * 16) for layout in ("dp=1", "tp=2x2"))
    for part in parts:
        assert part == pytest.approx([amount / 4 for amount in whole], rel=0.15)
