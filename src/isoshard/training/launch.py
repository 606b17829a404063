"""From a command's options to ranks that hold the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from isoshard.errors import RunError
from isoshard.mesh.launch import launched_ranks, run
from isoshard.mesh.layout import Layout
from isoshard.mesh.machine import choose_device
from isoshard.mesh.mesh import Mesh
from isoshard.model.folder import ModelFolder
from isoshard.training.model import Model
from isoshard.training.options import ModelOptions
from isoshard.training.seams import require_layout

T = TypeVar("T")


@dataclass(frozen=True)
class Launch:
    options: ModelOptions
    layout: Layout
    device: str
    folder: ModelFolder

    @classmethod
    def prepare(cls, options: ModelOptions) -> "Launch":
        """Checks all that needs no rank, so that a mistake costs no start-up."""
        device = choose_device(options.device)
        if options.layout == "auto":
            layout = Layout(dp=launched_ranks() or (torch.cuda.device_count() if device == "cuda" else 1))
        else:
            layout = Layout.parse(options.layout)
        folder = ModelFolder.open(options.model, with_weights=options.init == "stored")
        require_layout(layout, folder.architecture, options.interleave)
        return cls(options, layout, device, folder)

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

    def load_model(self, mesh: Mesh, kind: type[Model] = Model) -> Model:
        options = self.options
        return kind(
            self.folder,
            mesh,
            precision=options.precision,
            micro_tokens=options.micro_tokens,
            sequence_parallel=not options.no_sequence_parallel,
            recompute=options.recompute,
            offload=options.offload,
            shard_weights=options.shard_weights,
            offload_optimizer=options.offload_optimizer,
            interleave=options.interleave,
            lora_rank=options.lora_rank,
            lora_alpha=options.lora_alpha,
            seed=options.seed,
        )
