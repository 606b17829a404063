"""Exporting a sharded model: rank 0 gathers one tensor at a time, and writes it."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path

from torch import Tensor

from isoshard.engine.state.sharded import ShardedState
from isoshard.errors import InputError, RunError
from isoshard.files import is_used
from isoshard.model.hf.whole import WholeModel


def export_sharded(
    state: ShardedState,
    whole: WholeModel,
    names: list[str],
    write: Callable[[WholeModel, Path], None],
    out: str | PathLike[str],
    may_replace: bool,
) -> None:
    """Call ``write`` on rank 0, which must ask for ``names`` in order. The others only send their shares.

    All ranks call this together. On return any of them may read the folder, and an error reaches them all.
    """
    job, path = state.mesh.job, Path(out).resolve()
    if job.gather_objects(is_used(path))[0] and not may_replace:
        raise InputError(f"{out} is already in use; export to a new or empty folder")
    unsent = deque(part for name in names for part in whole.trained_parts(name))

    def gather(name: str) -> Tensor:
        assert name == unsent[0], "the ranks would send another tensor"
        return state.whole(unsent.popleft(), lambda bucket: bucket.master, root=0)

    failure = None
    if job.rank == 0:
        try:
            write(replace(whole, trained=gather), path)
        except (InputError, RunError) as error:
            failure = error
    while unsent:
        gather(unsent[0])
    if failure := job.gather_objects(failure)[0]:
        raise failure
