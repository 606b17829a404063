"""The Triton attention kernels, without a GPU: run by Triton's interpreter, and compiled for two chips."""

import os
import re
import subprocess
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from plain import plain_mask, visible

from isoshard.kernels.attention.dispatch import kernel_for, merge
from isoshard.kernels.attention.interface import EVERYTHING, AttentionBlock, WindowSize
from isoshard.kernels.choice import PLAIN, TUNED
from isoshard.kernels.dropout import DropoutSite, Mask

triton = pytest.importorskip("triton")

from isoshard.kernels.attention.triton import _FAR, _SHAPES, _SHARED_BYTES, Triton, _work  # noqa: E402

CAUSAL, CPU, KEY = WindowSize(None, 0), torch.device("cpu"), 12345
WINDOW_SIZES = [
    CAUSAL,
    EVERYTHING,
    WindowSize(0, None),
    WindowSize(0, 0),
    WindowSize(6, 6),
    WindowSize(210, 0),
    WindowSize(40, 200),
]


@pytest.fixture(scope="module")
def interpreted():
    """Calls a function in a process of its own, as Triton chooses the interpreter when it is imported."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
            pool.submit(_repair_loop_bounds).result()
        yield lambda function, *args: pool.submit(function, *args).result()


def _repair_loop_bounds():
    """Triton 3.6's interpreter takes ``int`` of an array of one element, which NumPy no longer allows."""
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch


def inputs(block, size, dtype):
    """q, k, v and the output's gradient, none of them contiguous."""
    torch.manual_seed(0)
    by_queries = torch.randn(sum(block.queries), 2, sum(block.groups), size).to(dtype)
    by_keys = torch.randn(sum(block.keys), 2, len(block.groups), size).to(dtype)
    return by_queries[:, 0], by_keys[:, 0], by_keys[:, 1], by_queries[:, 1]


def plain(block, rate, q, k, v, grad):
    """The output, the summary and the gradients, document by document in fp64."""
    q, k, v = (x.double().requires_grad_() for x in (q, k, v))
    keys, values = (x.repeat_interleave(torch.tensor(block.groups), dim=1).split(block.keys) for x in (k, v))
    outs, lses = [], []
    for document, (query, key, value) in enumerate(zip(q.split(block.queries), keys, values, strict=True)):
        scores = torch.einsum("qhd,khd->hqk", query, key) / q.shape[-1] ** 0.5
        if block.window_size != EVERYTHING:
            scores = scores.masked_fill(~visible([len(query)], block.window_size), -torch.inf)
        weights = scores.softmax(-1) * plain_mask(KEY, rate, document, scores.shape) / (1 - rate)
        outs.append(torch.einsum("hqk,khd->qhd", weights, value))
        lses.append(scores.logsumexp(-1).T)
    out, summary = torch.cat(outs), torch.cat(lses)[..., None].expand(-1, -1, 2)
    return [out.detach(), summary.detach(), *torch.autograd.grad(out, (q, k, v), grad.double())]


def mask_of(block, rate, device=CPU):
    if not rate:
        return None
    documents = torch.arange(len(block.queries)).repeat_interleave(torch.tensor(block.queries))
    queries, keys = (torch.cat([torch.arange(n) for n in runs]) for runs in (block.queries, block.keys))
    rows = documents[:, None], queries[:, None], torch.arange(sum(block.groups))
    return Mask(rate, *(x.to(device) for x in DropoutSite(rate, KEY).mask(rows, keys)[1:]))


def ours(block, rate, q, k, v, grad):
    kernel = Triton(block, q.device)
    operands = kernel.prepare(q, k, v, mask_of(block, rate, q.device))
    out, summary = kernel.forward(operands)
    return [out, summary, *kernel.backward(operands, grad, out, summary, q.dtype)]


def assert_exact(actual, expected):
    torch.testing.assert_close([x.double() for x in actual], expected, rtol=2e-5, atol=2e-5)


def assert_only_rounded(actual, expected, dtype):
    for mine, truth in zip(actual, expected, strict=True):
        assert (mine.cpu() - truth).norm() < torch.finfo(dtype).eps * truth.norm()


@pytest.mark.parametrize(
    ("window_size", "rate"), [*((window_size, 0.3) for window_size in WINDOW_SIZES), (CAUSAL, 0)], ids=str
)
def test_every_reach(interpreted, window_size, rate):
    block = AttentionBlock((3, 270), (3, 270), window_size, (1,))
    case = block, rate, *inputs(block, 16, torch.float32)
    assert_exact(interpreted(ours, *case), plain(*case))


