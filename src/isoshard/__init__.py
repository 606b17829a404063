"""Train transformers across many devices: any layout, any shape, the same run as one device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from isoshard.errors import InputError, RunError

if TYPE_CHECKING:
    from isoshard import collectives
    from isoshard.data.cache import load_data
    from isoshard.data.documents import Dataset, Document
    from isoshard.mesh.axis import Axis
    from isoshard.mesh.launch import run
    from isoshard.mesh.mesh import Mesh
    from isoshard.parallel import summa
    from isoshard.parallel.balance import balance
    from isoshard.parallel.context import Context
    from isoshard.parallel.recompute import recompute
    from isoshard.tools.verdict import Verdict, verify
    from isoshard.training.checkpoints import Checkpoints
    from isoshard.training.custom import CustomModel, Layers
    from isoshard.training.model import Model
    from isoshard.training.optimizer import Optimizer
    from isoshard.training.stock import ContextParallel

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
    "RunError",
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
    "Checkpoints": "training.checkpoints",
    "Context": "parallel.context",
    "ContextParallel": "training.stock",
    "CustomModel": "training.custom",
    "Dataset": "data.documents",
    "Document": "data.documents",
    "Layers": "training.custom",
    "Mesh": "mesh.mesh",
    "Model": "training.model",
    "Optimizer": "training.optimizer",
    "Verdict": "tools.verdict",
    "balance": "parallel.balance",
    "load_data": "data.cache",
    "recompute": "parallel.recompute",
    "run": "mesh.launch",
    "verify": "tools.verdict",
}
_MODULES = {"collectives": "collectives", "summa": "parallel.summa"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"isoshard.{_MODULES[name]}")
    if name not in _HOMES:
        raise AttributeError(f"module 'isoshard' has no attribute {name!r}")
    return getattr(import_module(f"isoshard.{_HOMES[name]}"), name)
