"""Whole steps on a GPU over NCCL, against the CPU's. Without a GPU, the same cases still run over Gloo.

Set ISOSHARD_REHEARSE to run over Gloo the cases that only a GPU needs.
"""

import math
import os
from functools import cache

import pytest
import ranks
import torch
from oracle import FAMILIES, assert_steps_match, assert_tensors_match, make_documents, make_model

import isoshard
from isoshard import collectives
from isoshard.model.hf.folder import ModelFolder

DOCUMENTS = make_documents((1, 13, 150, 3, 29, 8))
ALIGNED = {"hidden_size": 96, "head_dim": 16, "intermediate_size": 80}  # as the fused kernels need
EVERYWHERE = ("llama", "mixtral", "bert")  # over Gloo, only these
SHARDED = {"shard_weights": True, "offload": True, "offload_optimizer": True, "micro_tokens": 40}


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    @cache
    def build(family, dropout=0.0):
        shape = ALIGNED | {"hidden_size": 16 * FAMILIES[family].get("num_attention_heads", 6)}
        folder = ModelFolder.open(
            make_model(tmp_path_factory.mktemp(family), family, dropout=dropout, **shape)
        )
        return folder, isoshard.run(ranks.step, "dp=1", folder, DOCUMENTS)[0]

    return build


def needs_cuda(on_device, unless=False):
    if on_device.device != "cuda" and not unless and not os.environ.get("ISOSHARD_REHEARSE"):
        pytest.skip("on a CPU, other tests cover it")


def error(step, exact):
    return math.hypot(*((step[2][name] - exact[2][name]).norm() for name in exact[2])) / exact[1]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("dp=1", {}),
        ("tp=2", {"recompute": "selective"}),
        ("tp=2", {"sequence_parallel": False, "offload": True}),
        ("ulysses=2", {"recompute": "most"}),
        ("cp=2", SHARDED),
        ("pp=2", {"micro_tokens": 20}),
        ("tp=2x2", {}),
        ("dp=2,fsdp=2", SHARDED),
    ],
)
def test_every_gradient(on_device, case, family, layout, options):
    needs_cuda(on_device, unless=family in EVERYWHERE)
    folder, exact = case(family, 0.3)
    for result in on_device(ranks.step, layout, folder, DOCUMENTS, **options):
        assert_steps_match(result, exact, 1e-9)


def test_interleaved_stages_with_large_messages(on_device, tmp_path):
    """NCCL buffers small ones, which would hide a wrong order."""
    length = 200 if on_device.device == "cpu" else 2000
    shape = {"hidden_size": 600, "num_hidden_layers": 4, "max_position_embeddings": 4096}
    folder, documents = (
        ModelFolder.open(make_model(tmp_path, **shape)),
        make_documents(range(length, length + 5)),
    )
    expected, options = (
        isoshard.run(ranks.step, "dp=1", folder, documents)[0],
        {"micro_tokens": 1, "interleave": 2},
    )
    assert_steps_match(on_device(ranks.step, "pp=2", folder, documents, **options)[0], expected, 1e-9)
    assert on_device(ranks.evaluate, "pp=2", folder, documents, **options)[0] == pytest.approx(
        expected[0], rel=1e-9
    )


@pytest.mark.parametrize("kind", ["adamw", "sgd"])
@pytest.mark.parametrize("offload", [False, True])
def test_a_gradient_that_is_not_finite_leaves_no_trace(on_device, case, kind, offload):
    def train(mesh, folder, documents, is_spoilt):
        model = isoshard.Model(folder, mesh, precision="fp64", offload_optimizer=offload)
        optimizer = isoshard.Optimizer(model, lr=0.01, kind=kind, weight_decay=0.5)
        if is_spoilt:
            model.backward(documents)
            model.state.trained[0].gradient()[0] = math.inf if mesh.rank else 0
            with pytest.raises(isoshard.RunError, match="norm is inf"):
                optimizer.step()
        model.backward(documents)
        optimizer.step()
        return dict(model.weights())

    folder = case("llama")[0]
    expected = isoshard.run(train, "dp=1", folder, DOCUMENTS, False)[0]
    assert_tensors_match(on_device(train, "dp=2", folder, DOCUMENTS, True)[0], expected, 1e-7)


def test_experts_and_adapters(on_device, case):
    folder, exact = case("mixtral")
    assert_steps_match(on_device(ranks.step, "ep=2,tp=2", folder, DOCUMENTS)[0], exact, 1e-9)
    expected = isoshard.run(ranks.second_step, "dp=1", folder, DOCUMENTS, lora_rank=2)[0]
    assert_steps_match(
        on_device(ranks.second_step, "ep=2", folder, DOCUMENTS, lora_rank=2)[0], expected, 1e-9
    )


