"""Loss, gradient norm and every gradient, against Transformers and between layouts."""

import math
from functools import cache
from unittest import mock

import pytest
import ranks
import torch
from oracle import (
    FAMILIES,
    assert_steps_match,
    load_reference,
    make_documents,
    make_model,
    reference_loss,
    reference_step,
)

import isoshard
from isoshard import Document
from isoshard.mesh.job import Job
from isoshard.mesh.layout import Layout
from isoshard.model.hf.folder import ModelFolder

TOLERANCE = 1e-9
DOCUMENTS = make_documents()
DENSE = [family for family in FAMILIES if family not in ("mixtral", "qwen3_moe")]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """A family's folder, and its step by Transformers and on one device."""

    @cache
    def build(family):
        path = make_model(tmp_path_factory.mktemp(family), family)
        folder = ModelFolder.open(path)
        return folder, reference_step(path, DOCUMENTS), isoshard.run(ranks.step, "dp=1", folder, DOCUMENTS)[0]

    return build


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("layout", ["dp=1", "tp=2", "tp=3", "tp=4", "dp=3", "dp=2,tp=4"])
@pytest.mark.parametrize(("sequence_parallel", "micro_tokens"), [(True, None), (False, None), (True, 16)])
def test_every_gradient(on_ranks, case, family, layout, sequence_parallel, micro_tokens):
    folder, transformers, one_device = case(family)
    options = {"sequence_parallel": sequence_parallel, "micro_tokens": micro_tokens}
    for result in on_ranks(ranks.step, layout, folder, DOCUMENTS, **options):
        assert_steps_match(result, transformers, TOLERANCE)
        assert_steps_match(result, one_device, TOLERANCE)


GRIDS = ["tp=2x2", "tp=1x3", "tp=3x1", "tp=2x3", "tp=3x2", "tp=3x3", "dp=2,tp=2x2"]
RINGS = ["cp=2", "cp=3", "cp=4", "ulysses=2", "ulysses=4", "cp=2,ulysses=3", "cp=3,tp=2", "dp=2,cp=2"]
HYBRIDS = ["cp=2,ulysses=2,tp=2", "cp=2,tp=2x2", "ulysses=2,tp=2x2"]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("layout", GRIDS + RINGS + HYBRIDS)
def test_every_gradient_on_grids_and_rings(on_ranks, case, family, layout):
    folder, transformers, one_device = case(family)
    for result in on_ranks(ranks.step, layout, folder, DOCUMENTS):
        assert_steps_match(result, transformers, TOLERANCE)
        assert_steps_match(result, one_device, TOLERANCE)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("layout", ["dp=1", "dp=2,tp=2", "cp=2,tp=2x2"])
def test_fp32(on_ranks, case, family, layout):
    folder, _, exact = case(family)
    assert_steps_match(on_ranks(ranks.step, layout, folder, DOCUMENTS, "fp32")[0], exact, 5e-5)


@pytest.mark.parametrize("family", DENSE)
@pytest.mark.parametrize("layout", ["dp=1", "tp=3", "dp=2,tp=2", "tp=2x3", "cp=8"])
def test_bf16_is_as_accurate_as_transformers_in_bf16(on_ranks, case, family, layout):
    folder, _, (exact_loss, _, exact) = case(family)

    def error(gradients):
        return math.hypot(*((gradients[name] - exact[name]).norm() for name in exact))

    loss, _, ours = on_ranks(ranks.step, layout, folder, DOCUMENTS, "bf16")[0]
    assert loss == pytest.approx(exact_loss, rel=2**-8)
    assert error(ours) < 1.5 * error(reference_step(folder.path, DOCUMENTS, torch.bfloat16)[2])


@pytest.mark.parametrize(("layout", "micro_tokens"), [("dp=1", 100), ("dp=1", 15), ("dp=2", 100)])
def test_loss_is_the_sum_over_all_targets(on_ranks, case, layout, micro_tokens):
    folder, _, _ = case("llama")
    short, long = Document(range(3)), Document(range(20, 35))
    reference = load_reference(folder.path)
    expected = (2 * reference_loss(reference, [short]) + 14 * reference_loss(reference, [long])) / 16
    loss, _, _ = on_ranks(ranks.step, layout, folder, [short, long], micro_tokens=micro_tokens)[0]
    assert loss == pytest.approx(expected.item(), rel=1e-6)


