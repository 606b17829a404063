"""A run's steps, with the saves and the evaluations between them."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import NoReturn

from isoshard.commands.evaluate import list_rows, means_over, places_of
from isoshard.commands.learner import Learner
from isoshard.commands.metrics import Metrics
from isoshard.commands.run_folder import RunFolder
from isoshard.commands.run_record import RunRecord
from isoshard.commands.scored_data import ScoredData
from isoshard.commands.setup import Setup
from isoshard.commands.stop import StoppedError, StopRequest
from isoshard.data.documents import Integers
from isoshard.engine.checkpoint.checkpoints import Checkpoints
from isoshard.engine.checkpoint.format import saved_steps
from isoshard.engine.optim.optimizer import Optimizer
from isoshard.errors import NotFiniteError, RunError
from isoshard.files import Json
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
        """Yield each step's rows by number, round and round the data, with the position after them."""
        data, batch_tokens = self.setup.data, self.setup.launch.options.batch_tokens
        for epoch in count(first_epoch):
            steps = enumerate(data.step_row_numbers(batch_tokens, epoch, self.shuffle_seed), start=1)
            for number, rows in islice(steps, taken if epoch == first_epoch else 0, None):
                yield rows, {"epoch": epoch, "step_in_epoch": number}


class DivergedError(RunError):
    """The newest checkpoint was beyond the help of a lower rate, and has been set aside."""


class RunData:
    """This is a run's data and its held-out data, each with any scores of the starting model."""

    def __init__(self, run: Run, learner: Learner) -> None:
        """The model must not have been restored yet. A request to stop raises ``StoppedError``."""
        setup, mesh, folder = run.setup, learner.model.mesh, run.folder
        reporter, leave_if_asked = setup.reporter_of(mesh), partial(run.stop.leave_if_made, mesh)
        # No step before the oldest checkpoint will be taken again.
        done = mesh.job.gather_objects(min(saved_steps(folder.checkpoints), default=0))[0]
        steps = (rows for rows, _ in islice(run.batches(0, 0), done, run.steps))
        self.training = ScoredData(setup.data, mesh)
        self.training.score(learner, steps, folder.starting_scores, reporter, leave_if_asked)
        self.held_out = None if setup.held_out is None else ScoredData(setup.held_out, mesh)
        if self.held_out is not None:
            batches = self.held_out.data.step_row_numbers(setup.launch.options.batch_tokens, 0, None)
            self.held_out.score(learner, batches, folder.starting_scores, reporter, leave_if_asked)


class TrainingLoop:
    """All ranks make the same calls. Rank 0 alone has ``metrics``."""

    def __init__(
        self,
        run: Run,
        record: RunRecord,
        learner: Learner,
        data: RunData,
        optimizer: Optimizer,
        checkpoints: Checkpoints,
        metrics: Metrics | None,
    ) -> None:
        self._run, self._record, self._metrics = run, record, metrics
        self._optimizer, self._model, self._checkpoints = optimizer, optimizer.model, checkpoints
        self._learner, self._data = learner, data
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
                started, (numbers, position) = time.perf_counter(), next(batches)
                line, flops = self._step(numbers)
                self._position = position
                self._checkpoints.check()
                is_due = (
                    model.step % every == 0 if every else time.monotonic() > self._saved_at + SAVE_SECONDS
                )
                peak_kib = round(peak_memory_mib(model.mesh.device) * 1024)
                peak_kib, is_saving, is_stopping = self._largest(peak_kib, is_due, run.stop.is_made())
                line |= {"seconds": time.perf_counter() - started, "peak_memory_mib": peak_kib / 1024}
                if self._metrics:
                    self._metrics.add(line, self._speed(flops, line))
                show(line["loss"], line["tokens"], line["seconds"])
                if is_saving:
                    self._save()
        self._save()

    def evaluate(self) -> bool:
        """Add the held-out figures to this step's line. Return False if a request to stop came first."""
        run, model, held_out = self._run, self._model, self._data.held_out
        assert held_out is not None

        def leave_if_asked(*_: object) -> None:
            run.stop.leave_if_made(model.mesh)

        try:
            leave_if_asked()
            means, _ = means_over(
                self._learner, held_out, run.setup.launch.options.batch_tokens, leave_if_asked
            )
        except StoppedError:
            return False
        if self._metrics:
            self._metrics.amend(model.step, {"eval_loss": None} | {f"eval_{k}": v for k, v in means.items()})
        if means:
            shown = ", ".join(f"{name} {value:.4f}" for name, value in means.items())
            self._reporter.note(f"step {model.step}: held-out {shown}")
        return True

    def _evaluate_if_due(self) -> bool:
        """Return False if a request to stop interrupted an evaluation."""
        step, every = self._model.step, self._run.options.eval_every
        if not (step and every and step % every == 0):
            return True
        if self._largest(bool(self._metrics and self._metrics.has(step, "eval_loss")))[0]:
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

    def _step(self, numbers: Integers) -> tuple[Json, int]:
        """Take the next step on the rows with these numbers, and return its line of metrics and its FLOPs."""
        model, optimizer, step = self._model, self._optimizer, self._model.step + 1
        rows, starting = self._data.training.step(numbers)
        optimizer.lr = self._run.options.learning_rate(step, self._run.steps)
        line = {"step": step, "loss": None, "grad_norm": 0.0, "lr": optimizer.lr}
        line |= {"tokens": sum(row.tokens for row in rows), "targets": 0}
        if step in self._record.skipped_steps:
            model.step = step
            return line | {"skipped": True}, 0
        read_result = self._learner.start_backward(rows, starting)
        try:
            norm = optimizer.step()
        except NotFiniteError:  # The optimizer has changed nothing, so the state is that of the step before.
            model.step -= 1
            self._fail(step, read_result().loss, numbers, is_state_sound=True)
        if not math.isfinite((result := read_result()).loss or 0.0):
            self._fail(step, result.loss, numbers, is_state_sound=False)
        line |= {"grad_norm": norm, "targets": result.targets}
        line |= {name: mean.value for name, mean in result.means.items()}
        return line | _expert_metrics(self._learner), result.flops

    def _fail(self, step: int, loss: float | None, numbers: Integers, is_state_sound: bool) -> NoReturn:
        """End the run at a ``step`` whose loss or gradient is not finite, saving what came before."""
        self._go_back_if_diverged(step)
        rows = places_of(self._run.setup.data, numbers)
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

    def _speed(self, flops: int, line: Json) -> Json:
        if line.get("skipped"):
            return {}
        seconds, peak = line["seconds"], self._run.setup.launch.peak
        return {"tokens_per_second": line["tokens"] / seconds, "mfu": flops / seconds / peak}


def _expert_metrics(learner: Learner) -> Json:
    """A layer's load is its busiest expert's tokens over the mean."""
    model = learner.model
    traits, counts = model.traits, model.expert_tokens
    if not traits.routers:
        return {}
    load = [max(layer) * len(layer) / sum(layer) for layer in counts] if counts else None
    is_balanced = traits.has_balancing_loss and learner.objective.has_dropout
    return ({"aux_loss": model.aux_loss} if is_balanced else {}) | {"expert_load": load}
