"""H: the longest document that trains for two steps."""

from benchmarks.gpu.runner import OUT_OF_MEMORY
from benchmarks.gpu.shapes import QWEN_15B, shape_at, tokens_at
from benchmarks.gpu.training import CHECKPOINTED, OURS, PEER, train
from benchmarks.harness import table
from isoshard.planning.hardware import host_memory

LADDER = tuple(1024 * rung for rung in (16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160))
TARGET, LOWER, HIGHER = 10, (7, 5, 3, 1), (15, 20, 30)  # times the best peer's length
WINDOW = 1024


def compare(runner) -> None:
    title = "H: Qwen2.5-1.5B's shape, the longest document that trains for two steps"
    if runner.scale != "full":
        title += (
            f". isoshard stops at the target, and attends within {tokens_at(runner.scale, WINDOW):,} tokens, "
            "which keeps the same tensors in far less time (--scale full does neither)"
        )
    table(title, ["", "tokens", "outcome", "peak GiB", "x best peer", "target"], _rows(runner))


def _rows(runner):
    shape, best = shape_at(runner.scale, QWEN_15B), 0
    ladder = [tokens_at(runner.scale, rung) for rung in LADDER[: 2 if runner.scale == "tiny" else None]]
    for contender in filter(runner.wants, CHECKPOINTED):
        # After the first, every step is a second one: the optimizer's state is there.
        rungs = [rung for rung in ladder if rung >= best]
        steps = [[rung] for rung in (rungs[0], *rungs)]
        results, failure = runner.run(train, contender, shape, steps, {}, runner.device)
        name = contender.replace(PEER, "Transformers")
        if len(results) > 1:
            best = rungs[len(results) - 2]
            yield [name, f"{best:,}", "trains", f"{results[-1].peak_gib:.1f}", "", ""]
        if failure:
            yield [name, f"{steps[len(results)][0]:,}", failure, "", "", ""]
    if runner.scale != "full":
        window = tokens_at(runner.scale, WINDOW)
        shape = shape | {"use_sliding_window": True, "max_window_layers": 0, "sliding_window": window}
    for contender in filter(runner.wants, (f"{OURS}, offload", f"{OURS}, tuned, offload")):
        yield from _own_rows(runner, contender, shape, best or ladder[0], best)


def _own_rows(runner, contender: str, shape: dict, unit: int, best: int):
    """From the target, up while it trains or down until it does."""
    options, multiple = {"recompute": "full"}, TARGET
    while multiple:
        length = multiple * unit
        # Pinned memory comes in powers of two, and a host that runs out may lose more than this process.
        saved = 2 * length * shape["hidden_size"] * shape["num_hidden_layers"]
        if 1 << (saved - 1).bit_length() > 0.8 * host_memory():
            results, failure = [], f"not tried: the host would be {OUT_OF_MEMORY}"
        else:
            results, failure = runner.run(train, contender, shape, [[length]] * 2, options, runner.device)
        figures = ["", ""] if failure else [f"{results[-1].peak_gib:.1f}", f"{multiple}" if best else ""]
        yield [contender, f"{length:,}", failure or "trains", *figures, f"{TARGET}"]
        if failure is None and multiple >= TARGET and runner.scale == "full":
            multiple = next((higher for higher in HIGHER if higher > multiple), None)
        elif failure and OUT_OF_MEMORY in failure and multiple <= TARGET:
            multiple = next((lower for lower in LOWER if lower < multiple), None)
        else:
            return
