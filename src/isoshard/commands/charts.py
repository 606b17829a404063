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


def plot(lines: Sequence[Mapping[str, Any]], figures: Sequence[str], out: Path) -> None:
    """Draw a panel for the loss, one for each of the ``figures`` that the lines have, and one for speed."""
    from matplotlib.figure import Figure

    names = ["loss", *(name for name in figures if any(name in line for line in lines))]
    picture = Figure(figsize=(8, 2 * len(names) + 4))
    *panels, speeds = picture.subplots(len(names) + 1, sharex=True)
    for name, panel in zip(names, panels, strict=True):
        panel.set(ylabel=name)
        for key, style in ((name, "-"), (f"eval_{name}", "o-")):
            if known := [line for line in lines if line.get(key) is not None]:
                panel.plot([line["step"] for line in known], [line[key] for line in known], style, label=key)
                panel.legend()
    taken = [line for line in lines if not line.get("skipped")]
    speeds.plot([line["step"] for line in taken], [line["tokens"] / line["seconds"] for line in taken])
    speeds.set(xlabel="step", ylabel="tokens/s", ylim=(0, None))
    picture.savefig(out)
