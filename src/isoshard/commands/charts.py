"""A run's metrics for the eye: TensorBoard's log as it goes, and a plot when it ends."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


class TensorBoardLog:
    """This writes in the caller's thread, as ``SummaryWriter``'s own thread dies of a deleted folder.

    TensorBoard hides what earlier jobs logged after step ``done``.
    """

    def __init__(self, folder: Path, done: int) -> None:
        self._path, self._done = folder / f"events.out.tfevents.{time.time():.6f}", done

    def add(self, line: Mapping[str, Any]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        numbers = [
            {"tag": name, "simple_value": value}
            for name, value in line.items()
            if name != "step" and isinstance(value, int | float)
        ]
        events = [{"step": line["step"], "summary": {"value": numbers}}]
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab") as file:
            if not file.tell():
                restart = {"step": self._done + 1, "session_log": SessionLog(status=SessionLog.START)}
                events = [{"file_version": "brain.Event:2"}, restart, *events]
            for event in events:
                RecordWriter(file).write(Event(wall_time=time.time(), **event).SerializeToString())


def plot(lines: Sequence[Mapping[str, Any]], out: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 6))
    losses, speeds = figure.subplots(2, sharex=True)
    for name, style in (("loss", "-"), ("eval_loss", "o-")):
        if known := [line for line in lines if line.get(name) is not None]:
            losses.plot([line["step"] for line in known], [line[name] for line in known], style, label=name)
            losses.legend()
    taken = [line for line in lines if not line.get("skipped")]
    speeds.plot([line["step"] for line in taken], [line["tokens"] / line["seconds"] for line in taken])
    losses.set(ylabel="loss")
    speeds.set(xlabel="step", ylabel="tokens/s", ylim=(0, None))
    figure.savefig(out)
