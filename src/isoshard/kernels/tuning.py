"""The switch between plain and tuned kernels, and fusing a function by ``torch.compile``.

Like PyTorch's own backend flags it holds for the whole process, since a GPU's backward has its own thread.
"""

import os
import shutil
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib.util import find_spec
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from isoshard.errors import InputError

_Function = TypeVar("_Function", bound=Callable[..., Any])

_is_tuned = False


def is_tuned() -> bool:
    return _is_tuned


@contextmanager
def tuned(is_on: bool) -> Iterator[None]:
    global _is_tuned
    before, _is_tuned = _is_tuned, is_on
    try:
        yield
    finally:
        _is_tuned = before


def require_compiler(device: torch.device) -> None:
    if device.type == "cuda" and find_spec("triton") is None:
        raise InputError("tuned kernels need Triton on a GPU; install it, or use the plain ones")
    # On a GPU, Triton builds its launchers with it.
    compiler = os.environ.get("CC", "gcc") if device.type == "cuda" else os.environ.get("CXX", "g++")
    if shutil.which(compiler) is None:
        raise InputError(f"tuned kernels need {compiler}; install it, or use the plain ones")


def fusible(function: _Function) -> _Function:
    """For a function outside autograd whose first argument is a tensor of rows. Tuned, it is compiled.

    Dimension 0 of every tensor is left open, so a new number of tokens compiles nothing. Each other
    shape and each value that is not a tensor gets a compiled copy of its own.
    """
    copies: dict[Hashable, Callable[..., Any]] = {}

    @wraps(function)
    def call(*args: Any) -> Any:
        # PyTorch would compile again for no row and for one.
        if not _is_tuned or torch.compiler.is_compiling() or len(args[0]) < 2:
            return function(*args)
        key = tuple((x.dtype, x.shape[1:], x.stride()) if isinstance(x, Tensor) else x for x in args)
        if key not in copies:
            # PyTorch keeps only a few compilations for one code object.
            copy = FunctionType(function.__code__.replace(), function.__globals__)
            # Not with fullgraph, under which a signal's handler that runs meanwhile would raise.
            copies[key] = torch.compile(copy, dynamic=False)
        with torch.no_grad():
            return copies[key](*map(_with_open_rows, args))

    return cast(_Function, call)


def _with_open_rows(x: Any) -> Any:
    if isinstance(x, Tensor) and (x := x.detach()).dim():
        torch._dynamo.maybe_mark_dynamic(x, 0)
    return x
