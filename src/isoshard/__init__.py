"""Train transformers across many devices: any layout, any shape, the same run as one device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from isoshard.errors import InputError, RunError

if TYPE_CHECKING:
    from isoshard import collectives
    from isoshard.commands.verdict import Verdict, verify
    from isoshard.data.cache import load_data
    from isoshard.data.documents import Dataset, Document, Row
    from isoshard.engine.checkpoint.checkpoints import Checkpoints
    from isoshard.engine.custom import CustomModel
    from isoshard.engine.model import Model
    from isoshard.engine.optim.optimizer import Optimizer
    from isoshard.engine.stock import ContextParallel
    from isoshard.engine.teacher import Teacher
    from isoshard.mesh.axis import Axis
    from isoshard.mesh.launch.run import run
    from isoshard.mesh.mesh import Mesh
    from isoshard.model.custom import Layers
    from isoshard.parallel.balancing.balance import balance
    from isoshard.parallel.context.context import Context
    from isoshard.parallel.recompute.checkpointing import recompute
    from isoshard.parallel.tensor import summa

__all__ = [
    "Axis",
    "Checkpoints",
    "Context",
    "ContextParallel",
    "CustomModel",
    "Dataset",
    "Document",
    "InputError",
    "Layers",
    "Mesh",
    "Model",
    "Optimizer",
    "Row",
    "RunError",
    "Teacher",
    "Verdict",
    "balance",
    "collectives",
    "load_data",
    "recompute",
    "run",
    "summa",
    "verify",
]

# Imported on first use, so that ``isoshard --help`` does not wait for PyTorch.
_HOMES = {
    "Axis": "mesh.axis",
    "Checkpoints": "engine.checkpoint.checkpoints",
    "Context": "parallel.context.context",
    "ContextParallel": "engine.stock",
    "CustomModel": "engine.custom",
    "Dataset": "data.documents",
    "Document": "data.documents",
    "Layers": "model.custom",
    "Mesh": "mesh.mesh",
    "Model": "engine.model",
    "Optimizer": "engine.optim.optimizer",
    "Row": "data.documents",
    "Teacher": "engine.teacher",
    "Verdict": "commands.verdict",
    "balance": "parallel.balancing.balance",
    "load_data": "commands.load_data",
    "recompute": "parallel.recompute.checkpointing",
    "run": "mesh.launch.run",
    "verify": "commands.verdict",
}
_MODULES = {"collectives": "collectives", "summa": "parallel.tensor.summa"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"isoshard.{_MODULES[name]}")
    if name not in _HOMES:
        raise AttributeError(f"module 'isoshard' has no attribute {name!r}")
    return getattr(import_module(f"isoshard.{_HOMES[name]}"), name)
