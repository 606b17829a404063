"""Pipeline stages and sharded weights."""

from collections import Counter, deque
from itertools import product
from unittest import mock

import pytest
import ranks
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import (
    assert_steps_match,
    assert_tensors_match,
    load_reference,
    make_documents,
    make_model,
    reference_loss,
    reference_step,
)

import isoshard
from isoshard.model.hf.folder import ModelFolder
from isoshard.parallel.pipeline.schedule import arrivals, in_flight, schedule
from isoshard.planning.placement import place_layers

DOCUMENTS = make_documents((1, 13, 17, 3, 29, 8, 5, 11, 6))


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 7])
def test_every_schedule_ends_and_messages_arrive_in_order(ranks):
    for chunks, micro_batches in product([1, 2, 3] if ranks > 1 else [1], range(1, 23)):
        shape = ranks, chunks, micro_batches
        left = [schedule(rank, *shape) for rank in range(ranks)]
        assert all(
            sorted(own) == sorted(product([False, True], range(chunks), range(micro_batches))) for own in left
        )
        lanes, waiting = {key: [] for key in product([False, True], range(ranks))}, [set() for _ in left]
        while any(left):
            before = sum(map(len, left))
            for rank, own in enumerate(left):
                if not own:
                    continue
                is_forward, chunk, index = own[0]
                stage, step = chunk * ranks + rank, 1 if is_forward else -1
                if 0 <= stage - step < ranks * chunks:
                    if not lanes[is_forward, rank]:
                        continue
                    assert lanes[is_forward, rank].pop(0) == (stage, index)
                (waiting[rank].add if is_forward else waiting[rank].remove)((chunk, index))
                assert len(waiting[rank]) <= in_flight(rank, *shape)
                if 0 <= stage + step < ranks * chunks:
                    lane = lanes[is_forward, (rank + step) % ranks]
                    if len(lane) >= in_flight(0, *shape) + 1:  # the sender would be waiting for an old send
                        pytest.fail(f"{shape} can block in a send")
                    lane.append((stage + step, index))
                own.pop(0)
            assert sum(map(len, left)) < before, shape


def test_layers_are_placed_by_cost_with_the_head_counted():
    assert place_layers([1] * 8, 0, 0, 2, 1) == [range(4), range(4, 8)]
    assert place_layers([1] * 8, 0, 4, 2, 1) == [range(6), range(6, 8)]
    assert place_layers([1] * 8, 2, 0, 2, 1) == [range(3), range(3, 8)]
    assert place_layers([5, 1, 1, 1, 1, 1], 0, 0, 2, 1) == [range(1), range(1, 6)]


@given(
    st.lists(st.integers(1, 9), min_size=8, max_size=30),
    st.integers(0, 99),
    st.integers(1, 4),
    st.integers(1, 2),
)
def test_every_stage_has_a_layer(costs, head, ranks, chunks):
    stages = place_layers(costs, 0, head, ranks, chunks)
    assert (len(stages), all(stages)) == (ranks * chunks, True)
    assert [layer for stage in stages for layer in stage] == list(range(len(costs)))


@pytest.fixture(scope="module", params=["llama", "qwen3", "bert"])
def case(request, tmp_path_factory):
    folder = ModelFolder.open(
        make_model(tmp_path_factory.mktemp("model"), request.param, num_hidden_layers=7)
    )
    return (
        folder,
        reference_step(folder.path, DOCUMENTS),
        isoshard.run(ranks.step, "dp=1", folder, DOCUMENTS)[0],
    )


CASES = [
    ("pp=2", {}),
    ("pp=3", {"micro_tokens": 1000}),
    ("pp=3", {"micro_tokens": 1, "interleave": 2, "recompute": "full"}),
    ("pp=2,tp=2", {"micro_tokens": 20, "interleave": 3, "shard_weights": True}),
    ("pp=2,tp=2x2", {"micro_tokens": 20}),
    ("pp=2,fsdp=2,dp=2", {"micro_tokens": 20, "recompute": "selective"}),
    ("fsdp=3", {"micro_tokens": 20, "offload_optimizer": True}),
    ("fsdp=2,dp=2", {}),
    ("fsdp=2,tp=4", {"sequence_parallel": False, "recompute": "most"}),
    ("cp=3", {"shard_weights": True}),
    ("tp=2x3", {"shard_weights": True, "micro_tokens": 40}),
]


