"""A run's folder: where its parts lie, and which job may write to it."""

import json
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from isoshard.commands.run_record import RunRecord, going_on
from isoshard.data.formats.rows import LOCK_FILE
from isoshard.engine.checkpoint.format import checkpoint_path, saved_steps
from isoshard.errors import InputError
from isoshard.files import Json, appearing_whole, replace_file, scratch_path
from isoshard.mesh.mesh import Mesh
from isoshard.model.hf.export import STAMP_FILE
from isoshard.model.hf.folder import ModelFolder
from isoshard.model.hf.safetensors import Entry, write_safetensors

_SCRATCH = ".*.partial"
# A network file system takes this long to show a new file, and the ranks of a killed job to end.
_SIGHT_SECONDS = 3


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.starting_scores = path / "starting_scores"
        self.source = path / "source"
        self.spare = self.source / "spare.safetensors"
        self._lock = path / LOCK_FILE
        self._records = path / "run.json", self.source / "run.json"  # The copy stands in for a damaged one.

    def saved_step(self) -> int:
        return max(saved_steps(self.checkpoints), default=0)

    def find_record(self) -> RunRecord | None:
        return next(filter(None, map(RunRecord.read, self._records)), None)

    def read_record(self) -> RunRecord | None:
        """Return the run's record, or None if the folder is new or empty. Any other folder is refused."""
        if (record := self.find_record()) or not self.path.exists():
            return record
        if self.saved_step():
            raise InputError(
                f"{self._records[0]} is missing or damaged, so the run cannot resume. {going_on(self.path)}"
            )
        ours = {self._lock, *self.path.glob(_SCRATCH)} if self._lock.exists() else set()
        if not self.path.is_dir() or set(self.path.iterdir()) - ours:
            raise InputError(
                f"{self.path} is already in use, and has no run.json of an isoshard run; "
                "give a new or empty folder"
            )
        return None

    def write_record(self, record: RunRecord) -> None:
        for path in self._records:
            if path.parent.exists():
                record.write(path)

    def require_same_run(self, settings: Json) -> None:
        if record := self.read_record():
            record.require_same_run(settings, self.path, self.saved_step())

    @contextmanager
    def claimed(self, mesh: Mesh) -> Iterator[None]:
        """Rank 0 holds the folder against other jobs, and every rank checks that it sees the same one."""
        sign = scratch_path(self.path / "claim", mesh.job.gather_objects(uuid.uuid4().hex)[0])
        with ExitStack() as stack:
            if mesh.rank == 0:
                try:
                    self.path.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(FileLock(self._lock, timeout=_SIGHT_SECONDS))
                    sign.touch()
                except Timeout:
                    raise InputError(
                        f"another job is running in {self.path}; stop it, or give another --out"
                    ) from None
                except OSError as error:
                    raise InputError(f"--out {self.path} cannot be used: {error.strerror}") from None
            mesh.job.gather_objects(None)
            blind = [rank for rank, sees in enumerate(mesh.job.gather_objects(_appears(sign))) if not sees]
            if mesh.rank == 0:  # The sign goes, and with it whatever a killed job left half done.
                for scratch in (*self.path.glob(_SCRATCH), *self.checkpoints.glob(_SCRATCH)):
                    shutil.rmtree(scratch, ignore_errors=True) if scratch.is_dir() else scratch.unlink()
            if blind:
                raise InputError(
                    f"ranks {blind!s:.60} do not see the {self.path} of rank 0; "
                    "give an --out on a file system that all machines share"
                )
            yield

    def set_aside(self, step: int) -> None:
        """Hide a checkpoint from resuming, without throwing it away."""
        path = checkpoint_path(self.checkpoints, step)
        path.rename(path.with_name(f"diverged-{path.name}-{uuid.uuid4().hex[:8]}"))

    def keep_source(self, model: ModelFolder, spare: dict[str, tuple[int, ...]]) -> None:
        """Copy all that an export needs besides a checkpoint, so that it needs no other folder."""
        if not self.source.exists():
            with appearing_whole(self.source) as folder:
                model.copy_description(folder)
                entries = {name: Entry(shape, model.dtype_of(name)) for name, shape in spare.items()}
                write_safetensors(folder / self.spare.name, entries, lambda name: model.read(name, ()))


def read_stamp(export: Path) -> Json | None:
    """Return what an export says of itself, or None if it says nothing."""
    try:
        return dict(json.loads((export / STAMP_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def stamp_if_unstamped(export: Path, step: int | None) -> None:
    """Give an export from an earlier release its ``step``, which is None if that is not known."""
    if export.is_dir() and read_stamp(export) is None:
        replace_file(export / STAMP_FILE, json.dumps({"step": step}).encode())


def _appears(path: Path) -> bool:
    """Wait for a file. Listing its folder gets past a network file system's cache."""
    deadline = time.monotonic() + _SIGHT_SECONDS
    while path not in path.parent.glob(_SCRATCH):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
