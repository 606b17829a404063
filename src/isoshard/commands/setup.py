"""What ``isoshard train`` and ``isoshard eval`` share.

All that can be checked or prepared without ranks comes first, so that a mistake costs no start-up and
tokenising never counts against a communication timeout.
"""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Protocol

import numpy as np

from isoshard.commands.launch import Launch, open_model
from isoshard.commands.learner import Learner
from isoshard.commands.task import Task, asked_objective, open_teacher
from isoshard.data.cache import prepare
from isoshard.data.documents import Dataset
from isoshard.errors import InputError
from isoshard.mesh.mesh import Mesh
from isoshard.options import JobOptions
from isoshard.planning.placement import DataSummary

ShowStep = Callable[[float | None, int, float], None]  # It takes a step's loss, tokens and seconds.

_SILENT_SECONDS = 2


class Reporter(Protocol):
    """A reporter tells the user how a command is going."""

    def note(self, message: str) -> None: ...

    def progress(self, steps: int, done: int = 0, label: str = "step") -> AbstractContextManager[ShowStep]:
        """Give a function to call after each step."""


class _Silence:
    def note(self, message: str) -> None:
        pass

    def progress(self, steps: int, done: int = 0, label: str = "step") -> AbstractContextManager[ShowStep]:
        return nullcontext(lambda *_: None)


@dataclass(frozen=True)
class Setup:
    reporter: Reporter
    launch: Launch
    data: Dataset
    held_out: Dataset | None

    @classmethod
    def prepare(
        cls,
        model: str,
        files: list[Path],
        options: JobOptions,
        reporter: Reporter,
        is_training: bool = True,
        held_out: list[Path] | None = None,
        commit: str | None = None,
        teacher_commit: str | None = None,
    ) -> "Setup":
        """The plan is for a step of the longest documents, held-out ones included, so that all steps fit."""
        folder = open_model(model, options, commit)
        teacher = open_teacher(folder, options, commit=teacher_commit)
        data = prepare(files, folder, options.seq_len, objective=asked_objective(folder, options))
        task, held = Task.of(folder, teacher, options, data), None
        if held_out:
            held = prepare(
                held_out,
                folder,
                options.seq_len,
                "held-out",
                objective=data.objective,
                label_names=data.label_names,
            )
        both = [data] if held is None else [data, held]
        longest = max(int(np.diff(one.ends, prepend=0).max()) for one in both)
        if teacher and longest > (limit := teacher.architecture.traits.learnt_positions or longest):
            raise InputError(
                f"a document has {longest} tokens, but the teacher has learnt only {limit} positions; "
                f"give --seq-len {limit}"
            )
        documents = round(min(options.batch_tokens, max(one.tokens for one in both)) / longest)
        # A row stays in one step, even if it is larger than --batch-tokens.
        largest_row = math.ceil(max(one.row_lengths().max() for one in both) / longest)
        summary = DataSummary.of(data, task.folder.architecture)
        launch = Launch.plan(
            options, task, max(documents, largest_row), max(longest, 2), is_training, summary, largest_row
        )
        return cls(reporter, launch, data, held)

    def reporter_of(self, mesh: Mesh) -> Reporter:
        """Only rank 0 is heard."""
        return self.reporter if mesh.rank == 0 else _Silence()

    def load_learner(self, mesh: Mesh) -> Learner:
        data, note = self.data, self.reporter_of(mesh).note
        if len(set(mesh.job.gather_objects((data.digest, self.held_out and self.held_out.digest)))) > 1:
            raise InputError("the machines' data files differ; give all of them the same ones")
        learner = self.launch.load_learner(mesh)
        model = learner.model
        parameters = sum(map(math.prod, model.state.shapes.values()))
        note(f"{parameters:,} parameters, layout {mesh.layout}, {mesh.device.type}, {model.precision}")
        note(self.launch.describe())
        beta, teacher = learner.objective.beta, self.launch.task.teacher
        taught = f", teacher {teacher.name}" if teacher else ""
        note(f"objective {data.objective}" + f", beta {beta}" * (beta is not None) + taught)
        if model.folder.names.new:
            note("the model has no scoring head of its own, so one starts from random weights")
        kind = "targets" if model.traits.causal or model.traits.labels else "possible targets"
        for label, one in (("", data), ("held out: ", self.held_out)):
            if one is not None:
                counts = f"{len(one):,} documents, {one.tokens:,} tokens, {one.targets:,} {kind}"
                for line in (counts, *one.notes()):
                    note(label + line)
        return learner

    def count_steps(self, epochs: int, seed: int | None) -> int:
        """Each shuffle packs the documents differently, so each epoch has to be counted."""

        def steps_in(epoch: int) -> int:
            return sum(1 for _ in self.data.step_row_numbers(self.launch.options.batch_tokens, epoch, seed))

        started, first = time.monotonic(), steps_in(0)
        if seed is None or first == 1:
            return first * epochs
        if (seconds := (time.monotonic() - started) * (epochs - 1)) > _SILENT_SECONDS:
            self.reporter.note(
                f"counting the steps of {epochs:,} epochs, for about {timedelta(seconds=round(seconds))}; "
                f"--steps {first * epochs} is nearly the same, and starts at once"
            )
        return first + sum(map(steps_in, range(1, epochs)))
