"""Running a step's micro-batches through this rank's stages. Without ``pp`` there is one stage.

Every rank knows the shape of what it is to receive from the plan of the step, so shapes may change freely.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from isoshard.mesh.axis import Axis, Pending
from isoshard.mesh.mesh import Mesh
from isoshard.model.network import Stage
from isoshard.parallel.parallelism import Parallelism
from isoshard.parallel.pipeline.schedule import Pass, arrivals, in_flight, schedule
from isoshard.parallel.tensor.interface import own_features
from isoshard.parallel.tokens import Tokens

_EVALUATED_AT_ONCE = 32  # The first stage runs at most this many micro-batches ahead.


class Gradients(Protocol):
    """This is where a network's weights take their gradients."""

    def clear_gradient(self, micro_batches: int) -> None: ...

    def backward_pass(self, is_last: bool) -> AbstractContextManager[None]:
        """Wrap a stage's backward for one micro-batch."""

    def finish_gradient(self) -> None:
        """Sum the step's gradient over the ranks."""


class Pipeline:
    def __init__(self, stages: Sequence[Stage], parallelism: Parallelism, state: Gradients) -> None:
        mesh, features = parallelism.mesh, len(own_features(parallelism.tp, parallelism.hidden))
        self._axis, self._stages, self._state, self._recompute = mesh.pp, stages, state, parallelism.recompute
        self._activations, self._gradients = (
            _Lane(mesh, way, features, parallelism.dtype) for way in (1, -1)
        )

    def train(self, batches: Sequence[Tokens]) -> list[Tensor]:
        """Leave the gradient in the state. The last stage returns its micro-batches' losses."""
        shape = self._axis.size, len(self._stages), len(batches)
        losses, waiting = [], {}
        free_slots = list(reversed(range(in_flight(self._axis.rank, *shape))))
        self._activations.lag = self._gradients.lag = in_flight(0, *shape)
        for is_forward, chunk, index in self._passes(batches, is_training=True):
            stage, tokens = self._stages[chunk], batches[index]
            if is_forward:
                self._recompute.slot = free_slots.pop()
                x, out = self._forward(stage, tokens)
                waiting[chunk, index] = x, out, self._recompute.slot
                losses += [out.detach()] * stage.is_last
                continue
            x, out, slot = waiting.pop((chunk, index))
            with self._state.backward_pass(is_last=index == len(batches) - 1):
                out.backward(None if stage.is_last else self._gradients.receive())
            free_slots.append(slot)
            if x is not None:
                assert x.grad is not None
                self._gradients.send(x.grad)
        self._activations.flush()
        self._gradients.flush()
        self._state.finish_gradient()
        return losses

    def evaluate(self, batches: Sequence[Tokens]) -> list[Tensor]:
        losses = []
        self._activations.lag = _EVALUATED_AT_ONCE * len(self._stages)
        for start in range(0, len(batches), _EVALUATED_AT_ONCE):
            some = batches[start : start + _EVALUATED_AT_ONCE]
            for _, chunk, index in self._passes(some, is_training=False):
                stage = self._stages[chunk]
                losses += [self._forward(stage, some[index])[1]] * stage.is_last
            self._activations.flush()
            self._axis.gather_integers([start])
        return losses

    def _passes(self, batches: Sequence[Tokens], is_training: bool) -> Iterator[Pass]:
        shape = self._axis.rank, self._axis.size, len(self._stages), len(batches), is_training
        for own, coming in zip(schedule(*shape), arrivals(*shape), strict=True):
            for is_forward, _, index in coming:
                (self._activations if is_forward else self._gradients).expect(batches[index])
            yield own

    def _forward(self, stage: Stage, tokens: Tokens) -> tuple[Tensor | None, Tensor]:
        x = None if stage.is_first else self._activations.receive().requires_grad_()
        out = stage(x, tokens)
        if not stage.is_last:
            self._activations.send(out.detach())
        return x, out


class _Lane:
    """A lane leads from the rank ``step`` behind to the one ``step`` ahead, round the ``pp`` axis.

    Each link is a group of its own that carries one kind of message one way, so none can block another.
    A send is awaited ``lag`` sends later, by when the schedule has surely taken it.
    """

    def __init__(self, mesh: Mesh, step: int, features: int, dtype: torch.dtype) -> None:
        self._features, self._dtype, self._device, self.lag = features, dtype, mesh.device, 0
        self._sending: deque[Pending] = deque()
        self._coming: deque[Callable[[], Pending]] = deque()
        if mesh.pp.size > 1:
            ahead, behind = (mesh.pp.ranks[(mesh.pp.rank + way) % mesh.pp.size] for way in (step, -step))
            self._out, self._in = mesh.job.links(step, [(mesh.rank, ahead), (behind, mesh.rank)])

    def send(self, x: Tensor) -> None:
        self._sending.append(self._out.send(x, _other(self._out)))
        while len(self._sending) > self.lag:
            self._sending.popleft().wait()

    def expect(self, tokens: Tokens) -> None:
        """Begin to receive, unless that would block."""
        x = torch.empty(len(tokens.held), self._features, dtype=self._dtype, device=self._device)
        self._coming.append(cache(lambda: self._in.receive(x, _other(self._in))))
        if self._in.transport is not None and self._in.transport.overlaps:
            self._coming[-1]()

    def receive(self) -> Tensor:
        return self._coming.popleft()().wait()

    def flush(self) -> None:
        while self._sending:
            self._sending.popleft().wait()


def _other(link: Axis) -> int:
    return 1 - link.rank
