"""Running a step's micro-batches through this rank's stages. Without ``pp`` there is one stage.

Every rank knows the shape of what it is to receive from the plan of the step, so shapes may change freely.
A teacher's stage runs just before its student's, and their activations travel in one message.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from isoshard.engine.teacher import Teacher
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
        mesh, self._features = parallelism.mesh, len(own_features(parallelism.tp, parallelism.hidden))
        self._axis, self._stages, self._state, self._recompute = mesh.pp, stages, state, parallelism.recompute
        self._activations, self._gradients = (_Lane(mesh, way, parallelism.dtype) for way in (1, -1))

    def train(self, batches: Sequence[Tokens], teacher: Teacher | None) -> list[Tensor]:
        """Leave the gradient in the state. The last stage returns its micro-batches' losses."""
        shape = self._axis.size, len(self._stages), len(batches)
        losses, waiting = [], {}
        free_slots = list(reversed(range(in_flight(self._axis.rank, *shape))))
        self._activations.lag = self._gradients.lag = in_flight(0, *shape)
        for is_forward, chunk, index in self._passes(batches, teacher, is_training=True):
            stage = self._stages[chunk]
            if is_forward:
                self._recompute.slot = free_slots.pop()
                x, out = self._forward(chunk, batches[index], teacher)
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

    def evaluate(self, batches: Sequence[Tokens], teacher: Teacher | None) -> list[Tensor]:
        losses = []
        self._activations.lag = _EVALUATED_AT_ONCE * len(self._stages)
        for start in range(0, len(batches), _EVALUATED_AT_ONCE):
            some = batches[start : start + _EVALUATED_AT_ONCE]
            for _, chunk, index in self._passes(some, teacher, is_training=False):
                losses += [self._forward(chunk, some[index], teacher)[1]] * self._stages[chunk].is_last
            self._activations.flush()
            self._axis.gather_integers([start])
        return losses

    def _passes(
        self, batches: Sequence[Tokens], teacher: Teacher | None, is_training: bool
    ) -> Iterator[Pass]:
        shape = self._axis.rank, self._axis.size, len(self._stages), len(batches), is_training
        for own, coming in zip(schedule(*shape), arrivals(*shape), strict=True):
            for is_forward, _, index in coming:
                features = self._features + (teacher.features if teacher and is_forward else 0)
                (self._activations if is_forward else self._gradients).expect(batches[index], features)
            yield own

    def _forward(self, chunk: int, tokens: Tokens, teacher: Teacher | None) -> tuple[Tensor | None, Tensor]:
        stage = self._stages[chunk]
        x, theirs = None if stage.is_first else self._activations.receive(), None
        if teacher:
            if x is not None:
                x, theirs = (part.contiguous() for part in x.tensor_split([self._features], dim=1))
            theirs, tokens = teacher.forward(chunk, theirs, tokens)
        out = stage(x if x is None else x.requires_grad_(), tokens)
        if not stage.is_last:
            self._activations.send(
                out.detach() if theirs is None else torch.cat([out.detach(), theirs], dim=1)
            )
        return x, out


class _Lane:
    """A lane leads from the rank ``step`` behind to the one ``step`` ahead, round the ``pp`` axis.

    Each link is a group of its own that carries one kind of message one way, so none can block another.
    A send is awaited ``lag`` sends later, by when the schedule has surely taken it.
    """

    def __init__(self, mesh: Mesh, step: int, dtype: torch.dtype) -> None:
        self._dtype, self._device, self.lag = dtype, mesh.device, 0
        self._sending: deque[Pending] = deque()
        self._coming: deque[Callable[[], Pending]] = deque()
        if mesh.pp.size > 1:
            ahead, behind = (mesh.pp.ranks[(mesh.pp.rank + way) % mesh.pp.size] for way in (step, -step))
            self._out, self._in = mesh.job.links(step, [(mesh.rank, ahead), (behind, mesh.rank)])

    def send(self, x: Tensor) -> None:
        self._sending.append(self._out.send(x, _other(self._out)))
        while len(self._sending) > self.lag:
            self._sending.popleft().wait()

    def expect(self, tokens: Tokens, features: int) -> None:
        """Begin to receive, unless that would block."""
        x = torch.empty(len(tokens.held), features, dtype=self._dtype, device=self._device)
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
