"""A run's steps, with the saves and the evaluations between them."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import NoReturn

from isoshard.commands.evaluate import list_rows, mean_loss, rows_of
from isoshard.commands.metrics import Metrics
from isoshard.commands.run_folder import RunFolder
from isoshard.commands.run_record import Json, RunRecord
from isoshard.commands.setup import Setup
from isoshard.commands.stop import StopRequest
from isoshard.data.documents import Document, Integers
from isoshard.engine.checkpoint.checkpoints import Checkpoints
from isoshard.engine.checkpoint.format import saved_steps
from isoshard.engine.model import Model
from isoshard.engine.optim.optimizer import Optimizer
from isoshard.errors import NotFiniteError, RunError
from isoshard.mesh.machine import peak_memory_mib
from isoshard.options import TrainOptions

SAVE_SECONDS = 15 * 60


@dataclass(frozen=True)
class Run:
    """This is what the launching process hands every rank."""

    setup: Setup
    options: TrainOptions
    folder: RunFolder
    steps: int
    shuffle_seed: int | None
    stop: StopRequest

    def batches(self, first_epoch: int, taken: int) -> Iterator[tuple[Integers, Json]]:
        """Yield each step's documents by index, round and round the data, with the position after them."""
        data, batch_tokens = self.setup.data, self.setup.launch.options.batch_tokens
        for epoch in count(first_epoch):
            steps = enumerate(data.step_indices(batch_tokens, epoch, self.shuffle_seed), start=1)
            for number, indices in islice(steps, taken if epoch == first_epoch else 0, None):
                yield indices, {"epoch": epoch, "step_in_epoch": number}


class DivergedError(RunError):
    """The newest checkpoint was beyond the help of a lower rate, and has been set aside."""


class _StoppedError(Exception):
    """A request to stop came during an evaluation."""


