"""What ``isoshard train`` and ``isoshard eval`` share.

All that can be checked or prepared without ranks comes first, so that a mistake costs no start-up and
tokenising never counts against a communication timeout.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from isoshard.commands.launch import Launch, open_model
from isoshard.data.cache import prepare
from isoshard.data.documents import Dataset
from isoshard.engine.model import Model
from isoshard.errors import InputError
from isoshard.mesh.mesh import Mesh
from isoshard.options import JobOptions


class Reporter(Protocol):
    """Rank 0 alone calls it."""

    def note(self, message: str) -> None: ...

    def progress(
        self, steps: int, done: int = 0
    ) -> AbstractContextManager[Callable[[float | None, int, float], None]]:
        """Gives a function to call after each step, with its loss, tokens and seconds."""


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
    ) -> "Setup":
        """The plan is for a step of the data's longest documents, so that every step fits."""
        folder = open_model(model, options)
        data = prepare(files, folder, options.seq_len)
        held = prepare(held_out, folder, options.seq_len) if held_out else None
        longest = int(np.diff(data.ends, prepend=0).max())
        documents = max(1, round(min(options.batch_tokens, data.tokens) / longest))
        is_uneven = data.tokens < 0.9 * longest * len(data)
        launch = Launch.plan(
            options, folder, documents, max(longest, 2), is_training=is_training, is_uneven=is_uneven
        )
        return cls(reporter, launch, data, held)

    def load_model(self, mesh: Mesh) -> Model:
        data, note = self.data, self.reporter.note
        if len(set(mesh.job.gather_objects((data.digest, self.held_out and self.held_out.digest)))) > 1:
            raise InputError("the machines' data files differ; give all of them the same ones")
        model = self.launch.load_model(mesh)
        if mesh.rank == 0:
            parameters = sum(map(math.prod, model.state.shapes.values()))
            note(f"{parameters:,} parameters, layout {mesh.layout}, {mesh.device.type}, {model.precision}")
            note(self.launch.describe())
            kind = "targets" if model.folder.architecture.causal else "possible targets"
            note(f"{len(data):,} documents, {data.tokens:,} tokens, {data.targets:,} {kind}")
            if data.truncated:
                note(f"{data.truncated:,} rows lost their end to --seq-len {self.launch.options.seq_len}")
        return model

    def count_steps(self, epochs: int, seed: int | None) -> int:
        batch_tokens = self.launch.options.batch_tokens
        return sum(1 for epoch in range(epochs) for _ in self.data.step_indices(batch_tokens, epoch, seed))
