"""Ending with torchrun, whose ranks would otherwise outlive it. It can start before PyTorch loads."""

import os
import threading
import time
from functools import cache


@cache
def end_with_torchrun() -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_watch, args=(os.getppid(),), daemon=True).start()


def _watch(launcher: int) -> None:
    while os.getppid() == launcher:
        time.sleep(0.5)
    os._exit(1)
