"""One-device kernels against plain PyTorch."""

import pytest
import torch

from isoshard.kernels.attention import attend, attend_fused
from isoshard.kernels.products import batched_matmul, matmul
from isoshard.kernels.random import fill_normal_


def plain_attention(q, k, v, lengths, groups, window):
    k, v = (x.repeat_interleave(torch.tensor(groups), dim=1) for x in (k, v))
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    behind = torch.arange(len(q))[:, None] - torch.arange(len(q))
    seen = (document[:, None] == document) & (behind >= 0) & (behind < (window or len(q)))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), v)


def output_and_gradients(kernel, dtype, lengths, groups, window, key_offset=0):
    torch.manual_seed(0)
    q, k, v, grad = (
        torch.randn(sum(lengths), n, 32) for n in (sum(groups), len(groups), len(groups), sum(groups))
    )
    inputs = [x.bfloat16().to(dtype).requires_grad_() for x in (q, k + key_offset, v)]
    out = kernel(*inputs, lengths, groups, window)
    return [x.double() for x in (out, *torch.autograd.grad(out, inputs, grad.bfloat16().to(dtype)))]


@pytest.mark.parametrize(("kernel", "groups"), [(attend, (1, 3)), (attend, (2, 2)), (attend_fused, (1, 3))])
@pytest.mark.parametrize("window", [None, 1, 7, 128, 200, 1100])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 2e-5)])
def test_attention(kernel, groups, window, dtype, tolerance):
    case = (1, 129, 1300, 17, 200, 90, 2), groups, window
    expected = output_and_gradients(plain_attention, torch.float64, *case)
    torch.testing.assert_close(
        output_and_gradients(kernel, dtype, *case), expected, rtol=tolerance, atol=tolerance
    )


def test_fused_attention_takes_no_tokens():
    inputs = [torch.empty(0, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    gradients = torch.autograd.grad(attend_fused(*inputs, (), (2, 2), None).sum(), inputs)
    assert [g.shape for g in gradients] == [x.shape for x in inputs]


@pytest.mark.parametrize("key_offset", [0, 100])
def test_bf16_attention_is_as_accurate_as_pytorchs(key_offset):
    """A large bias on the keys, as Qwen2 has, gives scores in the hundreds."""
    case = (300, 1300), (2, 2), None, key_offset
    exact = output_and_gradients(plain_attention, torch.float64, *case)
    ours, theirs = (output_and_gradients(kernel, torch.bfloat16, *case) for kernel in (attend, attend_fused))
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


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 0.02)])
def test_attention_when_the_largest_score_is_far_from_the_guess(window, dtype, tolerance):
    def sharpened(kernel):
        return lambda q, *rest: kernel(q * 64, *rest)

    case = (700, 30), (1, 3), window
    exact = output_and_gradients(sharpened(plain_attention), torch.float64, *case)
    for mine, truth in zip(output_and_gradients(sharpened(attend), dtype, *case), exact, strict=True):
        assert (mine - truth).norm() < tolerance * truth.norm()