class TrainingLoop:
    """All ranks make the same calls. Rank 0 alone has ``metrics``."""

    def __init__(
        self,
        run: Run,
        record: RunRecord,
        optimizer: Optimizer,
        checkpoints: Checkpoints,
        metrics: Metrics | None,
    ) -> None:
        self._run, self._record, self._metrics = run, record, metrics
        self._optimizer, self._model, self._checkpoints = optimizer, optimizer.model, checkpoints
        self._reporter = run.setup.reporter_of(self._model.mesh)
        self._position: Json = {}  # The data has been read up to here.
        self._saved_at = time.monotonic()
        self._has_evaluated = False

    def train(self, epoch: int, step_in_epoch: int) -> None:
        """Go on from that position in the data until the last step or a request to stop, and save there."""
        run, model = self._run, self._model
        self._position = {"epoch": epoch, "step_in_epoch": step_in_epoch}
        batches, every = run.batches(epoch, step_in_epoch), run.options.save_every
        (is_stopping,) = self._largest(run.stop.is_made())
        if model.step == run.steps or is_stopping:
            return
        with self._reporter.progress(run.steps, model.step) as show:
            while model.step < run.steps and not is_stopping:
                if not self._evaluate_if_due():
                    break
                started, (indices, position) = time.perf_counter(), next(batches)
                documents = [run.setup.data[index] for index in indices.tolist()]
                line = self._step(documents, indices)
                self._position = position
                self._checkpoints.check()
                is_due = (
                    model.step % every == 0 if every else time.monotonic() > self._saved_at + SAVE_SECONDS
                )
                peak_kib = round(peak_memory_mib(model.mesh.device) * 1024)
                peak_kib, is_saving, is_stopping = self._largest(peak_kib, is_due, run.stop.is_made())
                line |= {"seconds": time.perf_counter() - started, "peak_memory_mib": peak_kib / 1024}
                if self._metrics:
                    self._metrics.add(line, self._speed(documents, line))
                show(line["loss"], line["tokens"], line["seconds"])
                if is_saving:
                    self._save()
        self._save()

    def lacks_evaluation(self) -> bool:
        """Tell whether there is held-out data, and this step has no loss on it yet."""
        if self._run.setup.held_out is None:
            return False
        return not self._largest(bool(self._metrics and self._metrics.has(self._model.step, "eval_loss")))[0]

    def evaluate(self) -> bool:
        """Add the held-out loss to this step's line. Return False if a request to stop came first."""
        setup, step = self._run.setup, self._model.step
        assert setup.held_out is not None

        def leave_if_stopping(*_: object) -> None:
            if self._largest(self._run.stop.is_made())[0]:
                raise _StoppedError

        try:
            leave_if_stopping()
            loss, _ = mean_loss(
                self._model, setup.held_out, setup.launch.options.batch_tokens, leave_if_stopping
            )
        except _StoppedError:
            return False
        if self._metrics:
            self._metrics.amend(step, {"eval_loss": loss})
        if loss is not None:
            self._reporter.note(f"step {step}: held-out loss {loss:.4f}")
        return True

    def _evaluate_if_due(self) -> bool:
        """Return False if a request to stop interrupted an evaluation."""
        step, every = self._model.step, self._run.options.eval_every
        if not (step and every and step % every == 0 and self.lacks_evaluation()):
            return True
        if not self._has_evaluated:  # If memory is to run out in an evaluation, it will in the first.
            self._save()
            self._checkpoints.wait()
            self._has_evaluated = True
        try:
            return self.evaluate()
        except NotFiniteError as error:
            self._reporter.note(f"step {step}: in the held-out data, {error}")
            return True

    def _step(self, documents: list[Document], indices: Integers) -> Json:
        """Take the next step, and return its line of metrics."""
        model, optimizer, step = self._model, self._optimizer, self._model.step + 1
        optimizer.lr = self._run.options.learning_rate(step, self._run.steps)
        line = {"step": step, "loss": None, "grad_norm": 0.0, "lr": optimizer.lr}
        line |= {"tokens": sum(map(len, documents)), "targets": 0}
        if step in self._record.skipped_steps:
            model.step = step
            return line | {"skipped": True}
        read_loss = model.start_backward(documents)
        try:
            norm = optimizer.step()
        except NotFiniteError:  # The optimizer has changed nothing, so the state is that of the step before.
            model.step -= 1
            self._fail(step, read_loss(), indices, is_state_sound=True)
        if not math.isfinite((loss := read_loss()) or 0.0):
            self._fail(step, loss, indices, is_state_sound=False)
        return line | {"loss": loss, "grad_norm": norm, "targets": model.targets} | _expert_metrics(model)

    def _fail(self, step: int, loss: float | None, indices: Integers, is_state_sound: bool) -> NoReturn:
        """End the run at a ``step`` whose loss or gradient is not finite, saving what came before."""
        self._go_back_if_diverged(step)
        rows = rows_of(self._run.setup.data, indices)
        if is_state_sound and self._model.step:
            self._save(keep_all=True)  # The run may have been diverging for a while.
        cause = "the gradient is not finite" if math.isfinite(loss or 0.0) else f"the loss is {loss}"
        self._stop_not_finite(step, f"{cause} on {list_rows(rows)}", f", or pass --skip-step {step}", rows)

    def _go_back_if_diverged(self, step: int) -> None:
        """A lower rate cannot mend a step that fails before the rate has had any effect."""
        folder, job, changes = self._run.folder, self._model.mesh.job, self._record.rate_changes
        if step == 1 or not changes or changes[-1]["after_step"] != step - 1:
            return
        # A run that has a model is never begun again.
        if job.gather_objects(len(saved_steps(folder.checkpoints)) > 1 or not folder.model.exists())[0]:
            self._reporter.note(f"step {step} is still not finite, so the run goes back by one checkpoint")
            if job.rank == 0:
                folder.set_aside(step - 1)
            job.gather_objects(None)
            raise DivergedError

    def _save(self, keep_all: bool = False) -> None:
        if self._metrics:
            self._metrics.sync()
        try:
            self._checkpoints.save({"steps": self._run.steps} | self._position, keep_all=keep_all)
        except NotFiniteError as error:
            self._stop_not_finite(self._model.step, str(error), "", [])
        self._saved_at = time.monotonic()

    def _stop_not_finite(self, step: int, cause: str, other_remedy: str, rows: list[str]) -> NoReturn:
        folder, mesh = self._run.folder, self._model.mesh
        self._checkpoints.wait()
        if mesh.rank == 0:
            self._record.not_finite = {"step": step, "rows": rows}
            folder.write_record(self._record)
        saved = mesh.job.gather_objects(folder.saved_step())[0]
        raise NotFiniteError(
            f"step {step}: {cause}. The same command goes on from step {saved}; "
            f"try a lower rate with --lr{other_remedy}"
        ) from None

    def _largest(self, *values: int) -> list[int]:
        """Return the largest of each value over the ranks. This also waits for the device."""
        return [max(column) for column in zip(*self._model.mesh.world.gather_integers(values), strict=True)]

    def _speed(self, documents: list[Document], line: Json) -> Json:
        if line.get("skipped"):
            return {}
        cost, seconds = self._model.traits.cost, line["seconds"]
        flops = sum(cost.model_flops(len(d), 0) for d in documents) + cost.model_flops(0, line["targets"])
        return {
            "tokens_per_second": line["tokens"] / seconds,
            "mfu": flops / seconds / self._run.setup.launch.peak,
        }


def _expert_metrics(model: Model) -> Json:
    """A layer's load is its busiest expert's tokens over the mean."""
    traits, counts = model.traits, model.expert_tokens
    if not traits.routers:
        return {}
    load = [max(layer) * len(layer) / sum(layer) for layer in counts] if counts else None
    return ({"aux_loss": model.aux_loss} if traits.has_balancing_loss else {}) | {"expert_load": load}
