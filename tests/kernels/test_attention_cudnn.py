"""Our calls to PyTorch's cuDNN operators: on a CPU stand-in for them, and on their shape functions."""

from unittest import mock

import pytest
import torch
from plain import plain_attention
from torch._subclasses.fake_tensor import FakeTensorMode

from isoshard.kernels.attention.cudnn import Cudnn
from isoshard.kernels.attention.dispatch import kernel_for, merge
from isoshard.kernels.attention.interface import CAUSAL, EVERYTHING, AttentionBlock, WindowSize
from isoshard.kernels.choice import TUNED


def _expanded(x, q):
    return x.repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def _scores(q, k, is_causal):
    scores = q @ _expanded(k, q).mT / q.shape[-1] ** 0.5
    return scores + torch.full_like(scores, -torch.inf).triu(1) if is_causal else scores


def _forward(q, k, v, bias, with_lse, dropout=0.0, is_causal=False):
    """Tensors are ``[batch, heads, length, d]``, and results are laid out as their inputs are."""
    assert (bias, with_lse, dropout) == (None, True, 0)
    scores = _scores(q, k, is_causal)
    out = torch.empty_like(q).copy_(scores.softmax(-1) @ _expanded(v, q))
    lse, unused = scores.logsumexp(-1, keepdim=True).contiguous(), torch.empty(0)
    return out, lse, unused, unused, q.shape[2], k.shape[2], unused, unused, unused


def _backward(grad, q, k, v, out, lse, _seed, _offset, bias, edges_q, edges_k, max_q, max_k, rate, is_causal):
    assert (bias, edges_q, edges_k, max_q, max_k, rate) == (None, None, None, q.shape[2], k.shape[2], 0)
    assert lse.stride() == torch.empty(*q.shape[:3], 1).stride()
    assert grad.stride() == out.stride() == q.stride()
    weights = (_scores(q, k, is_causal) - lse).exp()
    by_weights = grad @ _expanded(v, q).mT - (grad * out).sum(-1, keepdim=True)
    by_scores = weights * by_weights / q.shape[-1] ** 0.5
    by_keys = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (by_scores.mT @ q, weights.mT @ grad))
    grads = by_scores @ _expanded(k, q), *by_keys
    return tuple(torch.empty_like(x).copy_(y) for x, y in zip((q, k, v), grads, strict=True))


@pytest.fixture
def cudnn_on_the_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_cudnn_attention", _forward, "CPU")
        library.impl("_scaled_dot_product_cudnn_attention_backward", _backward, "CPU")
        yield


def inputs(block, size=8, **options):
    """q, k, v and the output's gradient."""
    torch.manual_seed(0)
    by_queries, by_keys = (sum(block.queries), sum(block.groups)), (sum(block.keys), len(block.groups))
    return [torch.randn(*shape, size, **options) for shape in (by_queries, by_keys, by_keys, by_queries)]


def plain(block, *tensors):
    *leaves, grad = (x.double().clone().requires_grad_() for x in tensors)
    out = plain_attention(*leaves, block.queries, block.groups, block.window_size)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


def ours(block, q, k, v, grad, dtype):
    kernel = Cudnn(block, q.device)
    operands = kernel.prepare(q, k, v, None)
    out, summary = kernel.forward(operands)
    assert summary.shape == (*q.shape[:2], 2)
    return [out, *kernel.backward(operands, grad, out, summary, dtype)]


@pytest.mark.usefixtures("cudnn_on_the_cpu")
@pytest.mark.parametrize("window_size", [CAUSAL, EVERYTHING])
@pytest.mark.parametrize(("lengths", "groups"), [((7,), (1,)), ((6, 6, 6), (2, 2)), ((5, 5), (3,))])
def test_one_block(window_size, lengths, groups):
    block = AttentionBlock(lengths, lengths, window_size, groups)
    q, k, v, grad = inputs(block, dtype=torch.float64)
    strided = (torch.stack([x, x], dim=1)[:, 0] for x in (q, k, v, grad))
    torch.testing.assert_close(ours(block, *strided, torch.float64), plain(block, q, k, v, grad))
    assert Cudnn(block, q.device).prepare(q, k, v, None)[0].data_ptr() == q.data_ptr()


