"""``isoshard train``: a whole run, from its start or from its newest checkpoint."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Any

from isoshard.commands.charts import plot, tensorboard_log
from isoshard.commands.evaluate import summed_loss
from isoshard.commands.run_folder import RunFolder
from isoshard.commands.setup import Reporter, Setup
from isoshard.commands.stop import StopRequest
from isoshard.data.documents import Document
from isoshard.engine.checkpoint.checkpoints import Checkpoints
from isoshard.engine.model import Model
from isoshard.engine.optim.optimizer import Optimizer
from isoshard.errors import InputError, NotFiniteError, RunError
from isoshard.mesh.machine import peak_memory_mib
from isoshard.mesh.mesh import Mesh
from isoshard.model.cost import model_flops
from isoshard.options import JobOptions, TrainOptions

SAVE_SECONDS = 15 * 60

Json = dict[str, Any]


def train(
    model: str, files: list[Path], common: JobOptions, options: TrainOptions, reporter: Reporter
) -> None:
    folder = RunFolder(options.out)
    record = folder.read()
    if record and common.precision == "auto":  # on other hardware too, it is what it first came to
        common = replace(common, precision=record["settings"]["--precision"])
    settings = common.recorded() | options.recorded()
    if common.precision == "auto":
        del settings["--precision"]
    folder.require_same_run(settings)
    setup = Setup.prepare(model, files, common, reporter, held_out=options.eval_data)
    settings |= {"model": setup.launch.folder.fingerprint(), "data": setup.data.digest}
    folder.require_same_run(settings)
    stop = StopRequest()
    with stop.listening(is_launcher=True):
        done, steps = setup.launch.run(_train_rank, setup, options, settings, stop)[0]
    if done < steps:
        raise RunError(f"stopped after step {done} of {steps}; the same command resumes from there")


def _train_rank(
    mesh: Mesh, setup: Setup, options: TrainOptions, settings: Json, stop: StopRequest
) -> tuple[int, int]:
    """The steps that are done, and those that the run is to have."""
    folder = RunFolder(options.out)
    note = setup.reporter.note if mesh.rank == 0 else lambda _: None
    with stop.listening(is_launcher=False), folder.claimed(mesh):
        model = setup.load_model(mesh)
        if mesh.rank == 0:
            folder.begin(settings | {"--precision": model.precision}, model.folder)
            folder.keep_source(model.folder, model.folder.spare_shapes(model.state.shapes))
        optimizer = Optimizer.of(model, options)
        seed = setup.launch.options.seed if options.shuffle else None
        steps = options.steps or setup.count_steps(options.epochs or 1, seed)
        with Checkpoints(folder.checkpoints, optimizer, keep=options.keep, note=note) as checkpoints:
            progress = checkpoints.restore() or {"steps": steps, "epoch": 0, "step_in_epoch": 0}
            if model.step > steps:
                raise InputError(
                    f"{folder.path} is at step {model.step}, past the {steps} asked for; ask for more"
                )
            if model.step:
                note(f"resuming after step {model.step}")
            if progress["steps"] != steps:
                note(f"the run had {progress['steps']} steps; the rest now follow the schedule for {steps}")
            batches = _batches(setup, seed, progress["epoch"], progress["step_in_epoch"])
            _Loop(setup, options, folder, optimizer, checkpoints, stop).run(batches, steps)
        if model.step == steps:
            model.export(folder.path / "model", replace=True)
            if model.lora:
                model.export_adapter(folder.path / "adapter", replace=True)
            note(f"the trained model is in {folder.path / 'model'}")
        if mesh.rank == 0:
            plot(folder.metrics, folder.path / "metrics.png")
    return model.step, steps


def _batches(
    setup: Setup, seed: int | None, first_epoch: int, taken: int
) -> Iterator[tuple[list[Document], Json]]:
    """Each step's documents, round and round the data, with the position after them."""
    for epoch in count(first_epoch):
        steps = enumerate(setup.data.step_indices(setup.launch.options.batch_tokens, epoch, seed), start=1)
        for number, indices in islice(steps, taken if epoch == first_epoch else 0, None):
            yield [setup.data[index] for index in indices.tolist()], {"epoch": epoch, "step_in_epoch": number}


