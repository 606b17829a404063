"""Where a step goes, by timers around its parts. PyTorch's profiler would disturb the heap."""

import argparse
import json
import tempfile
import time
from collections import Counter
from pathlib import Path
from pkgutil import resolve_name

from benchmarks.engine.step import isoshard_step, model_options
from benchmarks.harness import table
from benchmarks.workloads import UNTUNED, WORKLOADS

_PASSES = "forward", "backward"
PARTS = {
    "products": ["kernels.gemm.matmul._run"],
    "attention": [f"kernels.attention.tiles.Tiles.{name}" for name in ("prepare", *_PASSES)],
    "elementwise": [
        "parallel.tensor.loss.exponentiate_",
        *(
            f"kernels.{function}.{name}"
            for function in ("norm._Norm", "rotary._Rotate", "activation._Activate")
            for name in _PASSES
        ),
    ],
    "optimizer": ["engine.optim.optimizer.Optimizer.step"],
    "communication": ["mesh.axis.Axis._start", "mesh.axis.Pending.wait"],
}
CASES = "A", "B", "C", "A wide Llama", "Qwen3 with LoRA", "GPT-2 with dropout"


class Clock:
    """Each moment counts for the innermost part, except that attention keeps its own products."""

    def __init__(self) -> None:
        self.seconds, self._part, self._since = Counter(), "the rest", time.perf_counter()

    def switch(self, part: str) -> str:
        now, before = time.perf_counter(), self._part
        self.seconds[before] += now - self._since
        self._part, self._since = part, now
        return before

    def watch(self, part: str, path: str) -> None:
        place, _, name = path.rpartition(".")
        owner = resolve_name(f"isoshard.{place}")
        function = getattr(owner, name)

        def watched(*arguments, **options):
            before = self.switch("attention" if self._part == "attention" else part)
            try:
                return function(*arguments, **options)
            finally:
                self.switch(before)

        setattr(owner, name, watched)


def measure(options: argparse.Namespace) -> None:
    import isoshard

    def rows():
        for name in CASES:
            workload = (WORKLOADS | UNTUNED)[name]
            with tempfile.TemporaryDirectory() as folder:
                job = json.loads(workload.write(Path(folder), options.chats).read_text())
                for layout in workload.layouts:
                    seconds = sum(isoshard.run(_time, layout, job, workload.warmup, device="cpu"), Counter())
                    shares = [f"{seconds[part] / seconds.total():.0%}" for part in (*PARTS, "the rest")]
                    yield [f"{name}, `{layout}`", *shares]

    table("shares", ["", *PARTS, "the rest"], rows())


def _time(mesh, job: dict, warmup: int) -> Counter:
    step = isoshard_step(mesh, job["model"], model_options(job))
    for documents in job["steps"][:warmup]:
        step(documents)
    clock = Clock()
    for part, paths in PARTS.items():
        for path in paths:
            clock.watch(part, path)
    for documents in job["steps"][warmup:]:
        step(documents)
    clock.switch("the rest")
    return clock.seconds