@pytest.mark.parametrize(("size", "rate"), [(5, 0.9), (80, 0.5), (256, 0)])
def test_uneven_runs_and_groups_at_any_head_size(interpreted, size, rate):
    block = AttentionBlock((1, 70), (66, 1), EVERYTHING, (1, 2))
    case = block, rate, *inputs(block, size, torch.float32)
    assert_exact(interpreted(ours, *case), plain(*case))


def test_16_bits(interpreted):
    """The interpreter has no bf16."""
    block = AttentionBlock((140,), (140,), CAUSAL, (2,))
    case = block, 0.1, *inputs(block, 64, torch.float16)
    actual = interpreted(ours, *case)
    assert [x.dtype for x in actual] == [torch.float16, torch.float32, *[torch.float16] * 3]
    assert_only_rounded(actual, plain(*case), torch.float16)


def test_scores_far_below_zero(interpreted):
    """Padding scores 0, and so would have a weight that overflows."""
    block = AttentionBlock((70,), (70,), CAUSAL, (1,))
    q, k, v, grad = inputs(block, 16, torch.float16)
    q[..., 0], k[..., 0] = 32, -32
    actual, expected = interpreted(ours, block, 0.1, q, k, v, grad), plain(block, 0.1, q, k, v, grad)
    # That feature of the queries' gradient is 32 times a sum that is 0 but for rounding.
    assert actual[2].isfinite().all()
    actual[2], expected[2] = actual[2][..., 1:], expected[2][..., 1:]
    assert_only_rounded(actual, expected, torch.float16)


