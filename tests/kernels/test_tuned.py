"""``kernels="tuned"`` and fp8, as far as a CPU can check them."""

import math
import shutil
from unittest import mock

import pytest
import ranks
import torch
from oracle import assert_steps_match, make_documents, make_model, reference_step
from torch._dynamo.utils import counters

import isoshard
from isoshard.kernels.choice import PLAIN, TUNED
from isoshard.kernels.gemm.fp8 import Fp8
from isoshard.kernels.gemm.matmul import add_matmul_, matmul
from isoshard.model.hf.folder import ModelFolder

DOCUMENTS = make_documents()
needs_compiler = pytest.mark.skipif(shutil.which("g++") is None, reason="there is no C++ compiler")


@needs_compiler
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_fused_gradients_match_and_new_token_counts_compile_nothing(tmp_path, family):
    def steps(mesh):
        model = isoshard.Model(make_model(tmp_path, family), mesh, precision="fp64", kernels="tuned")
        graphs = []
        for lengths in [(30,), (2,), (3,), (10,), (97,), (37, 37), (1, 13, 17, 3, 29, 8), (500, 500, 400)]:
            documents = make_documents(lengths)
            loss, gradients = model.backward(documents), dict(model.gradients())
            step = loss, isoshard.Optimizer(model, lr=0).step(), gradients
            assert_steps_match(step, reference_step(tmp_path, documents), 1e-9)
            graphs.append(counters["stats"]["unique_graphs"])
        return graphs

    before, graphs = counters["stats"]["unique_graphs"], isoshard.run(steps, "dp=1")[0]
    assert graphs[0] > before
    assert graphs[-1] == graphs[0]
    assert not counters["graph_break"]


@needs_compiler
def test_fused_dropout_and_fp8_are_the_plain_ones(tmp_path):
    folder = ModelFolder.open(make_model(tmp_path, "gpt2", dropout=0.4))
    plain, fused = (
        isoshard.run(ranks.step, "dp=1", folder, DOCUMENTS, kernels=k)[0] for k in ("plain", "tuned")
    )
    assert_steps_match(fused, plain, 1e-9)
    graphs = set()
    for rows in (40, 5, 16, 100, 1024):
        g, x, w = operands(rows)
        actual = three_products(g, x, w, TUNED)
        torch.testing.assert_close(actual, three_products(g, x, w), rtol=0, atol=0)
        graphs.add(counters["stats"]["unique_graphs"])
    assert len(graphs) == 1
    assert not counters["graph_break"]


def test_each_model_keeps_its_own_kernels_whatever_runs_meanwhile(tmp_path):
    def compiled_calls(mesh):
        plain, tuned = (isoshard.Model(make_model(tmp_path), mesh, kernels=k) for k in ("plain", "tuned"))
        counts = []

        def run_plain(*_):
            before = compiled.call_count
            plain.backward(DOCUMENTS)
            counts.append(compiled.call_count - before)

        tuned.stages[0].register_forward_hook(run_plain)
        with mock.patch("isoshard.kernels.fusion._compiled", side_effect=lambda f: f) as compiled:
            tuned.backward(DOCUMENTS)
        return counts, {call.args[0].__name__ for call in compiled.call_args_list}

    with mock.patch("shutil.which", return_value="g++"):
        counts, fused = isoshard.run(compiled_calls, "dp=1")[0]
    assert counts == [0]
    assert fused == {"_forward", "_backward", "_value", "_gradient", "_rotate", "_exponentiate_"}


def test_tuned_kernels_without_a_compiler_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(isoshard.InputError, match="need no-such-compiler"):
        isoshard.run(ranks.step, "dp=1", make_model(tmp_path), DOCUMENTS, kernels="tuned")


def operands(rows, device="cpu"):
    torch.manual_seed(0)
    sizes = ((rows, 37), 1e-7), ((rows, 50), 300), ((37, 50), 0.02)
    return [torch.randn(shape, device=device).mul(scale).bfloat16() for shape, scale in sizes]


def three_products(g, x, w, kernels=PLAIN):
    products = Fp8(kernels)
    return products.forward(x, w), products.dgrad(g, w), products.wgrad(g, x)


@pytest.mark.parametrize("rows", [0, 1, 48, 75])
def test_fp8_products(rows):
    g, x, w = operands(rows)
    emulated = three_products(g, x, w)
    with mock.patch("isoshard.kernels.gemm.fp8.has_fp8", return_value=True):  # PyTorch's own fp8 product
        torch.testing.assert_close(three_products(g, x, w), emulated, rtol=2**-7, atol=0)
    g, x, w = (t.double() for t in (g, x, w))
    # Rounding to m bits errs by about 2**-m / 5, and a gradient has two where the others have three.
    for actual, exact, most in zip(emulated, (x @ w.T, g @ w, g.T @ x), (0.05, 0.08, 0.08), strict=True):
        assert actual.shape == exact.shape
        assert 0.01 * exact.norm() <= (actual - exact).norm() <= most * exact.norm()


def test_fp8_does_not_hide_an_overflow():
    g, x, w = operands(20)
    g[3, 3] = math.inf
    assert [bool(y.isfinite().all()) for y in three_products(g, x, w)] == [True, False, False]


@pytest.mark.parametrize("layout", ["tp=3", "tp=2x2", "dp=2,cp=2", "pp=2"])
def test_layouts_differ_in_fp8_by_less_than_its_rounding(on_ranks, tmp_path, layout):
    def distance(a, b):
        return math.hypot(*((a[2][name] - b[2][name]).norm() for name in a[2]))

    folder = ModelFolder.open(make_model(tmp_path))
    exact, rounded, one = (
        on_ranks(ranks.step, "dp=1", folder, DOCUMENTS, p)[0] for p in ("fp64", "bf16", "fp8")
    )
    assert 3 * distance(rounded, exact) < distance(one, exact) < 0.3 * exact[1]
    assert distance(on_ranks(ranks.step, layout, folder, DOCUMENTS, "fp8")[0], one) < distance(one, exact)


def test_a_gpus_products_have_shapes_that_pytorch_accepts():
    """Tensors without data are checked as a GPU's are."""
    g, x, w = operands(75, "meta")
    with mock.patch("isoshard.kernels.gemm.fp8.has_fp8", return_value=True):
        assert [y.shape for y in three_products(g, x, w)] == [(75, 37), (75, 50), (37, 50)]
    with mock.patch("isoshard.kernels.gemm.matmul._widens_inside", return_value=True):
        total = torch.empty(37, 50, device="meta")
        assert matmul(g.t(), x, total) is total
        if torch.__version__ >= "2.13":  # 2.11's shape function takes the dtype for beta
            assert add_matmul_(total, g.t(), x) is total
