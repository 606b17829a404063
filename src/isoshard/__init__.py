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
    from isoshard.training.model import Model
    from isoshard.training.optimizer import Optimizer

__all__ = [
    "Axis",
    "Dataset",
    "Document",
    "InputError",
    "Mesh",
    "Model",
    "Optimizer",
    "RunError",
    "collectives",
    "load_data",
    "run",
]

# Imported on first use, so that ``isoshard --help`` does not wait for PyTorch.
_HOMES = {
    "Axis": "mesh.axis",
    "Dataset": "data.documents",
    "Document": "data.documents",
    "Mesh": "mesh.mesh",
    "Model": "training.model",
    "Optimizer": "training.optimizer",
    "load_data": "data.cache",
    "run": "mesh.launch",
}


def __getattr__(name: str) -> Any:
    if name == "collectives":
        return import_module("isoshard.collectives")
    if name not in _HOMES:
        raise AttributeError(f"module 'isoshard' has no attribute {name!r}")
    return getattr(import_module(f"isoshard.{_HOMES[name]}"), name)
