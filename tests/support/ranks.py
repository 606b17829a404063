"""What the tests run on ranks. Kept apart from the oracle, so that ranks need not import its models."""

import gc
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import isoshard
from isoshard.commands.bench import Stopwatch
from isoshard.commands.learner import Learner
from isoshard.commands.synthetic import layers_alone
from isoshard.mesh.machine import allocated_bytes
from isoshard.mesh.transport.interface import GroupTransport

needs_allocator_counts = pytest.mark.skipif(
    allocated_bytes(torch.device("cpu")) is None, reason="the C library does not count what is allocated"
)


def step(mesh, folder, documents, precision="fp64", dropout=True, loss=None, **options):
    """The loss, the gradient norm and every gradient."""
    model = isoshard.Model(folder, mesh, precision=precision, **options)
    loss = model.backward(documents, loss, dropout=dropout)
    gradients = dict(model.gradients())
    return loss, isoshard.Optimizer(model, lr=0).step(), gradients


def second_step(mesh, folder, documents, export=None, **options):
    """As ``step``, after one step of LoRA's training."""
    model = isoshard.Model(folder, mesh, precision="fp64", **options)
    optimizer = isoshard.Optimizer(model, lr=1.0, kind="sgd")
    model.backward(documents)
    optimizer.step()
    if export:
        model.export(export / "model")
        model.export_adapter(export / "adapter")
    loss, gradients = model.backward(documents), dict(model.gradients())
    return loss, optimizer.step(), gradients


def objective_step(mesh, task, rows, starting_logprobs, **options):
    """As ``step``, or under LoRA as ``second_step``, for a task's objective. Its figures come last."""
    learner = Learner(isoshard.Model(task.folder, mesh, precision="fp64", **options), task)
    optimizer, starting = isoshard.Optimizer(learner.model, lr=1.0, kind="sgd"), [None] * len(rows)
    if task.objective.needs_starting_scores:
        starting = list(map(task.objective.starting_scores, rows, starting_logprobs))
    if learner.model.lora:
        learner.start_backward(rows, starting)
        optimizer.step()
    figures = {name: mean.value for name, mean in learner.start_backward(rows, starting)().means.items()}
    gradients = dict(learner.model.gradients())
    return figures.pop("loss"), optimizer.step(), gradients, figures


def balancing_step(mesh, folder, documents, **options):
    model = isoshard.Model(folder, mesh, precision="fp64", **options)
    model.backward(documents[::-1])
    model.evaluate(documents)
    return model.backward(documents), model.aux_loss, dict(model.gradients()), model.expert_tokens


def train(mesh, folder, steps, optimizer_options, precision="fp64", export=None, **options):
    """The losses and norms, the final weights, and this rank's own copy of each box."""
    model = isoshard.Model(folder, mesh, precision=precision, **options)
    optimizer = isoshard.Optimizer(model, **optimizer_options)
    history = [(model.backward(documents), optimizer.step()) for documents in steps]
    if export:
        model.export(export)
    return history, dict(model.weights()), held_boxes(model)


def held_boxes(model):
    held = {}
    for weight in (module for stage in model.stages for module in stage.modules()):
        if getattr(weight, "boxes", None) and weight.value.untyped_storage().nbytes():
            parts = weight.value.detach().split([box.shape[0] for box in weight.boxes])
            held |= {
                (box.name, box.region): part.clone() for box, part in zip(weight.boxes, parts, strict=True)
            }
    return held


def evaluate(mesh, folder, documents, **options):
    return isoshard.Model(folder, mesh, precision="fp64", **options).evaluate(documents)


def kept(mesh, folder, lengths, layers_only=False, **options):
    """The bytes that a forward pass leaves allocated, and this rank's parameters."""
    if layers_only:
        folder = replace(folder, architecture=layers_alone(folder.architecture))
    model = isoshard.Model(folder, mesh, precision="fp32", micro_tokens=sum(lengths), **options)
    watch, documents = Stopwatch(model), [isoshard.Document([1] * length) for length in lengths]
    for _ in range(2):  # the first also makes plans, buffers and kernels
        watch.activations = None
        gc.collect()
        model.backward(documents)
    return watch.activations, sum(box.numel() for box in held_boxes(model).values())


_GLOO = {}


def gloo_axis(mesh):
    if mesh.size not in _GLOO:
        group = dist.new_group(backend="gloo")
        _GLOO[mesh.size] = isoshard.Axis(
            mesh.rank, mesh.size, mesh.world.ranks, mesh.device, group, GroupTransport(group)
        )
    return _GLOO[mesh.size]


def two_more_steps(mesh, folder, documents, path, **options):
    model = isoshard.Model(folder, mesh, precision="fp64", **options)
    optimizer = isoshard.Optimizer(model, lr=0.01)
    with isoshard.Checkpoints(path, optimizer) as store:
        progress = store.restore()
        for _ in range(2):
            model.backward(documents)
            optimizer.step()
            store.save({"from": progress and progress["to"], "to": model.step})
    return progress, dict(model.weights())


@contextmanager
def counting(*methods, only=lambda x: True):
    """Counts the calls of these methods of every axis."""
    calls = Counter()

    def counted(name, method):
        def call(axis, x, *args, **kwargs):
            calls[name] += only(x)
            return method(axis, x, *args, **kwargs)

        return call

    with mock.patch.multiple(isoshard.Axis, **{n: counted(n, getattr(isoshard.Axis, n)) for n in methods}):
        yield calls


def score_loss(number, scores):
    """Every score of a group bears on every other's gradient."""
    flat = torch.cat(scores)
    return flat.logsumexp(0) - flat[number % len(flat)] * (number + 1)


def scored(mesh, source, out, groups, **options):
    """Take a step, export the model, and return its scores and its next step."""
    model = isoshard.Model(source, mesh, precision="fp64", **options)
    optimizer = isoshard.Optimizer(model, lr=0.3, kind="sgd")
    with isoshard.Checkpoints(out / "run" / "checkpoints", optimizer) as checkpoints:
        model.backward(groups, score_loss)
        optimizer.step()
        checkpoints.save({})
    model.export(out / "model")
    if model.lora:
        model.export_adapter(out / "adapter")
    scores = model.scores([document for group in groups for document in group])
    value, gradients = model.backward(groups, score_loss), dict(model.gradients())
    assert model.evaluate(groups, score_loss) == pytest.approx(value, rel=1e-12)
    assert model.targets == len(scores)
    return scores, (value, optimizer.step(), gradients)


def distilled(mesh, folder, teacher_folder, documents, precision="fp64", chunk_logits=1 << 25, **options):
    """As ``step``, with a teacher."""
    model = isoshard.Model(folder, mesh, precision=precision, **options)
    teacher = isoshard.Teacher(teacher_folder, model)
    assert all(b.is_frozen and b.master.dtype is b.values.dtype for b in teacher.state.buckets)
    with mock.patch.multiple("isoshard.parallel.tensor.loss", CHUNK_LOGITS=chunk_logits, LEAST_ROWS=1):
        evaluated, loss = model.evaluate(documents, teacher), model.backward(documents, teacher)
    assert evaluated == pytest.approx(loss, rel=1e-12)
    gradients = dict(model.gradients())
    return loss, isoshard.Optimizer(model, lr=0).step(), gradients
