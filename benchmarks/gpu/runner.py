"""Each trial has a process of its own, so that it starts with an empty GPU and its failure ends only it."""

import multiprocessing
import os
import re
import sys
import time
import traceback
from typing import NamedTuple

# Importing these takes longer than most trials, so it is done once, in a process that the trials fork from.
_PRELOADED = ["torch", "torch._dynamo", "transformers.modeling_utils"]
OUT_OF_MEMORY, OUT_OF_TIME = "out of memory", "out of time"


class Outcome(NamedTuple):
    results: list  # as far as the trial came
    failure: str | None


class Runner:
    def __init__(self, device: str, scale: str, only: str, seconds: float) -> None:
        self.device, self.scale, self._only = device, scale, only
        self._deadline = time.monotonic() + seconds
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or asking for a GPU would forbid a fork
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(_PRELOADED)
        probe = self.run(_describe, device)
        if probe.failure:  # some import may have started CUDA all the same
            self._context = multiprocessing.get_context("spawn")
            probe = self.run(_describe, device)
        if probe.failure:
            raise SystemExit(f"device {device} cannot be used; without a GPU, try --device cpu --scale tiny")
        self.description = probe.results[0]

    def wants(self, name: str) -> bool:
        return bool(re.search(self._only, name))

    def run(self, trial, *arguments) -> Outcome:
        """Collect what the generator ``trial(*arguments)`` yields."""
        if time.monotonic() > self._deadline:
            return Outcome([], OUT_OF_TIME)
        receiver, sender = self._context.Pipe(duplex=False)
        process = self._context.Process(target=_report, args=(sender, trial, arguments))
        process.start()
        sender.close()
        results = []
        try:
            while receiver.poll(max(0, self._deadline - time.monotonic())):
                is_over, value = receiver.recv()
                if is_over:
                    process.join(10)  # lets it end any compilers that it started
                    return Outcome(results, value)
                results.append(value)
            return Outcome(results, OUT_OF_TIME)
        except EOFError:
            return Outcome(results, "failed")
        finally:
            process.kill()
            process.join()


def _report(sender, trial, arguments) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is the tables'
    failure = None
    try:
        for result in trial(*arguments):
            sender.send((False, result))
    except Exception as error:
        failure = OUT_OF_MEMORY if OUT_OF_MEMORY in str(error) else "failed"
        if failure != OUT_OF_MEMORY:
            traceback.print_exc(limit=-3)
    sender.send((True, failure))


def _describe(device: str):
    import torch
    import transformers

    torch.zeros(1, device=device)
    name = torch.cuda.get_device_name() if device == "cuda" else device
    yield f"{name}, torch {torch.__version__}, transformers {transformers.__version__}"
