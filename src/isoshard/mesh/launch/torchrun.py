"""This tells whether torchrun started the process. It imports no PyTorch, so it works before that loads."""

import os
import threading
import time
from functools import cache


def launched_ranks() -> int | None:
    """Return the size of the job that this process was started in, or None if it stands alone."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


def has_agent_store() -> bool:
    """Return whether torchrun hosts the job's store. Otherwise rank 0 must."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


@cache
def end_with_torchrun() -> None:
    """End this process when torchrun ends, since its ranks would otherwise outlive it."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_watch, args=(os.getppid(),), daemon=True).start()


def _watch(launcher: int) -> None:
    while os.getppid() == launcher:
        time.sleep(0.5)
    os._exit(1)
