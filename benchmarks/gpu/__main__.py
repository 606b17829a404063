"""Time isoshard on one GPU, beside Transformers and the targets, and print Markdown tables.

python -m benchmarks.gpu                              E, F, I and memory
python -m benchmarks.gpu all
python -m benchmarks.gpu G H --scale full --minutes 60
python -m benchmarks.gpu memory --device meta         counts a GPU's memory, without one
python -m benchmarks.gpu all --device cpu --scale tiny
"""

import argparse
import sys
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "src"))  # for a machine where nothing can be installed

from benchmarks.gpu import longest, memory, ring, training
from benchmarks.gpu.runner import Runner

DEFAULT = ["E", "F", "I", "memory"]


def main() -> None:
    parts = {name: partial(training.compare, name) for name in training.PARTS}
    parts |= {"H": longest.compare, "I": ring.compare, "memory": memory.compare}
    everything = [*DEFAULT, *(name for name in sorted(parts) if name not in DEFAULT)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=DEFAULT, help=f"all, or any of {', '.join(everything)}")
    parser.add_argument("--device", choices=("cuda", "cpu", "meta"), default="cuda")
    parser.add_argument(
        "--scale",
        choices=("tiny", "quick", "full"),
        default="quick",
        help="quick shortens E, F and H, as their tables say; tiny only shows that the code runs",
    )
    parser.add_argument("--only", default="", help="a regular expression that picks contenders")
    parser.add_argument("--minutes", type=float, default=8.5, help='after which the rest is "out of time"')
    options = parser.parse_args()
    if unknown := set(options.parts) - {"all", *everything}:
        parser.error(f"{', '.join(unknown)} is not among {', '.join(everything)}")
    if options.device == "meta" and options.parts != ["memory"]:
        parser.error("--device meta computes nothing, so it serves only the part memory")
    if options.device == "cpu" and options.scale != "tiny":
        parser.error("--device cpu needs --scale tiny")
    runner = Runner(options.device, options.scale, options.only, 60 * options.minutes)
    print(runner.description + ", shrunk until the figures mean nothing" * (options.scale == "tiny"))
    for part in everything if "all" in options.parts else options.parts:
        started = time.monotonic()
        parts[part](runner)
        print(f"\n{part} took {time.monotonic() - started:.0f} s.", flush=True)


if __name__ == "__main__":
    main()
