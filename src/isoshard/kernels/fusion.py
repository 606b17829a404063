"""``torch.compile`` fuses a function of rows into one kernel."""

import os
import shutil
from collections.abc import Callable, Hashable
from functools import cache
from importlib.util import find_spec
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from isoshard.errors import InputError
from isoshard.torch_private import mark_dynamic

_Function = TypeVar("_Function", bound=Callable[..., Any])


def require_compiler(device: torch.device) -> None:
    if device.type == "cuda" and find_spec("triton") is None:
        raise InputError("tuned kernels need Triton on a GPU; install it, or use the plain ones")
    # On a GPU, Triton builds its launchers with it.
    compiler = os.environ.get("CC", "gcc") if device.type == "cuda" else os.environ.get("CXX", "g++")
    if shutil.which(compiler) is None:
        raise InputError(f"tuned kernels need {compiler}; install it, or use the plain ones")


def fused_if(is_fused: bool, function: _Function) -> _Function:
    """Return ``function``, compiled if ``is_fused``. It runs outside autograd, and takes its rows first."""
    return cast(_Function, _compiled(function)) if is_fused else function


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile ``function`` at its first call.

    Dimension 0 of every tensor is left open, so a new number of tokens compiles nothing. Each other
    shape and each value that is not a tensor gets a compiled copy of its own.
    """
    copies: dict[Hashable, Callable[..., Any]] = {}

    def call(*args: Any) -> Any:
        # PyTorch would compile again for no row and for one.
        if torch.compiler.is_compiling() or len(args[0]) < 2:
            return function(*args)
        key = tuple((x.dtype, x.shape[1:], x.stride()) if isinstance(x, Tensor) else x for x in args)
        if key not in copies:
            # PyTorch keeps only a few compilations for one code object.
            copy = FunctionType(function.__code__.replace(), function.__globals__)
            # Not with fullgraph, under which a signal's handler that runs meanwhile would raise.
            copies[key] = torch.compile(copy, dynamic=False)
        with torch.no_grad():
            return copies[key](*map(_with_open_rows, args))

    return call


def _with_open_rows(x: Any) -> Any:
    if isinstance(x, Tensor) and (x := x.detach()).dim():
        mark_dynamic(x, 0)
    return x