@pytest.mark.parametrize("layout", ["dp=3", "tp=4", "dp=2,tp=2", "tp=3x2", "cp=4", "cp=2,ulysses=4"])
def test_ranks_without_targets_or_tokens(on_ranks, case, layout):
    folder, _, _ = case("qwen3")
    documents = [Document([5, 6]), Document([7, 8, 9], [-100] * 3), Document([4]), Document([])]
    expected = reference_step(folder.path, documents[:3])
    assert_steps_match(on_ranks(ranks.step, layout, folder, documents)[0], expected, TOLERANCE)


@pytest.mark.parametrize("layout", ["dp=3", "dp=2,tp=2", "tp=2x2", "cp=2,ulysses=2"])
@pytest.mark.parametrize("lengths", [(9,), (2, 30, 5, 7, 11, 3, 19)])
def test_evaluation_counts_each_document_once(on_ranks, case, layout, lengths):
    folder, documents = case("mistral")[0], make_documents(lengths)
    expected = reference_loss(load_reference(folder.path), documents).item()
    losses = on_ranks(ranks.evaluate, layout, folder, documents, micro_tokens=16)
    assert losses == pytest.approx([expected] * len(losses), rel=1e-6)


@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.parametrize("layout", ["dp=1", "tp=3", "tp=2x2"])
def test_the_loss_in_many_chunks(on_ranks, case, family, layout):
    def in_chunks(mesh, *args):
        with mock.patch.multiple("isoshard.parallel.tensor.loss", CHUNK_LOGITS=200, LEAST_ROWS=1):
            return ranks.step(mesh, *args)

    folder, _, expected = case(family)
    assert_steps_match(on_ranks(in_chunks, layout, folder, DOCUMENTS)[0], expected, TOLERANCE)


def test_a_dropped_reduction_is_noticed(on_ranks, case):
    def without_sums(mesh, *args):
        from isoshard.mesh.axis import Pending

        with mock.patch(
            "isoshard.parallel.tensor.megatron.TensorParallel1D.leave", lambda _, term, sizes: Pending(term)
        ):
            return ranks.step(mesh, *args, sequence_parallel=False)

    folder, expected, _ = case("llama")
    with pytest.raises(AssertionError):
        assert_steps_match(on_ranks(without_sums, "tp=2", folder, DOCUMENTS)[0], expected, 1e-5)


@pytest.mark.parametrize(
    ("sequence_parallel", "per_layer"), [(True, {"gather": 6, "scatter_sum": 4}), (False, {"sum": 4})]
)
def test_a_layer_makes_the_documented_exchanges(on_ranks, tmp_path, sequence_parallel, per_layer):
    def count(mesh, folder, documents):
        model = isoshard.Model(folder, mesh, sequence_parallel=sequence_parallel)
        # Activations, as opposed to flat buckets.
        with ranks.counting("sum", "gather", "scatter_sum", only=lambda x: x.shape[1:] == (30,)) as calls:
            model.backward(documents)
        return calls

    one, two = (
        on_ranks(
            count, "tp=2", ModelFolder.open(make_model(tmp_path / str(n), num_hidden_layers=n)), DOCUMENTS
        )
        for n in (1, 2)
    )
    assert two[0] - one[0] == per_layer


@pytest.mark.parametrize("family", DENSE)
def test_off_the_cpu_a_pass_mixes_no_devices_and_reads_nothing_back(case, family):
    """The meta device takes a GPU's branches, has no values to read, and refuses CPU operands."""
    device = torch.device("meta")
    model = isoshard.Model(case(family)[0], isoshard.Mesh(Layout(), Job(device)), precision="bf16")
    model.start_backward(DOCUMENTS)
    assert {gradient.device for _, gradient in model.gradients()} == {device}
