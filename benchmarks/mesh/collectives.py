"""Time one library's collectives on two ranks, in fp32. ``__main__.py`` starts it.

A size is that of the whole tensor. Every library is told the sizes; the peers also get their output
buffers made beforehand, while isoshard's calls allocate theirs.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

SIZES = (1 << 10, 1 << 16, 1 << 20, 1 << 24, 1 << 26)


def isoshard_calls(axis, whole, half, _out):
    from isoshard import collectives

    halves, wholes = [len(half)] * 2, [len(whole)] * 2
    return {
        "all_reduce": lambda: collectives.all_reduce(whole, axis),
        "all_gather": lambda: collectives.all_gather(half, axis, 0, sizes=halves),
        "reduce_scatter": lambda: collectives.reduce_scatter(whole, axis, 0),
        "all_to_all": lambda: collectives.all_to_all(whole, axis, 0, 0, sizes=wholes),
        "ring_shift": lambda: collectives.ring_shift(whole, axis, sizes=wholes),
    }


def gloo_calls(other, whole, half, out):
    def shift():
        for work in [dist.irecv(out, other), dist.isend(whole, other)]:
            work.wait()

    return {
        "all_reduce": lambda: dist.all_reduce(whole),
        "all_gather": lambda: dist.all_gather_single(out, half),
        "reduce_scatter": lambda: dist.reduce_scatter_single(half, whole),
        "all_to_all": lambda: dist.all_to_all_single(out, whole),
        "ring_shift": shift,
    }


def mpi_calls(world, whole, half, out):
    whole, half, out, other = whole.numpy(), half.numpy(), out.numpy(), 1 - world.rank
    return {
        "all_reduce": lambda: world.Allreduce(whole, out),
        "all_gather": lambda: world.Allgather(half, out),
        "reduce_scatter": lambda: world.Reduce_scatter_block(whole, half),
        "all_to_all": lambda: world.Alltoall(whole, out),
        "ring_shift": lambda: world.Sendrecv(whole, other, recvbuf=out, source=other),
    }


def deepspeed_calls(comm, whole, _half, _out):
    return {"all_reduce": lambda: comm.inference_all_reduce(whole)}


def measure(calls, context, rank: int, result: Path) -> None:
    """The mean and the median microseconds of back-to-back calls."""
    report = {}
    for size in SIZES:
        tensors = torch.zeros(size // 4), torch.zeros(size // 8), torch.zeros(size // 4)
        for name, call in calls(context, *tensors).items():
            repeats, times = max(10, min(500, (1 << 28) // size)), []
            for _ in range(repeats + repeats // 3):
                started = time.perf_counter()
                call()
                times.append((time.perf_counter() - started) * 1e6)
            times = sorted(times[-repeats:])
            report[f"{name} {size}"] = {"mean": sum(times) / repeats, "median": times[repeats // 2]}
    (result / f"{rank}.json").write_text(json.dumps(report))


def main(library: str, result: Path) -> None:
    if library == "isoshard":
        import isoshard

        isoshard.run(lambda mesh: measure(isoshard_calls, mesh.tp, mesh.rank, result), "tp=2", device="cpu")
    elif library == "MPICH":
        from mpi4py import MPI

        measure(mpi_calls, MPI.COMM_WORLD, MPI.COMM_WORLD.rank, result)
    elif library == "Gloo":
        dist.init_process_group("gloo")
        measure(gloo_calls, 1 - dist.get_rank(), dist.get_rank(), result)
        dist.destroy_process_group()
    else:
        import deepspeed

        deepspeed.init_distributed("gloo")
        measure(deepspeed_calls, deepspeed.comm, int(os.environ["RANK"]), result)
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
