"""A run's folder: whose it is, which run it holds, and its metrics."""

import fcntl
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

from isoshard.data.formats.rows import LOCK_FILE
from isoshard.engine.checkpoint.format import saved_steps
from isoshard.errors import InputError
from isoshard.files import appearing_whole, commit, scratch_path, writing
from isoshard.mesh.mesh import Mesh
from isoshard.model.hf.folder import ModelFolder
from isoshard.model.hf.safetensors import Entry, write_safetensors

FORMAT = 1
_SCRATCH = ".*.partial"
_SIGHT_SECONDS = 3  # for a network file system to show a new file

Json = dict[str, Any]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = path / LOCK_FILE
        self._record = path / "run.json"
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        self.source = path / "source"
        self.spare = path / "source" / "spare.safetensors"

    def read(self) -> Json | None:
        """The run's record, or None if the folder is new or empty. Any other folder is refused."""
        try:
            entries = set(self.path.iterdir()) if self.path.exists() else set()
            if not entries or (self._lock in entries and entries <= {self._lock, *self.path.glob(_SCRATCH)}):
                return None
            record = json.loads(self._record.read_bytes())
            is_known = record["isoshard_format"] <= FORMAT and "settings" in record
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(
                f"{self.path} is already in use, and has no {self._record.name} of an isoshard run; "
                "give a new or empty folder"
            ) from None
        if not is_known:
            raise InputError(f"{self._record} has format {record['isoshard_format']}; upgrade isoshard")
        return record

    def require_same_run(self, settings: Json) -> None:
        """``settings`` decide the result, and are named as the options that give them."""
        recorded = (self.read() or {"settings": settings})["settings"]
        for name, value in json.loads(json.dumps(settings)).items():
            if value != (before := json.loads(json.dumps(recorded.get(name)))):
                change = (
                    f"{name} was {before}, and is now {value}"
                    if name.startswith("-")
                    else f"the {name} differs"
                )
                raise InputError(
                    f"{self.path} holds another run: {change}; change that back, or give a new --out"
                )

    @contextmanager
    def claimed(self, mesh: Mesh) -> Iterator[None]:
        """Rank 0 holds the folder against other jobs, and every rank checks that it sees the same one."""
        sign = mesh.job.gather_objects(uuid.uuid4().hex)[0]
        descriptor = self._take_lock(sign) if mesh.rank == 0 else None
        try:
            mesh.job.gather_objects(None)
            if blind := [
                rank for rank, sees in enumerate(mesh.job.gather_objects(self._shows(sign))) if not sees
            ]:
                raise InputError(
                    f"ranks {blind!s:.60} do not see the {self.path} of rank 0; "
                    "give an --out on a file system that all machines share"
                )
            yield
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def begin(self, settings: Json, model: ModelFolder) -> None:
        """On rank 0, under the claim: record a new run, and clear away what a killed one left half done."""
        self.require_same_run(settings)
        if (self.path / "model").exists() and not saved_steps(self.checkpoints):
            raise InputError(f"{self.path} has a trained model but no checkpoint to resume; give a new --out")
        for scratch in (*self.path.glob(_SCRATCH), *self.checkpoints.glob(_SCRATCH)):
            shutil.rmtree(scratch, ignore_errors=True) if scratch.is_dir() else scratch.unlink()
        record = self.read() or {"isoshard_format": FORMAT, "settings": settings}
        if record.get("model") != model.name:  # where it lies may change
            self._replace(self._record, [json.dumps(record | {"model": model.name}, indent=2)])

    def keep_source(self, model: ModelFolder, spare: dict[str, tuple[int, ...]]) -> None:
        """All that an export needs besides a checkpoint, so that it does not depend on the model's folder."""
        if not self.source.exists():
            with appearing_whole(self.source) as folder:
                model.copy_description(folder)
                entries = {name: Entry(shape, model.dtype_of(name)) for name, shape in spare.items()}
                write_safetensors(folder / self.spare.name, entries, lambda name: model.read(name, ()))

    def rewind_metrics(self, step: int) -> None:
        """Drop the lines of the steps that are to be taken again."""
        lines = self.metrics.read_text(errors="replace").splitlines() if self.metrics.exists() else []
        kept = takewhile(lambda line: _step_of(line) <= step, filter(str.strip, lines))
        self._replace(self.metrics, list(kept))

    def add_metrics(self, line: Json, is_durable: bool) -> None:
        with writing(self.metrics), self.metrics.open("a") as file:
            print(json.dumps(line), file=file, flush=True)
            if is_durable:
                os.fsync(file.fileno())

    def _take_lock(self, sign: str) -> int:
        """The system lets go of it when the process ends, however that is."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise InputError(f"--out {self.path} cannot be used: {error.strerror}") from None
        deadline = time.monotonic() + _SIGHT_SECONDS  # the ranks of a job just killed may still be ending
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                os.close(descriptor)
                raise InputError(f"another job is running in {self.path}; stop it, or give another --out")
            time.sleep(0.05)
        with writing(self._lock):
            os.pwrite(descriptor, sign.encode(), 0)
            os.fsync(descriptor)
        return descriptor

    def _shows(self, sign: str) -> bool:
        deadline = time.monotonic() + _SIGHT_SECONDS
        while not any(
            file.read_bytes().startswith(sign.encode()) for file in self.path.glob(f"{LOCK_FILE}*")
        ):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True

    def _replace(self, path: Path, lines: list[str]) -> None:
        with writing(path):
            partial = scratch_path(path)
            partial.write_text("".join(f"{line}\n" for line in lines))
            commit(partial, path)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _step_of(line: str) -> float:
    try:
        return float(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):  # cut off by a kill
        return float("inf")
