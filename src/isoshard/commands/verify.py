"""``isoshard verify``: one step on a layout, against one device and against Transformers' own model."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isoshard.commands.launch import Launch, open_model
from isoshard.commands.learner import Learner
from isoshard.commands.shrink import shrink
from isoshard.commands.synthetic import made_up_rows, random_documents
from isoshard.commands.task import Task, asked_objective, open_teacher
from isoshard.commands.transformers_step import TransformersModel
from isoshard.commands.verdict import TOLERANCES, Outcome, Verdict, compare, errors, lone_mesh
from isoshard.data.cache import piece_length, prepare
from isoshard.data.documents import Dataset, Document, Row
from isoshard.engine.model import Model
from isoshard.engine.optim.optimizer import Optimizer
from isoshard.errors import InputError
from isoshard.mesh.launch.torchrun import launched_ranks
from isoshard.mesh.layout import Layout
from isoshard.mesh.mesh import Mesh
from isoshard.model.hf.folder import ModelFolder
from isoshard.objectives.examples import to_example
from isoshard.objectives.objective import Objective, StartingScores
from isoshard.options import JobOptions
from isoshard.planning.hardware import host_memory

_BYTES_A_PARAMETER = 64  # several runs' weights and gradients, some in fp64
_NOISE_MARGIN = 8
_WIDER = {"fp8": "fp32", "bf16": "fp32", "fp32": "fp64"}


@dataclass(frozen=True)
class Report:
    notes: list[str]
    verdicts: list[Verdict]

    @property
    def passed(self) -> bool:
        return all(self.verdicts)


def verify_layout(model: str, files: list[Path], options: JobOptions) -> Report:
    if launched_ranks():
        raise InputError("verify starts its own ranks, on this machine; run it without torchrun")
    options = replace(options, precision="fp32" if options.precision == "auto" else options.precision)
    original, data = open_model(model, replace(options, init="random")), None
    if files:
        data = prepare(files, original, options.seq_len, objective=asked_objective(original, options))
    with tempfile.TemporaryDirectory() as scratch:
        folder, teacher, notes = _models_that_fit(model, original, options, Path(scratch))
        task = Task.of(folder, teacher, options, data)
        if data is None:
            rows = _random_rows(task, original, options)
        else:
            rows = _first_step(data, task, original, options.batch_tokens)
        lengths = [len(document) for row in rows for document in row.documents]
        launch = Launch.plan(options, task, len(lengths), max(lengths))
        notes.append(f"One step of {len(lengths)} documents, {sum(lengths)} tokens, in {options.precision}.")
        return Report(
            notes, [_against_one_device(launch, rows), _against_transformers(launch, rows, Path(scratch))]
        )


def _models_that_fit(
    model: str, original: ModelFolder, options: JobOptions, scratch: Path
) -> tuple[ModelFolder, ModelFolder | None, list[str]]:
    """Return the model and any teacher, which has stored weights, with a note if they had to be shrunk."""
    layout = Layout() if options.layout == "auto" else Layout.parse(options.layout)
    room = host_memory() / (_BYTES_A_PARAMETER + 8 * layout.ranks / (layout.tp * layout.pp))
    teacher, notes = open_teacher(original, options, with_weights=False), []
    models = [original, teacher] if teacher else [original]
    if (size := sum(one.architecture.parameters for one in models)) <= room:
        folder, teacher = (
            open_model(model, options),
            open_teacher(original, options, options.init == "stored"),
        )
    else:
        limits = room / len(models), layout.pp * options.interleave
        folder = shrink(original, *limits, scratch)
        small = folder.architecture
        teacher = teacher and shrink(teacher, *limits, scratch / "small teacher", small.vocabulary)
        shrunk = "the teacher and the model were" if teacher else "the model was"
        notes.append(
            f"{size:,} parameters are too many for this machine, so {shrunk} "
            f"shrunk: random weights, {len(small.layers)} layers, hidden size {small.hidden}, "
            f"vocabulary {small.vocabulary}, the same head counts."
        )
    if teacher and teacher.stored is None:  # By the student's seed, the two could be the same model.
        random = Model(teacher, lone_mesh("cpu"), precision="fp32", seed=options.seed ^ 1)
        random.export(scratch / "teacher", dtype="fp32")
        teacher = ModelFolder.open(scratch / "teacher")
    return folder, teacher, notes


def _random_rows(task: Task, original: ModelFolder, options: JobOptions) -> list[Row]:
    """Their documents' lengths are uneven."""
    longest = min(piece_length(original, options.seq_len), options.seq_len or options.batch_tokens // 2)
    shares = (100, 47, 23, 11, 1, 5)
    documents = [
        random_documents(task.folder.architecture, 1, max(2, longest * share // 100), options.seed + share)[0]
        for share in shares
    ]
    return made_up_rows(task.objective, documents)


def _first_step(data: Dataset, task: Task, original: ModelFolder, batch_tokens: int) -> list[Row]:
    """Return the first step that has a gradient, with its ids inside the vocabulary of the task's model."""
    arch = task.folder.architecture
    traits = replace(arch.traits, vocabulary=original.architecture.vocabulary)

    def fitted(document: Document) -> Document:
        # A masked model's documents are masked once, for every run.
        example = to_example(document, 0, traits, original.mask_tokens, None)
        labels = document.labels if arch.causal else example.answers
        return Document(example.ids % arch.vocabulary, np.where(labels < 0, labels, labels % arch.vocabulary))

    for step in data.row_steps(batch_tokens):
        rows = [replace(row, documents=list(map(fitted, row.documents))) for row in step]
        groups = task.objective.step_loss(rows, [None] * len(rows)).groups
        if any(to_example(x, 0, traits, None, None).targets for group in groups for x in group):
            return rows
    raise InputError(
        f"{data.files[0]}: no step has a gradient, "
        "since the text is so short that no token was masked, or each group's rewards are equal"
    )


def _nearby_scores(
    objective: Objective, rows: list[Row], logprobs: Callable[[list[Row]], list[list[Tensor]]]
) -> StartingScores:
    """Make up a starting model near the one that gives ``logprobs``, so that every term has a gradient."""
    if not objective.needs_starting_scores:
        return [None] * len(rows)
    return [
        objective.starting_scores(row, [x.detach() + 0.1 * torch.arange(len(x)).to(x).cos() for x in own])
        for row, own in zip(rows, logprobs(rows), strict=True)
    ]


def _outcome(learner: Learner, rows: list[Row], dropout: bool = True) -> Outcome:
    model, starting = learner.model, _nearby_scores(learner.objective, rows, learner.logprobs)
    if model.lora:  # Until B has moved, A's gradient is 0.
        learner.start_backward(rows, starting)
        Optimizer(model, lr=0.1, kind="sgd").step()
    loss = learner.start_backward(rows, starting, dropout)().loss or 0.0
    gradients = ((name, gradient.cpu()) for name, gradient in model.gradients())
    return loss, {name: gradient for name, gradient in gradients if model.mesh.rank == 0}


def _on_layout(mesh: Mesh, launch: Launch, rows: list[Row]) -> Outcome:
    return _outcome(launch.load_learner(mesh), rows)


def _lone_learner(launch: Launch, **options: Any) -> Learner:
    task, mesh = launch.task, lone_mesh(launch.device)
    return Learner(Model(task.folder, mesh, data=launch.data, seed=launch.options.seed, **options), task)


def _against_one_device(launch: Launch, rows: list[Row]) -> Verdict:
    """The noise to be expected is how far one device is from itself in the next wider precision."""
    options = launch.options

    def on_one_device(precision: str) -> Outcome:
        lora = {"lora_rank": options.lora_rank, "lora_alpha": options.lora_alpha}
        return _outcome(_lone_learner(launch, precision=precision, **lora), rows)

    actual = launch.run(_on_layout, launch, rows)[0]
    expected = on_one_device(options.precision)
    noise = dict.fromkeys(["loss", *expected[1]], TOLERANCES[torch.float64] / _NOISE_MARGIN)
    if options.precision in _WIDER:
        noise = errors(expected, on_one_device(_WIDER[options.precision]))
    typical = max(median(noise.values()), 1e-15)
    title = f"{launch.layout} against one device"
    return compare(title, actual, expected, lambda name: _NOISE_MARGIN * max(noise.get(name, 0), typical))


def _against_transformers(launch: Launch, rows: list[Row], scratch: Path) -> Verdict:
    """Compare in fp32, and without dropout, the balancing loss or adapters, where Transformers differs."""
    folder, objective, taught = launch.task.folder, launch.task.objective, launch.task.teacher
    path = folder.path
    learner = _lone_learner(launch, precision="fp32")
    if folder.stored is None or folder.label_names:  # Some weights may be random.
        learner.model.export(path := scratch / "random", dtype="fp32")
    actual = _outcome(learner, rows, dropout=False)
    del learner
    theirs = TransformersModel(path, folder.architecture, launch.device)
    with torch.no_grad():
        starting = _nearby_scores(
            objective, rows, lambda _: [list(map(theirs.output, x.documents)) for x in rows]
        )
    teacher = TransformersModel(taught.path, taught.architecture, launch.device) if taught else None
    expected = theirs.outcome(objective.step_loss(rows, starting), teacher)
    return compare("one device against Transformers", actual, expected, lambda _: TOLERANCES[torch.float32])
