"""Saving in the background, and resuming.

Each rank copies what it owns and a thread writes that to a hidden folder. Rank 0's thread waits until all
ranks' lists are there, adds the manifest, and gives the folder its name. So training waits only for the copy.
"""

import json
import shutil
import threading
import time
import uuid
import warnings
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isoshard.engine.checkpoint.format import (
    MANIFEST,
    Checkpoint,
    DamagedError,
    checkpoint_path,
    describe_file,
    describe_tensors,
    manifest_text,
    newest_sound,
    piece_key,
    saved_steps,
)
from isoshard.engine.optim.optimizer import Optimizer
from isoshard.engine.state.bucket import Bucket
from isoshard.errors import InputError, NotFiniteError, PeerLostError, RunError
from isoshard.files import Json, commit, scratch_path, writing
from isoshard.mesh.workspace import Workspace
from isoshard.model.hf.safetensors import CODES, Entry, write_safetensors
from isoshard.options import at_least
from isoshard.parallel.tensor.lora import row_of

_POLL_SECONDS, _MEETING_SECONDS = 0.01, 0.5

Snapshot = dict[Bucket, dict[str, Tensor]]


class Checkpoints:
    """This saves an optimizer and its model in ``folder``, and restores them. All ranks make the same calls.

    Use it in a ``with`` block, whose end waits for the last save. After an error nothing more is saved.
    """

    def __init__(
        self,
        folder: str | PathLike[str],
        optimizer: Optimizer,
        *,
        keep: int = 2,
        note: Callable[[str], None] = warnings.warn,
    ) -> None:
        at_least(1).check("keep", keep)
        self._folder = Path(folder).resolve()
        self._optimizer, self._model = optimizer, optimizer.model
        self._keep, self._note, self._mesh = keep, note, optimizer.model.mesh
        self._unique, steps = self._mesh.job.gather_objects(
            (uuid.uuid4().hex[:8], saved_steps(self._folder))
        )[0]
        self._steps: list[int] = steps
        self._is_ours = not steps
        self._memory = Workspace(torch.device("cpu"), pinned=self._mesh.device.type == "cuda")
        self._saving: Future[None] | None = None
        self._abandoned = threading.Event()

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.wait()
        else:
            self._abandoned.set()

    def restore(self) -> Any:
        """Load the newest sound checkpoint and return its ``progress``. Without any, change nothing."""
        if not self._steps:
            return None
        self.wait()
        is_first = self._mesh.rank == 0
        checkpoint = newest_sound(
            self._folder, self._steps, self._open, self._note if is_first else lambda _: None
        )
        self._require_fit(checkpoint)

        def load(bucket: Bucket) -> None:
            for kind, share in self._optimizer.shares(bucket).items():
                for piece in bucket.pieces():
                    if piece.name in checkpoint.tensors:
                        checkpoint.read(kind, piece.name, piece.region, piece.within(share))
            bucket.round()

        self._model.state.update(load, self._model.state.trained)
        self._model.step, self._optimizer.updates, self._is_ours = checkpoint.step, checkpoint.updates, True
        self._model.end_tokens.update(checkpoint.end_tokens)
        while (path := checkpoint_path(self._folder, self._steps[0])) != checkpoint.path:
            self._steps.pop(0)
            if is_first:  # It makes way for that step's next save, but is not thrown away.
                path.rename(path.with_name(f"damaged-{path.name}-{self._unique}"))
        return checkpoint.progress

    def save(self, progress: Any = None, *, keep_all: bool = False) -> None:
        """Start saving, as of ``model.step``. ``progress`` is any JSON value, for ``restore`` to return.

        With ``keep_all``, this save deletes no older checkpoint.
        """
        if self._model.state.has_gradient:
            raise InputError(
                f"step {self._model.step} has had its backward() but not its optimizer's step(), "
                "so a checkpoint would lose its update; save after step()"
            )
        step, progress = self._model.step, json.loads(json.dumps(progress))
        if not self._is_ours or step < max(self._steps, default=0):
            raise InputError(
                f"{self._folder} holds step {self._steps[0]}; restore it first, or use a new folder"
            )
        if step in self._steps:
            return
        self.wait()
        self._require_finite()
        snapshot = {
            bucket: {
                kind: self._memory.get((number, kind), share.shape, share.dtype).copy_(share)
                for kind, share in self._optimizer.shares(bucket).items()
            }
            for number, bucket in enumerate(self._model.state.trained)
        }
        contents = {"step": step, "updates": self._optimizer.updates, "progress": progress}
        contents["end_tokens"] = sorted(self._model.end_tokens)
        self._steps.insert(0, step)
        self._saving = Future()
        # It is a daemon, since after another rank's failure it would wait for that rank's list for ever.
        arguments = snapshot, contents, None if keep_all else self._keep, self._saving
        threading.Thread(target=self._write, args=arguments, daemon=True).start()

    def check(self) -> None:
        """Raise the error of a save that has failed, without waiting."""
        if self._saving is not None and self._saving.done():
            self._saving.result()

    def wait(self) -> None:
        """Wait until the last save is safe on the disk."""
        while self._saving is not None:
            # The ranks meet again and again, so that a slow disk is not taken for a rank that is stuck.
            futures.wait([self._saving], _MEETING_SECONDS)
            is_done = self._saving.done()
            self.check()
            if min(self._mesh.world.gather_integers([is_done]))[0]:
                self._saving = None
            elif is_done:
                time.sleep(_POLL_SECONDS)

    def _open(self, path: Path) -> Checkpoint:
        """The ranks share the checking, and so must share the verdict."""
        fault = None
        try:
            checkpoint = Checkpoint(path)
            checkpoint.verify(self._mesh.rank, self._mesh.size)
        except DamagedError as error:
            fault = str(error)
        for found in filter(None, self._mesh.job.gather_objects(fault)):
            raise DamagedError(found)
        return checkpoint

    def _require_finite(self) -> None:
        shares = [x for bucket in self._model.state.trained for x in self._optimizer.shares(bucket).values()]
        is_finite = all(torch.stack(share.aminmax()).isfinite().all() for share in shares)
        if not min(self._mesh.world.gather_integers([is_finite]))[0]:
            raise NotFiniteError(
                "the weights or the optimizer's state are not finite, so they were not saved"
            )

    def _require_fit(self, checkpoint: Checkpoint) -> None:
        saved, own = (
            {name: x.shape for name, x in tensors.items() if not x.frozen}
            for tensors in (checkpoint.tensors, self._model.whole.tensors)
        )
        for name in sorted(saved.keys() | own.keys()):
            # A token's row that the run has not trained so far starts from the model's.
            if saved.get(name) != own.get(name) and (name in saved or not row_of(name)):
                raise InputError(
                    f"{checkpoint.path} has {name} as {saved.get(name)}, and the model as {own.get(name)}"
                )
        if checkpoint.kinds != self._optimizer.kinds:
            raise InputError(f"{checkpoint.path} was saved with another kind of optimizer")

    def _write(self, snapshot: Snapshot, contents: Json, keep: int | None, outcome: "Future[None]") -> None:
        path = checkpoint_path(self._folder, contents["step"])
        partial = scratch_path(path, self._unique)
        is_made = False
        try:
            with writing(path):
                partial.mkdir(parents=True, exist_ok=True)
                is_made = True
                self._write_own(partial, snapshot)
                if self._mesh.rank == 0:
                    self._complete(partial, path, contents)
                    self._prune(keep)
        except Exception as error:
            # A rank that fails takes the folder away, and the cause is that rank's to tell.
            is_withdrawn = is_made and not partial.exists() and not path.exists()
            with suppress(OSError):
                shutil.rmtree(partial.rename(scratch_path(path)))
            outcome.set_exception(
                PeerLostError(f"another rank failed to write {path}") if is_withdrawn else error
            )
        else:
            outcome.set_result(None)

    def _write_own(self, partial: Path, snapshot: Snapshot) -> None:
        pieces = [(bucket, piece) for bucket in snapshot for piece in bucket.pieces()]
        tensors = {
            piece_key(kind, piece.name, piece.region): piece.within(share)
            for bucket, piece in pieces
            for kind, share in snapshot[bucket].items()
        }
        file = partial / f"rank-{self._mesh.rank:05}.safetensors"
        digest = write_safetensors(
            file, {key: Entry(x.shape, x.dtype) for key, x in tensors.items()}, tensors.__getitem__
        )
        listing = file.with_suffix(".writing")
        listing.write_text(
            json.dumps(describe_file(digest, [(piece.name, piece.region) for _, piece in pieces]))
        )
        listing.rename(file.with_suffix(".json"))

    def _complete(self, partial: Path, path: Path, contents: Json) -> None:
        files = {}
        for listing in (partial / f"rank-{rank:05}.json" for rank in range(self._mesh.size)):
            # Listing a folder gets past a network file system's cache.
            while listing not in partial.iterdir():
                if self._abandoned.wait(_POLL_SECONDS):
                    break
            files[listing.with_suffix(".safetensors").name] = json.loads(listing.read_bytes())
            listing.unlink()
        whole = self._model.whole
        contents = contents | {
            "kinds": self._optimizer.kinds,
            "dtype": CODES[whole.like.dtype],
            "files": files,
        }
        (partial / MANIFEST).write_text(
            manifest_text(contents | {"tensors": describe_tensors(whole.tensors)})
        )
        if self._abandoned.is_set():
            raise RunError("the job has failed")
        commit(partial, path)

    def _prune(self, keep: int | None) -> None:
        """Delete all but the newest ``keep`` checkpoints, and what killed jobs left half written."""
        for step in saved_steps(self._folder)[keep:] if keep else ():
            old = checkpoint_path(self._folder, step)
            old.rename(scratch_path(old))  # It is renamed first, so that it is never seen in part.
        for scratch in self._folder.glob(".step-*.partial"):
            shutil.rmtree(scratch, ignore_errors=True)
