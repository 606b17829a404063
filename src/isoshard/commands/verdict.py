"""Comparing two steps, gradient by gradient, against the rounding to be expected."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isoshard.errors import InputError
from isoshard.mesh.launch.run import run
from isoshard.mesh.layout import Layout
from isoshard.mesh.machine import choose_device
from isoshard.mesh.mesh import Mesh

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.02}

_SHOWN = 5

Outcome = tuple[float, Mapping[str, Tensor]]  # a loss, and every gradient


class Difference(NamedTuple):
    """Both are relative to the size of the expected value."""

    name: str
    error: float
    allowed: float


@dataclass(frozen=True)
class Verdict:
    """The pairs hold what was found and what was expected. ``differences`` has the worst first."""

    title: str
    losses: tuple[float, float]
    norms: tuple[float, float]
    differences: list[Difference]

    @property
    def passed(self) -> bool:
        return all(error <= allowed for _, error, allowed in self.differences)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        faults = sum(not error <= allowed for _, error, allowed in self.differences)
        lines = [
            f"{self.title}: "
            + (f"DIFFERENT in {faults} of {len(self.differences)}" if faults else "the same"),
            f"  loss           {self.losses[0]:.9g} and {self.losses[1]:.9g}",
            f"  gradient norm  {self.norms[0]:.9g} and {self.norms[1]:.9g}",
            "  error    allowed",
            *(f"  {error:.1e}  {allowed:.1e}  {name}" for name, error, allowed in self.differences[:_SHOWN]),
        ]
        return "\n".join(lines)


def verify(
    step: Callable[..., tuple[Any, Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]]],
    layout: str,
    /,
    *args: Any,
    device: str | None = None,
    tolerance: float | None = None,
) -> Verdict:
    """Run ``step(mesh, *args)`` on ``layout`` and on one device, and compare every rank's with that one's.

    ``step`` returns the loss and the whole gradients by name. The default ``tolerance`` goes by their dtype.
    """

    def on_rank(mesh: Mesh, *args: Any) -> Outcome:
        loss, gradients = step(mesh, *args)
        return float(torch.as_tensor(loss, dtype=torch.float64).detach()), {
            name: gradient.detach().cpu()
            for name, gradient in dict(gradients).items()
            if gradient is not None
        }

    outcomes = run(on_rank, layout, *args, device=device)
    expected = on_rank(lone_mesh(device), *args)
    if not expected[1]:
        raise InputError("the step returned no gradient, so there is nothing to compare")
    allowed = tolerance or max(TOLERANCES[gradient.dtype] for gradient in expected[1].values())
    verdicts = [
        compare(
            f"rank {rank} of {Layout.parse(layout)} against one device", outcome, expected, lambda _: allowed
        )
        for rank, outcome in enumerate(outcomes)
    ]
    return max(verdicts, key=lambda verdict: _excess(verdict.differences[0]))


def lone_mesh(device: str | None) -> Mesh:
    return Mesh.alone(torch.device(choose_device(device)))


def compare(title: str, actual: Outcome, expected: Outcome, allowed: Callable[[str], float]) -> Verdict:
    differences = [Difference(name, error, allowed(name)) for name, error in errors(actual, expected).items()]
    norms = [math.hypot(*map(_norm, gradients.values())) for _, gradients in (actual, expected)]
    return Verdict(
        title, (actual[0], expected[0]), (norms[0], norms[1]), sorted(differences, key=_excess, reverse=True)
    )


def errors(actual: Outcome, expected: Outcome) -> dict[str, float]:
    """Sizes count from a floor, since what should be 0, as a key's bias's gradient is, has only noise."""
    sizes = {name: _norm(gradient) for name, gradient in expected[1].items()}
    floor, found = max(1e-3 * max(sizes.values()), 1e-300), {}
    for name in sorted(sizes.keys() | actual[1].keys()):
        own, other = actual[1].get(name), expected[1].get(name)
        if own is None or other is None or own.shape != other.shape:
            found[name] = math.inf
        else:
            found[name] = _norm(own - other) / max(sizes[name], floor)
    return found | {"loss": abs(actual[0] - expected[0]) / max(abs(expected[0]), floor)}


def _norm(x: Tensor) -> float:
    return math.hypot(
        *(torch.linalg.vector_norm(part, dtype=torch.float64).item() for part in x.flatten().split(1 << 22))
    )


def _excess(difference: Difference) -> float:
    return math.inf if math.isnan(difference.error) else difference.error / difference.allowed