@pytest.mark.usefixtures("cudnn_on_the_cpu")
def test_merged_blocks():
    whole = AttentionBlock((9, 9), (9, 9), EVERYTHING, (2, 2))
    q, k, v, grad = inputs(whole, dtype=torch.float64)
    early, parts = torch.arange(18) % 9 < 4, []
    for keys, length in [(early, 4), (~early, 5)]:
        kernel = Cudnn(whole._replace(keys=(length, length)), q.device)
        parts.append((keys, kernel, kernel.prepare(q, k[keys], v[keys], None)))
    first, second = (kernel.forward(operands) for _, kernel, operands in parts)
    out, summary = merge(*first, *second)
    grad_q, grad_k, grad_v = map(torch.zeros_like, (q, k, v))
    for keys, kernel, operands in parts:
        term, grad_k[keys], grad_v[keys] = kernel.backward(operands, grad, out, summary, q.dtype)
        grad_q += term
    torch.testing.assert_close([out, grad_q, grad_k, grad_v], plain(whole, q, k, v, grad))


@pytest.mark.parametrize("device", ["meta", "cuda"])
def test_shapes_by_pytorchs_own_functions(device):
    if device == "cuda" and not torch.backends.cuda.is_built():
        pytest.skip("even fake tensors need a CUDA build")
    block = AttentionBlock((512,) * 3, (1024,) * 3, EVERYTHING, (4, 4))
    with FakeTensorMode():
        q, k, v, grad = inputs(block, 64, dtype=torch.bfloat16, device=device)
        kernel = Cudnn(block, q.device)
        operands = kernel.prepare(q, k, v, None)
        out, summary = kernel.forward(operands)
        assert (summary.shape, summary.dtype) == ((1536, 8, 2), torch.float32)
        assert (out.shape, out.stride(), out.dtype) == (q.shape, q.stride(), q.dtype)
        if device == "meta" or torch.cuda.is_available():  # indexing and copying ask for the driver
            grads = kernel.backward(operands, grad, out, summary, torch.float32)
            assert [(x.shape, x.stride()) for x in grads] == [(x.shape, x.stride()) for x in (q, k, v)]
            assert {x.dtype for x in grads} == {torch.float32}


def test_what_it_takes():
    def takes(chip=(9, 0), agrees=True, dtype=torch.bfloat16, **changes):
        block = AttentionBlock((1024, 1024), (1024, 1024), CAUSAL, (2, 2))._replace(**changes)
        with (
            mock.patch.object(torch.Tensor, "is_cuda", True),
            mock.patch("torch.cuda.get_device_capability", return_value=chip),
            mock.patch("torch.backends.cuda.can_use_cudnn_attention", return_value=agrees),
        ):
            return Cudnn.takes(inputs(block, dtype=dtype)[0], block)

    assert all([takes(), takes(chip=(10, 0)), takes(window_size=EVERYTHING, keys=(512, 512))])
    assert not any([takes(chip=(8, 9)), takes(agrees=False), takes(dtype=torch.float32)])
    assert not any(
        [takes(groups=(1, 3)), takes(window_size=WindowSize(99, 0)), takes(window_size=WindowSize(0, None))]
    )
    assert not any(takes(queries=runs, keys=runs) for runs in [(), (1000,), (128, 128), (512, 1024)])
    assert not takes(window_size=EVERYTHING, keys=(1000, 1000))


@pytest.mark.parametrize("window_size", [CAUSAL, EVERYTHING])
def test_on_a_gpu(on_gpu, window_size):
    def compute(mesh, *tensors):
        if torch.cuda.get_device_capability() < (9, 0):
            return None
        tensors = [x.to(mesh.device) for x in tensors]
        assert type(kernel_for(tensors[0], block, False, TUNED)) is Cudnn
        return ours(block, *tensors, torch.bfloat16)

    block = AttentionBlock((512, 512), (512, 512), window_size, (2, 2))
    tensors = inputs(block, 128, dtype=torch.bfloat16)
    actual = on_gpu(compute, *tensors) or pytest.skip("needs Hopper")
    for mine, truth in zip(actual, plain(block, *tensors), strict=True):
        assert (mine - truth).norm() < torch.finfo(torch.bfloat16).eps * truth.norm()