class _Loop:
    def __init__(
        self,
        setup: Setup,
        options: TrainOptions,
        folder: RunFolder,
        optimizer: Optimizer,
        checkpoints: Checkpoints,
        stop: StopRequest,
    ) -> None:
        self._reporter, self._options, self._folder, self._stop = setup.reporter, options, folder, stop
        self._setup = setup
        self._optimizer, self._model, self._checkpoints = optimizer, optimizer.model, checkpoints

    def run(self, batches: Iterator[tuple[list[Document], Json]], steps: int) -> None:
        model, mesh = self._model, self._model.mesh
        every, saved_at = self._options.save_every, time.monotonic()
        with ExitStack() as stack:
            if mesh.rank == 0:
                self._folder.rewind_metrics(model.step)
                log = stack.enter_context(tensorboard_log(self._folder.path / "tensorboard", model.step))
                show = stack.enter_context(self._reporter.progress(steps, model.step))
            is_stopping = max(mesh.world.gather_integers([self._stop.is_made()]))[0]
            while model.step < steps and not is_stopping:
                started, (documents, position) = time.perf_counter(), next(batches)
                self._optimizer.lr = self._options.learning_rate(model.step + 1, steps)
                line = self._step(documents)
                self._checkpoints.check()
                is_due = model.step % every == 0 if every else time.monotonic() > saved_at + SAVE_SECONDS
                # All ranks learn of a wish that any has. This also waits for the device.
                own = [round(peak_memory_mib(mesh.device) * 1024), is_due, self._stop.is_made()]
                peak_kib, is_due, is_stopping = map(max, zip(*mesh.world.gather_integers(own), strict=True))
                is_saving = bool(is_due or is_stopping or model.step == steps)
                line |= {"seconds": time.perf_counter() - started, "peak_memory_mib": peak_kib / 1024}
                line |= _expert_metrics(model) | self._evaluation(steps)
                if mesh.rank == 0:
                    self._folder.add_metrics(line, is_durable=is_saving)
                    show(line["loss"], line["tokens"], line["seconds"])
                    log(line | self._speed(documents, line))
                    if line.get("eval_loss") is not None:
                        self._reporter.note(f"step {model.step}: held-out loss {line['eval_loss']:.4f}")
                if is_saving:
                    self._checkpoints.save({"steps": steps} | position)
                    saved_at = time.monotonic()

    def _evaluation(self, steps: int) -> Json:
        data, step = self._setup.held_out, self._model.step
        if data is None or (step != steps and step % (self._options.eval_every or steps)):
            return {}
        total, targets = summed_loss(self._model, data, self._setup.launch.options.batch_tokens)
        return {"eval_loss": total / targets if targets else None}

    def _speed(self, documents: list[Document], line: Json) -> Json:
        arch, seconds = self._model.folder.architecture, line["seconds"]
        flops = sum(model_flops(arch, len(d), 0) for d in documents) + model_flops(arch, 0, line["targets"])
        return {
            "tokens_per_second": line["tokens"] / seconds,
            "mfu": flops / seconds / self._setup.launch.peak,
        }

    def _step(self, documents: list[Document]) -> Json:
        model, read_loss = self._model, self._model.start_backward(documents)
        try:
            try:
                norm = self._optimizer.step()
            finally:  # of the two causes, the loss is the one to name
                if not math.isfinite((loss := read_loss()) or 0):
                    raise NotFiniteError(f"the loss is {loss}, so nothing more is saved; try a lower rate")
        except NotFiniteError as error:
            self._checkpoints.wait()  # all ranks are here, and a save in progress is of a sound step
            raise NotFiniteError(f"step {model.step}: {error}, with a new --out") from None
        tokens, rate = sum(map(len, documents)), self._optimizer.lr
        return {
            "step": model.step,
            "loss": loss,
            "grad_norm": norm,
            "lr": rate,
            "tokens": tokens,
            "targets": model.targets,
        }


def _expert_metrics(model: Model) -> Json:
    """A layer's load is its busiest expert's tokens over the mean."""
    arch, counts = model.folder.architecture, model.expert_tokens
    if arch.mixture is None:
        return {}
    load = [max(layer) * len(layer) / sum(layer) for layer in counts] if counts else None
    return ({"aux_loss": model.aux_loss} if arch.has_balancing_loss else {}) | {"expert_load": load}
