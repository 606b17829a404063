"""A run's metrics for the eye: TensorBoard's logs as it goes, and a plot when it ends."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from isoshard.files import writing


@contextmanager
def tensorboard_log(folder: Path, done: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Gives a function to call with each step's numbers. It hides what was logged after ``done``."""
    from torch.utils.tensorboard import SummaryWriter

    with closing(SummaryWriter(str(folder), purge_step=done + 1, flush_secs=10)) as writer:

        def log(line: Mapping[str, Any]) -> None:
            for name, value in line.items():
                if name != "step" and isinstance(value, int | float):
                    writer.add_scalar(name, value, line["step"])

        yield log


def plot(metrics: Path, out: Path) -> None:
    from matplotlib.figure import Figure

    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    figure = Figure(figsize=(8, 6))
    losses, speeds = figure.subplots(2, sharex=True)
    for name, style in (("loss", "-"), ("eval_loss", "o-")):
        if known := [line for line in lines if line.get(name) is not None]:
            losses.plot([line["step"] for line in known], [line[name] for line in known], style, label=name)
            losses.legend()
    speeds.plot([line["step"] for line in lines], [line["tokens"] / line["seconds"] for line in lines])
    losses.set(ylabel="loss")
    speeds.set(xlabel="step", ylabel="tokens/s", ylim=(0, None))
    with writing(out):
        figure.savefig(out)
