"""A mesh is a job's ranks, arranged by a layout."""

from typing import NamedTuple

import torch

from isoshard.errors import InputError
from isoshard.mesh.axis import Axis
from isoshard.mesh.job import Job
from isoshard.mesh.layout import AXES, Layout
from isoshard.mesh.workspace import Workspace


class Grid(NamedTuple):
    """A grid gives this rank's ``row`` and ``column`` of the tensor ranks, and its buffers for panels."""

    row: Axis
    column: Axis
    workspace: Workspace


class Mesh:
    """A mesh gives this rank's place in a layout. Each axis is a value, to be passed to what needs it."""

    def __init__(self, layout: Layout, job: Job) -> None:
        if layout.ranks != job.size:
            raise InputError(
                f"layout {layout} needs {layout.ranks} ranks, but the job has {job.size}; "
                "make the product of the layout's sizes equal the number of processes"
            )
        self.layout, self.job = layout, job
        self.rank, self.size, self.device = job.rank, job.size, job.device
        lines = [tuple(range(job.size)), *(layout.peers(job.rank, axis) for axis in AXES)]
        self.world, self.tp, self.ulysses, self.cp, self.ep, self.fsdp, self.dp, self.pp = job.axes(lines)
        # A grid's rows hold different tokens, so they pass keys and values round as ``cp`` ranks do.
        joint = ("columns",), ("rows",), ("rows", "cp"), ("ulysses", "cp")
        row, column, self.ring, self.context = job.axes([layout.peers(job.rank, *axes) for axes in joint])
        self.grid = Grid(row, column, Workspace(self.device))

    def __repr__(self) -> str:
        return f"Mesh({self.layout}, rank {self.rank} on {self.device})"

    @classmethod
    def alone(cls, device: torch.device) -> "Mesh":
        """Return a mesh of one device, also inside a job of several."""
        return cls(Layout(), Job(device))
