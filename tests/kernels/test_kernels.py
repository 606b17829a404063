"""One-device kernels against plain PyTorch."""

import pytest
import torch
from plain import plain_attention, visible
from torch.nn.functional import gelu, scaled_dot_product_attention

from isoshard.kernels.activation import activation
from isoshard.kernels.attention import dispatch as attention
from isoshard.kernels.attention.interface import AttentionBlock, WindowSize
from isoshard.kernels.choice import PLAIN
from isoshard.kernels.fingerprint import fingerprint
from isoshard.kernels.gemm.matmul import batched_matmul, matmul
from isoshard.kernels.random import fill_normal_

CAUSAL = WindowSize.of(True, None)


def attend(q, k, v, lengths, groups, window_size):
    return attention.attend(q, k, v, AttentionBlock(lengths, lengths, window_size, groups), None, PLAIN)


def pytorch_attention(q, k, v, lengths, groups, window_size):
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, visible(lengths, window_size), enable_gqa=True)[0].transpose(
        0, 1
    )


def output_and_gradients(kernel, dtype, lengths, groups, window_size, key_offset=0):
    torch.manual_seed(0)
    q, k, v, grad = (
        torch.randn(sum(lengths), n, 32) for n in (sum(groups), len(groups), len(groups), sum(groups))
    )
    inputs = [x.bfloat16().to(dtype).requires_grad_() for x in (q, k + key_offset, v)]
    out = kernel(*inputs, lengths, groups, window_size)
    return [x.double() for x in (out, *torch.autograd.grad(out, inputs, grad.bfloat16().to(dtype)))]


@pytest.mark.parametrize(("causal", "groups"), [(True, (1, 3)), (True, (2, 2)), (False, (1, 2))])
@pytest.mark.parametrize("window", [None, 1, 7, 128, 200, 1100])
def test_attention(causal, groups, window):
    case = (1, 129, 1300, 17, 200, 170, 90, 2), groups, WindowSize.of(causal, window)
    expected = output_and_gradients(plain_attention, torch.float64, *case)
    for dtype, tolerance in [(torch.float64, 1e-12), (torch.float32, 2e-5)]:
        actual = output_and_gradients(attend, dtype, *case)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("key_offset", [0, 100])
def test_bf16_attention_is_as_accurate_as_pytorchs(key_offset):
    """A large bias on the keys, as Qwen2 has, gives scores in the hundreds."""
    case = (300, 1300), (2, 2), CAUSAL, key_offset
    exact = output_and_gradients(plain_attention, torch.float64, *case)
    ours, theirs = (
        output_and_gradients(kernel, torch.bfloat16, *case) for kernel in (attend, pytorch_attention)
    )
    for mine, peer, truth in zip(ours, theirs, exact, strict=True):
        assert (mine - truth).norm() < 2 * (peer - truth).norm()


@pytest.mark.parametrize("stack", [(), (3,)])
@pytest.mark.parametrize("form_a", ["dense", "transposed", "strided"])
@pytest.mark.parametrize("form_b", ["dense", "transposed", "strided"])
def test_large_fp32_products(stack, form_a, form_b):
    def make(rows, columns, form):
        if form == "transposed":
            return torch.randn(*stack, columns, rows).mT
        return torch.randn(*stack, rows + 1, columns + 3 * (form == "strided"))[..., 1:, :columns]

    torch.manual_seed(0)
    a, b = make(131, 97, form_a), make(97, 211, form_b)
    product = batched_matmul(a, b, 0.25) * 4 if stack else matmul(a, b)
    torch.testing.assert_close(product.double(), a.double() @ b.double(), rtol=0, atol=1e-4)
    assert torch.get_float32_matmul_precision() == "highest"


def test_random_numbers_are_normal_and_depend_only_on_coordinates():
    whole = fill_normal_(torch.empty(600, 700), 0, "site", range(600), range(700))
    part = fill_normal_(torch.empty(50, 13), 0, "site", range(500, 550), range(7, 20))
    assert torch.equal(part, whole[500:550, 7:20])
    assert [(whole**power).mean().item() for power in (1, 2, 3, 4)] == pytest.approx([0, 1, 0, 3], abs=0.04)
    for matrix in (whole, whole.T):
        assert (torch.corrcoef(matrix) - torch.eye(len(matrix))).abs().max() < 0.25


@pytest.mark.parametrize("window_size", [CAUSAL, WindowSize.of(True, 50), WindowSize.of(False, None)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 0.02)])
def test_attention_when_the_largest_score_is_far_from_the_guess(window_size, dtype, tolerance):
    def sharpened(kernel):
        return lambda q, *rest: kernel(q * 64, *rest)

    case = (700, 30, 25), (1, 3), window_size
    exact = output_and_gradients(sharpened(plain_attention), torch.float64, *case)
    for mine, truth in zip(output_and_gradients(sharpened(attend), dtype, *case), exact, strict=True):
        assert (mine - truth).norm() < tolerance * truth.norm()


def test_the_tanh_gelu_is_pytorchs():
    x = torch.linspace(-30, 30, 400_000, dtype=torch.float64).view(-1, 100).requires_grad_()
    ours, theirs = activation("gelu_tanh", PLAIN)(x), gelu(x, approximate="tanh")
    gradients = [torch.autograd.grad(y, x, x.detach()) for y in (ours, theirs)]
    torch.testing.assert_close((ours, gradients[0]), (theirs, gradients[1]), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(64, 1024), (5, 7)])
def test_a_fingerprint_tells_apart_signs_orders_and_last_bits(dtype, shape):
    torch.manual_seed(0)
    x = torch.randn(shape).to(dtype)
    nudged = x.clone()
    nudged[3, 3] = nudged[3, 3].nextafter(x.max())
    variants = [x, -x, 2 * x, x.flip(0), x.flip(1), x.roll(2, 1), nudged, x * 0, x * 0 + 1]
    assert len({int(fingerprint(variant)) for variant in variants}) == len(variants)
    assert fingerprint(x.t().contiguous().t()) == fingerprint(x)