def in_two_blocks(whole, rate, q, k, v, grad):
    """As on a ring: backward has new kernels, the merged results, and gradients in fp32."""
    mask, cut = mask_of(whole, rate), 70

    def prepared(keys, summary=None):
        kernel = Triton(whole._replace(keys=(len(k[keys]),)), CPU)
        return kernel, kernel.prepare(q, k[keys], v[keys], mask._replace(columns=mask.columns[keys]), summary)

    parts = slice(cut), slice(cut, None)
    (out, summary), other = (kernel.forward(operands) for kernel, operands in map(prepared, parts))
    out, summary = merge(out.float(), summary, *other)
    terms = [
        kernel.backward(operands, grad, out.to(q.dtype), summary, torch.float32)
        for kernel, operands in (prepared(keys, summary) for keys in parts)
    ]
    grad_q, grad_k, grad_v = zip(*terms, strict=True)
    return [out, summary[..., :1].expand(-1, -1, 2), sum(grad_q), torch.cat(grad_k), torch.cat(grad_v)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_merged_blocks(interpreted, dtype):
    block = AttentionBlock((40,), (100,), EVERYTHING, (2,))
    case = block, 0.2, *inputs(block, 32, dtype)
    actual, expected = interpreted(in_two_blocks, *case), plain(*case)
    assert {x.dtype for x in actual} == {torch.float32}
    if dtype is torch.float32:
        assert_exact(actual, expected)
    else:
        assert_only_rounded(actual, expected, dtype)


@pytest.mark.parametrize("window_size", WINDOW_SIZES, ids=str)
@pytest.mark.parametrize(("size", "step"), [(128, 32), (64, 64), (32, 64)])
def test_the_work_skips_what_is_hidden_and_masks_only_edges(window_size, size, step):
    lengths = 1, 700, 128, 129, 63
    seen = visible(lengths, window_size)
    work = _work(lengths, lengths, *(_FAR if side is None else side for side in window_size), size, step, CPU)
    owned = [token for first, count, *_ in work.tolist() for token in range(first, first + count)]
    assert sorted(owned) == list(range(len(seen)))
    for first, count, start, inner_start, inner_stop, stop in work.tolist():
        rows = seen[first : first + count]
        assert rows.any(0).nonzero().flatten().tolist() == list(range(start, stop))
        whole = [at for at in range(start, stop, step) if rows[:, at : at + step].sum() == count * step]
        assert whole == list(range(inner_start, inner_stop, step))
    spans = work[:, 5] - work[:, 2]
    assert (spans < 2 * spans.cummin(0).values).all()


@pytest.fixture
def compiling(tmp_path, monkeypatch):
    """Within ``compiling(arch)``, a launch only compiles, and adds the binary to a list."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    run = triton.JITFunction.run

    @contextmanager
    def only_compile(arch):
        binaries = []

        def launch(self, *args, warmup, **options):
            binaries.append(run(self, *args, warmup=True, **options))

        with mock.patch("triton.runtime.jit.driver") as driver, mock.patch("triton.JITFunction.run", launch):
            driver.active.get_current_device.return_value = f"sm_{arch}"
            driver.active.get_current_target.return_value = triton.backends.compiler.GPUTarget(
                "cuda", arch, 32
            )
            yield binaries

    return only_compile


def spilled_bytes(binary, folder):
    (path := folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.mark.parametrize("size", _SHAPES)
@pytest.mark.parametrize(("arch", "shared_bytes"), [(90, 227 * 1024), (80, _SHARED_BYTES)])
def test_the_kernels_compile_once_and_fit_the_chip(compiling, tmp_path, arch, shared_bytes, size):
    with compiling(arch) as binaries:
        for length, window_size, rate in [
            (32, CAUSAL, 0.1),
            (1, WindowSize(1, 16), 0.5),
            (131, EVERYTHING, 0.3),
        ]:
            block = AttentionBlock((length,), (length,), window_size, (1, 2))
            ours(block, rate, *(x.clone() for x in inputs(block, size, torch.bfloat16)))
    assert binaries == binaries[:3] * 3
    for binary in binaries[:3]:
        assert binary.metadata.shared <= shared_bytes
        if arch == 90:
            assert "wgmma" in binary.asm["ptx"]
            # Backward uses every register, and at the larger sizes a few words more.
            assert spilled_bytes(binary, tmp_path) <= size // 2


def test_what_it_takes():
    def takes(*shape, dtype=torch.bfloat16, shared=227 * 1024):
        q = mock.Mock(wraps=torch.empty(shape), is_cuda=True, itemsize=dtype.itemsize, shape=shape)
        chip = SimpleNamespace(shared_memory_per_block_optin=shared)
        with mock.patch("torch.cuda.get_device_properties", return_value=chip):
            return Triton.takes(q)

    assert takes(1, 1, 256)
    assert takes(9, 2, 5, dtype=torch.float16, shared=_SHARED_BYTES)
    assert not any([takes(0, 2, 64), takes(9, 0, 64), takes(9, 2, 257)])
    assert not any([takes(9, 2, 64, dtype=torch.float32), takes(9, 2, 64, shared=99 * 1024)])
    assert not Triton.takes(torch.empty(9, 2, 64, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("is_tuned", "has_dropout", "lengths", "kernel"),
    [
        (False, False, (512, 512), "Flash"),
        (False, True, (512, 512), "Tiles"),
        (True, False, (512, 512), "Cudnn"),
        (True, False, (512, 100), "Flash"),
        (True, True, (512, 512), "Triton"),
    ],
)
def test_the_kernel_that_an_h100_is_given(is_tuned, has_dropout, lengths, kernel):
    block, chip = (
        AttentionBlock(lengths, lengths, CAUSAL, (2,)),
        SimpleNamespace(shared_memory_per_block_optin=227 * 1024),
    )
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.multiple(
            torch.cuda, get_device_capability=lambda _: (9, 0), get_device_properties=lambda _: chip
        ),
        mock.patch.multiple(torch.backends.cuda, can_use_cudnn_attention=bool, can_use_flash_attention=bool),
    ):
        assert (
            type(
                kernel_for(
                    inputs(block, 64, torch.bfloat16)[0], block, has_dropout, TUNED if is_tuned else PLAIN
                )
            ).__name__
            == kernel
        )


@pytest.mark.parametrize("window_size", WINDOW_SIZES, ids=str)
@pytest.mark.parametrize(("size", "rate"), [(20, 0.1), (64, 0), (64, 0.1), (128, 0), (128, 0.1), (256, 0.1)])
def test_on_a_gpu(on_gpu, window_size, size, rate):
    def twice(mesh, *tensors):
        tensors = [x.to(mesh.device) for x in tensors]
        return Triton.takes(tensors[0]) and [ours(block, rate, *tensors) for _ in range(2)]

    block = AttentionBlock(
        (1, 700, 129),
        (1, 700, 129),
        window_size._replace(right=1) if window_size == (0, 0) else window_size,
        (1, 3),
    )
    tensors = inputs(block, size, torch.bfloat16)
    first, again = on_gpu(twice, *tensors) or pytest.skip("too little shared memory")
    assert all(map(torch.equal, first, again))
    assert_only_rounded(first, plain(block, rate, *tensors), torch.bfloat16)