@pytest.mark.parametrize("kernels", ["plain", "tuned"])
@pytest.mark.parametrize(
    ("family", "dropout"), [("qwen2", 0), ("gemma3_text", 0), ("mixtral", 0), ("bert", 0.2)]
)
@pytest.mark.parametrize("layout", ["dp=1", "cp=2,tp=2"])
def test_bf16_is_as_accurate_as_on_a_cpu(on_device, case, family, dropout, layout, kernels):
    needs_cuda(on_device)
    folder, exact = case(family, dropout)
    result = on_device(ranks.step, layout, folder, DOCUMENTS, "bf16", kernels=kernels, micro_tokens=40)[0]
    assert error(result, exact) < 2 * error(
        isoshard.run(ranks.step, "dp=1", folder, DOCUMENTS, "bf16")[0], exact
    )


@pytest.mark.parametrize("kernels", ["plain", "tuned"])
def test_long_even_documents_in_bf16(on_device, case, kernels):
    """These are the ones that cuDNN takes."""
    needs_cuda(on_device)
    folder = ModelFolder.open(
        make_model(case("llama")[0].path / kernels, max_position_embeddings=2048, **ALIGNED)
    )
    documents = make_documents((2048, 2048))
    exact, rounded = (isoshard.run(ranks.step, "dp=1", folder, documents, p)[0] for p in ("fp64", "bf16"))
    for layout in ("dp=1", "cp=4"):
        result = on_device(ranks.step, layout, folder, documents, "bf16", kernels=kernels)[0]
        assert error(result, exact) < 2 * error(rounded, exact)


@pytest.mark.parametrize("kernels", ["plain", "tuned"])
def test_fp8_is_as_accurate_as_its_emulation(on_device, case, kernels):
    needs_cuda(on_device)
    folder, exact = case("llama")
    result = on_device(ranks.step, "tp=2", folder, DOCUMENTS, "fp8", kernels=kernels)[0]
    assert error(result, exact) < 1.5 * error(
        isoshard.run(ranks.step, "dp=1", folder, DOCUMENTS, "fp8")[0], exact
    )


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_products_overlapped_with_their_collectives(on_device, case, recompute):
    def overlapped(mesh, *args, **options):
        with ranks.counting("broadcast", "reduce") as calls, torch.compiler.set_stance("force_eager"):
            return ranks.step(mesh, *args, kernels="tuned", **options), calls

    folder, exact = case("llama")
    for documents, expected in ((DOCUMENTS, exact), (make_documents([3]), None)):
        expected = expected or isoshard.run(ranks.step, "dp=1", folder, documents)[0]
        for result, calls in on_device(overlapped, "tp=4", folder, documents, recompute=recompute):
            assert_steps_match(result, expected, 1e-9)
            assert min(calls["broadcast"], calls["reduce"]) >= 16


@pytest.mark.parametrize("kernels", ["plain", "tuned"])
@pytest.mark.parametrize("layout", ["dp=1", "fsdp=2,tp=2", "pp=2,cp=2"])
def test_a_pass_never_waits_for_the_device(on_device, case, layout, kernels):
    def two_passes(mesh, folder, documents):
        model = isoshard.Model(folder, mesh, precision="bf16", kernels=kernels)
        first = model.backward(documents)
        on_waiting = torch.cuda.set_sync_debug_mode if mesh.device.type == "cuda" else lambda _: None
        on_waiting("error")
        read = model.start_backward(documents[::-1])
        on_waiting("default")
        return first, read()

    needs_cuda(on_device)
    first, second = on_device(two_passes, layout, case("llama")[0], DOCUMENTS)[0]
    assert second == pytest.approx(first, rel=0.01)


def test_a_checkpoint_moves_between_devices(on_device, case, tmp_path):
    folder = case("llama")[0]
    for _ in range(2):
        _, expected = isoshard.run(ranks.two_more_steps, "dp=1", folder, DOCUMENTS, tmp_path / "unbroken")[0]
    isoshard.run(ranks.two_more_steps, "dp=1", folder, DOCUMENTS, tmp_path / "moved")
    progress, weights = on_device(ranks.two_more_steps, "fsdp=2", folder, DOCUMENTS, tmp_path / "moved")[0]
    assert progress == {"from": None, "to": 2}
    assert_tensors_match(weights, expected, 1e-7)


def test_every_collective_on_uneven_and_empty_shards(on_device, on_ranks):
    def call_all(mesh):
        axis, generator, results = mesh.tp, torch.Generator().manual_seed(mesh.rank), []
        calls = [
            (3, lambda x: collectives.all_reduce(collectives.copy(x, axis), axis)),
            (3, lambda x: collectives.split(x, axis, 0)),
            (3, lambda x: collectives.reduce_scatter(x, axis, 1)),
            (mesh.rank, lambda x: collectives.all_gather(x, axis, 0, "sum")),
            (mesh.rank, lambda x: collectives.all_to_all(x, axis, 1, 0)),
            (mesh.rank, lambda x: collectives.ring_shift(x, axis)),
        ]
        for rows, call in calls:
            x = (
                torch.randn(rows, 7, generator=generator, dtype=torch.float64)
                .to(mesh.device)
                .requires_grad_()
            )
            y = call(x)
            results += [y.detach(), *torch.autograd.grad(y.square().sum(), x)]
        return results

    torch.testing.assert_close(
        on_device(call_all, "tp=4"), on_ranks(call_all, "tp=4"), rtol=1e-12, atol=1e-12
    )
