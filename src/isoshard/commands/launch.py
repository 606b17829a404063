"""From a command's options to ranks that hold the model."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from isoshard.commands.learner import Learner
from isoshard.commands.task import Task
from isoshard.engine.model import Model
from isoshard.errors import RunError
from isoshard.mesh.launch.run import run
from isoshard.mesh.launch.torchrun import launched_ranks
from isoshard.mesh.layout import Layout
from isoshard.mesh.machine import choose_device, cores, has_bf16, keep_freed_memory
from isoshard.mesh.mesh import Mesh
from isoshard.model.hf.folder import ModelFolder
from isoshard.options import JobOptions, ModelOptions, Strategy
from isoshard.planning.case import Choice
from isoshard.planning.hardware import this_machine
from isoshard.planning.limits import require_layout
from isoshard.planning.placement import DataSummary
from isoshard.planning.search import Prediction, best_for, ranked

T = TypeVar("T")

_CPU_RANKS = (1, 2, 4, 8, 16)
_WORTH_RANKS = 1e9  # With fewer multiplications in a step's forward pass, starting ranks is not repaid.


def open_model(model: str, options: JobOptions, commit: str | None = None) -> ModelFolder:
    """Check all that needs neither data nor ranks, so that a mistake costs no start-up."""
    choose_device(options.device)
    layout = None if options.layout == "auto" else Layout.parse(options.layout)
    folder = ModelFolder.open(model, with_weights=options.init == "stored", commit=commit)
    folder = folder.with_chat_template(options.chat_template)
    if layout is not None:
        require_layout(layout, folder.architecture, options.interleave)
    return folder


def likely_precision(options: JobOptions, device: str) -> str:
    if options.precision != "auto":
        return options.precision
    return "bf16" if has_bf16(torch.device(device)) else "fp32"


def as_arguments(choice: Choice) -> str:
    """Return the flags that give ``choice`` on a command line."""
    shown = replace(choice, recompute=None) if choice.recompute == "none" else choice
    return " ".join([f"--layout {choice.layout}", *shown.as_flags(Strategy)])


@dataclass(frozen=True)
class Launch:
    options: JobOptions
    task: Task
    device: str
    data: DataSummary
    prediction: Prediction
    peak: float  # All the ranks together reach this many FLOPs a second.

    @classmethod
    def plan(
        cls,
        options: JobOptions,
        task: Task,
        documents: int,
        length: int,
        is_training: bool = True,
        data: DataSummary | None = None,
        largest_row: int | None = None,
    ) -> "Launch":
        """Choose what the options leave open, for steps of that many documents of that length."""
        device, arch = choose_device(options.device), task.folder.architecture
        precision = likely_precision(options, device)
        work = task.workload(documents, length, precision, options.lora_rank, is_training, data, largest_row)
        found = []
        for ranks in _rank_counts(options, device, documents * arch.traits.cost.document(length, length)):
            hardware = this_machine(device, work.precision, int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))
            if options.layout == "auto":
                best = ranked(work, ranks, hardware, options, 1)[0]
            else:
                best = best_for(work, Layout.parse(options.layout), hardware, options)
            found.append((best, hardware.peak * ranks))
        chosen = min(found, key=lambda pair: pair[0].order)
        if size := launched_ranks():  # each process has measured for itself, and all must do the same
            chosen = run(lambda _: chosen, Layout(dp=size), device=device)[0]
        return cls(options, task, device, data or work.longest, *chosen)

    @property
    def layout(self) -> Layout:
        return self.prediction.choice.layout

    def describe(self) -> str:
        gib = f"{self.prediction.total_memory / 2**30:.1f} GiB a rank"
        warning = "" if self.prediction.fits else ", which may not fit; isoshard plan says what would"
        return f"using {as_arguments(self.prediction.choice)}, with about {gib}{warning}"

    def run(self, main: Callable[..., T], *args: Any) -> list[T]:
        try:
            return run(main, self.layout, *args, device=self.device)
        except RuntimeError as error:
            if not (isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)):
                raise
            raise RunError(
                f"memory ran out ({str(error).splitlines()[0]:.200}); lower --micro-tokens, "
                "or add --recompute full, --shard-weights or more ranks"
            ) from None

    def load_learner(self, mesh: Mesh) -> Learner:
        keep_freed_memory(mesh.device)
        options = self.options.values(ModelOptions) | self.prediction.choice.values(Strategy)
        return Learner(Model(self.task.folder, mesh, data=self.data, **options), self.task)


def _rank_counts(options: JobOptions, device: str, multiplications: int) -> list[int]:
    if options.layout != "auto":
        return [Layout.parse(options.layout).ranks]
    if ranks := launched_ranks() or (device == "cuda" and torch.cuda.device_count()):
        return [ranks]
    return [ranks for ranks in _CPU_RANKS if ranks <= cores()] if multiplications > _WORTH_RANKS else [1]
