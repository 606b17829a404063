"""PyTorch's private names stand in one file, and the installed PyTorch takes our calls of them."""

import ast
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import gloo_axis
from torch._subclasses.fake_tensor import FakeTensorMode

import isoshard
from isoshard import torch_private
from isoshard.kernels.attention.cudnn import Cudnn
from isoshard.kernels.attention.flash import Flash
from isoshard.kernels.attention.interface import CAUSAL, AttentionBlock

TORCH_OBJECTS = (
    torch,
    torch.Tensor,
    torch.nn.Module(),
    dist.ProcessGroup,
    dist.distributed_c10d,
    torch.optim.Optimizer,
)
TORCH_MEMBERS = {name for owner in TORCH_OBJECTS for name in dir(owner)}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(source):
    """The private names that come from a module of PyTorch, or that one of its main objects has."""
    nodes, modules, found = list(ast.walk(ast.parse(source))), set(), []
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = [*filter(None, (getattr(node, "module", "") or "").split(".")), *alias.name.split(".")]
            if path[0] == "torch":
                modules.add(alias.asname or alias.name.split(".")[0])
                found += filter(is_private, path)
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            if owner.split(".")[0] in modules or (owner != "self" and node.attr in TORCH_MEMBERS):
                found.append(node.attr)
    return found


def test_no_other_file_uses_a_private_name():
    files = set(Path(isoshard.__file__).parent.rglob("*.py")) - {Path(torch_private.__file__)}
    assert {file.name: names for file in files if (names := private_uses(file.read_text()))} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch; torch.ops.aten._new_operator()",
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch import _C as c",
        "import torch.distributed as dist; dist.distributed_c10d._anything",
        "self._group._allgather_base(out, x)",
        "x._version",
        "module._modules",
    ],
)
def test_a_private_name_is_noticed(source):
    assert private_uses(source)


@pytest.mark.parametrize("kind", [Flash, Cudnn])
def test_the_attention_operators_take_our_arguments(kind, monkeypatch):
    """Tensors without data go through the operators' schemas and shape functions."""
    monkeypatch.setattr(
        "isoshard.kernels.attention.flash.constant",
        lambda values, device: torch.empty(len(values), dtype=torch.int32, device=device),
    )
    with FakeTensorMode():
        q, k = (torch.empty(1024, heads, 64, dtype=torch.bfloat16, device="meta") for heads in (4, 2))
        kernel = kind(AttentionBlock((512, 512), (512, 512), CAUSAL, (2, 2)), q.device)
        operands = kernel.prepare(q, k, k, None)
        out, summary = kernel.forward(operands)
        gradients = kernel.backward(operands, q, out, summary, torch.float32)
    assert [x.shape for x in (out, summary, *gradients)] == [q.shape, (1024, 4, 2), q.shape, k.shape, k.shape]


def test_the_fp8_product_scales_its_operands():
    a, half = torch.eye(16).to(torch.float8_e4m3fn), torch.tensor(0.5)
    product = torch_private.scaled_mm(a, a.t(), half, half, out_dtype=torch.bfloat16)
    assert product.equal(torch.eye(16, dtype=torch.bfloat16) / 4)


@pytest.mark.parametrize("kind", ["sgd", "adamw"])
def test_the_fused_optimizers_are_the_public_ones(kind):
    ours, gradient = torch.randn(2, 9).unbind()
    theirs = torch.nn.Parameter(ours.clone())
    theirs.grad = gradient
    shared = {"lr": 0.1, "weight_decay": 0.2}
    {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[kind]([theirs], **shared).step()
    shared |= {"found_inf": torch.zeros(()), "maximize": False}
    if kind == "sgd":
        plain = {"momentum": 0, "dampening": 0, "nesterov": False, "is_first_step": False}
        torch_private.fused_sgd_([ours], [gradient], [], **shared, **plain)
    else:
        state = [torch.zeros(9)], [torch.zeros(9)], [], [torch.ones(())]
        torch_private.fused_adamw_(
            [ours], [gradient], *state, **shared, beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False
        )
    torch.testing.assert_close(ours, theirs.detach())


def test_trees_come_back_whole_and_a_dimension_can_be_left_open():
    tree = {"a": (1, [2]), "b": 3}
    assert torch_private.tree_unflatten(*torch_private.tree_flatten(tree)) == tree
    assert torch_private.tree_leaves(tree) == [1, 2, 3]
    graphs = []
    double = torch.compile(
        lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False
    )
    for x in (torch.ones(3), torch.ones(5)):
        torch_private.mark_dynamic(x, 0)
        double(x)
    assert len(graphs) == 1


def test_the_process_groups_take_our_calls(on_ranks):
    def main(mesh):
        own, gathered, summed = torch.tensor([mesh.rank + 1.0]), torch.empty(2), torch.empty(1)
        gloo = gloo_axis(mesh)
        dist.all_gather_into_tensor(
            gathered, own, mesh.tp.group
        )  # Shared memory has the names that these call.
        dist.reduce_scatter_tensor(summed, gathered, group=mesh.tp.group)
        by_gloo = gloo.gather(own, [1, 1]).wait(), gloo.scatter_sum(gathered, [1, 1]).wait()
        assert isinstance(torch_private.default_store(), dist.Store)
        return torch.cat([gathered, summed, *by_gloo]).tolist()

    assert on_ranks(main, "tp=2") == [[1, 2, 2, 1, 2, 2], [1, 2, 4, 1, 2, 4]]
