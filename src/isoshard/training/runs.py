"""Whole runs: what ``isoshard train`` and ``isoshard eval`` do.

All that can be checked or prepared without ranks comes first, so that a mistake costs no start-up and
tokenising never counts against a communication timeout.
"""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, dataclass
from itertools import count, islice
from pathlib import Path
from typing import Protocol, TextIO

from isoshard.data.cache import prepare
from isoshard.data.documents import Dataset, Document
from isoshard.errors import InputError
from isoshard.mesh.machine import peak_memory_mib
from isoshard.mesh.mesh import Mesh
from isoshard.training.launch import Launch
from isoshard.training.model import Model, is_used
from isoshard.training.optimizer import Optimizer
from isoshard.training.options import ModelOptions, TrainOptions


@dataclass(frozen=True)
class StepMetrics:
    """A line of ``metrics.jsonl``."""

    step: int
    loss: float | None
    grad_norm: float
    lr: float
    tokens: int
    targets: int
    seconds: float
    peak_memory_mib: float


@dataclass(frozen=True)
class Evaluation:
    loss: float
    perplexity: float
    targets: int


class Reporter(Protocol):
    """Rank 0 alone calls it."""

    def note(self, message: str) -> None: ...

    def progress(self, steps: int) -> AbstractContextManager[Callable[[float | None, int, float], None]]:
        """Gives a function to call after each step, with its loss, tokens and seconds."""


def train(common: ModelOptions, files: list[Path], options: TrainOptions, reporter: Reporter) -> None:
    if is_used(options.out):
        raise InputError(f"--out {options.out} is already in use; give a new or empty folder")
    setup = _Setup.prepare(common, files, reporter)
    setup.launch.run(_train_rank, setup, options)


def evaluate(common: ModelOptions, files: list[Path], reporter: Reporter) -> Evaluation:
    setup = _Setup.prepare(common, files, reporter)
    total, targets = setup.launch.run(_evaluate_rank, setup)[0]
    if not targets:
        raise InputError(f"{', '.join(map(str, files))}: the text is so short that no token was masked")
    return Evaluation(total / targets, math.exp(min(total / targets, 700)), targets)


@dataclass(frozen=True)
class _Setup:
    options: ModelOptions
    reporter: Reporter
    launch: Launch
    data: Dataset

    @classmethod
    def prepare(cls, options: ModelOptions, files: list[Path], reporter: Reporter) -> "_Setup":
        launch = Launch.prepare(options)
        return cls(options, reporter, launch, prepare(files, launch.folder, options.seq_len))

    def load_model(self, mesh: Mesh) -> Model:
        model, data, note = self.launch.load_model(mesh), self.data, self.reporter.note
        if mesh.rank == 0:
            parameters = sum(map(math.prod, model.state.shapes.values()))
            note(f"{parameters:,} parameters, layout {mesh.layout}, {mesh.device.type}, {model.precision}")
            kind = "targets" if model.folder.architecture.causal else "possible targets"
            note(f"{len(data):,} documents, {data.tokens:,} tokens, {data.targets:,} {kind}")
            if data.truncated:
                note(f"{data.truncated:,} rows lost their end to --seq-len {self.options.seq_len}")
        return model

    def count_steps(self, epochs: int, seed: int | None) -> int:
        batch_tokens = self.options.batch_tokens
        return sum(1 for epoch in range(epochs) for _ in self.data.step_indices(batch_tokens, epoch, seed))

    def endless_steps(self, seed: int | None) -> Iterator[list[Document]]:
        for epoch in count():
            yield from self.data.steps(self.options.batch_tokens, epoch, seed)


def _train_rank(mesh: Mesh, setup: _Setup, options: TrainOptions) -> None:
    model = setup.load_model(mesh)
    optimizer = Optimizer(
        model,
        lr=options.lr,
        kind=options.optimizer,
        betas=options.betas,
        weight_decay=options.weight_decay,
        clip=options.clip,
    )
    seed = None if options.no_shuffle else setup.options.seed
    steps = options.steps or setup.count_steps(options.epochs or 1, seed)
    with ExitStack() as stack:
        if mesh.rank == 0:
            log = stack.enter_context(_create_log(options.out))
            show = stack.enter_context(setup.reporter.progress(steps))
        for step, documents in enumerate(islice(setup.endless_steps(seed), steps), start=1):
            optimizer.lr = options.learning_rate(step, steps)
            metrics = _take_step(model, optimizer, documents, step)
            if mesh.rank == 0:
                print(json.dumps(asdict(metrics)), file=log, flush=True)
                show(metrics.loss, metrics.tokens, metrics.seconds)
    model.export(options.out / "model")
    if mesh.rank == 0:
        setup.reporter.note(f"the trained model is in {options.out / 'model'}")


def _take_step(model: Model, optimizer: Optimizer, documents: list[Document], step: int) -> StepMetrics:
    started = time.perf_counter()
    loss = model.backward(documents)
    norm = optimizer.step()
    # This also waits for the device, so the time is the whole step's.
    peaks_kib = model.mesh.world.gather_integers([round(peak_memory_mib(model.mesh.device) * 1024)])
    return StepMetrics(
        step=step,
        loss=loss,
        grad_norm=norm,
        lr=optimizer.lr,
        tokens=sum(map(len, documents)),
        targets=model.targets,
        seconds=time.perf_counter() - started,
        peak_memory_mib=max(peaks_kib)[0] / 1024,
    )


def _create_log(out: Path) -> TextIO:
    try:
        out.mkdir(parents=True, exist_ok=True)
        return (out / "metrics.jsonl").open("x")
    except OSError as error:
        raise InputError(f"--out {out} cannot be used: {error}") from None


def _evaluate_rank(mesh: Mesh, setup: _Setup) -> tuple[float, int]:
    """The summed loss, and the number of targets."""
    model, total, targets = setup.load_model(mesh), 0.0, 0
    with ExitStack() as stack:
        if mesh.rank == 0:
            show = stack.enter_context(setup.reporter.progress(setup.count_steps(1, None)))
        for documents in setup.data.steps(setup.options.batch_tokens):
            started = time.perf_counter()
            loss = model.evaluate(documents)
            total, targets = total + (loss or 0.0) * model.targets, targets + model.targets
            if mesh.rank == 0:
                show(loss, sum(map(len, documents)), time.perf_counter() - started)
    return total, targets
