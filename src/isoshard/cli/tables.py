"""Reports as plain-text tables."""

from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Column, Table

if TYPE_CHECKING:
    from isoshard.tools.bench import Report


def bench_tables(report: "Report") -> str:
    times = _table("ms", "median", "min", "max")
    for phase in ("forward", "backward", "optimizer", "step"):
        seconds = getattr(report, phase)
        times.add_row(phase, *(f"{1000 * x:,.1f}" for x in (seconds.median, seconds.min, seconds.max)))
    ranks = _table("rank", "parameters", "activations MiB", "peak memory MiB", "bytes sent a step")
    for rank in report.ranks:
        activations = "-" if rank.activations_mib is None else f"{rank.activations_mib:,.1f}"
        peak = f"{rank.peak_memory_mib:,.0f}"
        ranks.add_row(str(rank.rank), f"{rank.parameters:,}", activations, peak, f"{rank.bytes_sent:,}")
    title = (
        f"layout {report.layout}, {report.device}, {report.precision}: {report.steps} steps of "
        f"{report.tokens // report.seq_len:,} x {report.seq_len:,} tokens"
    )
    console = Console(width=120, color_system=None)
    with console.capture() as shown:
        for part in (title, "", times, "", f"{report.tokens_per_second:,.0f} tokens/s", "", ranks):
            console.print(part)
    return shown.get().rstrip()


def _table(*headers: str) -> Table:
    return Table(*(Column(header, justify="right") for header in headers), box=None, pad_edge=False)