@pytest.mark.parametrize(("layout", "options"), CASES)
def test_every_gradient_and_evaluation(on_ranks, case, layout, options):
    folder, transformers, one_device = case
    for result in on_ranks(ranks.step, layout, folder, DOCUMENTS, **options):
        assert_steps_match(result, transformers, 1e-9)
        assert_steps_match(result, one_device, 1e-9)
    losses = on_ranks(ranks.evaluate, layout, folder, DOCUMENTS, **options)
    assert losses == pytest.approx([one_device[0]] * len(losses), rel=1e-12)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Tied, with dropout, clipping and decay, on steps whose shapes change. One has no target."""
    folder = ModelFolder.open(
        make_model(tmp_path_factory.mktemp("model"), "gpt2", dropout=0.2, num_hidden_layers=6)
    )
    steps = [DOCUMENTS, DOCUMENTS[4:5], DOCUMENTS[:1], DOCUMENTS[2:], DOCUMENTS[:3]]
    arguments = folder, steps, {"lr": 0.3, "kind": "sgd", "weight_decay": 0.1, "clip": 0.5}
    return arguments, isoshard.run(ranks.train, "dp=1", *arguments)[0]


@pytest.mark.parametrize(("layout", "options"), CASES)
def test_training_equals_one_devices_and_copies_never_drift(on_ranks, trained, tmp_path, layout, options):
    arguments, (history, weights, _) = trained
    results = on_ranks(ranks.train, layout, *arguments, export=tmp_path / "out", **options)
    assert results[0][0] == [pytest.approx(line, rel=1e-9) if line[0] else (None, 0) for line in history]
    assert_tensors_match(dict(load_reference(tmp_path / "out").named_parameters()), weights, 1e-9)
    copies = {}
    for _, _, held in results:
        assert all(copies.setdefault(box, value).equal(value) for box, value in held.items())


def test_evaluating_many_micro_batches(on_ranks, tmp_path):
    documents, folder = make_documents([3] * 70), ModelFolder.open(make_model(tmp_path, num_hidden_layers=4))
    expected = reference_loss(load_reference(tmp_path), documents).item()
    losses = on_ranks(ranks.evaluate, "pp=2", folder, documents, micro_tokens=1, interleave=2)
    assert losses == pytest.approx([expected] * 2, rel=1e-6)


def test_weights_are_gathered_one_layer_ahead(on_ranks, tmp_path):
    def whole_layers(mesh, folder):
        from isoshard.kernels.attention.tiles import Tiles

        model, seen = isoshard.Model(folder, mesh), []

        def watching(method):
            def call(*args, **options):
                values = [layer.residuals[0].branch.out.weight.value for layer in model.stages[0].layers]
                seen.append([index for index, value in enumerate(values) if value.untyped_storage().nbytes()])
                return method(*args, **options)

            return call

        with mock.patch.multiple(Tiles, forward=watching(Tiles.forward), backward=watching(Tiles.backward)):
            model.backward(DOCUMENTS)
        return seen

    seen = on_ranks(whole_layers, "fsdp=2", ModelFolder.open(make_model(tmp_path, num_hidden_layers=4)))[0]
    assert seen == [[0, 1], [1, 2], [2, 3], [3], [2, 3], [1, 2], [0, 1], [0]]


def test_an_offloaded_optimizer_leaves_only_values_on_the_device(tmp_path):
    from isoshard.mesh.job import Job
    from isoshard.mesh.layout import Layout

    mesh = isoshard.Mesh(Layout(), Job(torch.device("meta")))
    model = isoshard.Model(make_model(tmp_path), mesh, precision="bf16", offload_optimizer=True)
    moments = isoshard.Optimizer(model, lr=1)._moments
    for bucket in model.state.buckets:
        assert [x.device.type for x in (bucket.values, bucket.master, moments[bucket])] == [
            "meta",
            "cpu",
            "cpu",
        ]


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize(("ranks", "chunks"), [(2, 1), (2, 2), (3, 2), (4, 3), (8, 2)])
def test_no_deadlock_even_if_each_pass_waits_for_all_its_ranks_messages(ranks, chunks, is_training):
    """As a GPU does when it loads a kernel: a message is over only once both ends have begun it."""

    def program(rank, shape):
        for own, coming in zip(schedule(rank, *shape), arrivals(rank, *shape), strict=True):
            for wanted in coming:
                yield "receive", (wanted.is_forward, wanted.chunk * ranks + rank, wanted.micro_batch)
            yield "pass", None
            stage = own.chunk * ranks + rank + (1 if own.is_forward else -1)
            if 0 <= stage < ranks * chunks:
                yield "send", (own.is_forward, stage, own.micro_batch)

    for count in range(1, 20):
        left = [deque(program(rank, (ranks, chunks, count, is_training))) for rank in range(ranks)]
        begun, ends, has_moved = [[] for _ in left], Counter(), True
        while has_moved:
            has_moved = False
            for steps, own in zip(left, begun, strict=True):
                while steps and (steps[0][0] != "pass" or all(ends[message] == 2 for message in own)):
                    has_moved, (_, message) = True, steps.popleft()
                    own += [message] * bool(message)
                    ends[message] += 1
        assert not any(left), count
