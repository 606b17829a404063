"""The engine: one step of any network, under any objective and any layout."""

from collections.abc import Callable, Sequence
from itertools import accumulate, count

import torch
from torch import Tensor

from isoshard.data.documents import Document
from isoshard.engine.batches import Groups, Step, to_tokens
from isoshard.engine.pipeline import Gradients, Pipeline
from isoshard.engine.step_plan import plan_step
from isoshard.engine.teacher import Teacher
from isoshard.errors import InputError
from isoshard.kernels.gemm.matmul import exact_sums
from isoshard.kernels.precision import wide
from isoshard.kernels.random import key_of
from isoshard.model.hf.tokenizer import MaskTokens
from isoshard.model.network import Stage, Traits
from isoshard.objectives.distill import distillation
from isoshard.objectives.examples import to_example
from isoshard.objectives.interface import GroupLoss, MicroBatchLoss
from isoshard.options import ModelOptions
from isoshard.parallel.parallelism import Parallelism
from isoshard.parallel.tokens import Tokens
from isoshard.planning.search import default_micro_tokens

Batch = Sequence[Document] | Sequence[Sequence[Document]]
Loss = GroupLoss | Teacher | None


class Engine:
    """Every rank of the mesh makes the same calls with the same arguments, and gets the same results.

    ``step`` counts the calls of ``backward``. With the seed, it decides the next one's dropout and masking.
    ``targets`` is the number that the last call had. For a mixture of experts, ``backward`` also leaves its
    ``aux_loss``, if that is on, and ``expert_tokens`` by layer and expert.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        traits: Traits,
        parallelism: Parallelism,
        gradients: Gradients,
        options: ModelOptions,
        mask_tokens: MaskTokens | None = None,
    ) -> None:
        self.stages, self.traits, self.parallelism, self.options = stages, traits, parallelism, options
        self.mesh, self._gradients, self._mask_tokens = parallelism.mesh, gradients, mask_tokens
        self._pipeline = Pipeline(stages, parallelism, gradients)
        self.step = self.targets = 0
        self.end_tokens = set[int]()  # These ended the replies learnt so far. An export stops at them.
        self.aux_loss: float | None = None
        self.expert_tokens: list[list[int]] | None = None

    def backward(self, batch: Batch, loss: Loss = None, *, dropout: bool = True) -> float | None:
        """Take the gradient of a step's loss, in place of any earlier one, and return the loss.

        That is the targets' mean cross-entropy, or their mean divergence from a ``Teacher``, or the sum of a
        function ``loss`` over groups of documents. A step without targets has none. The gradient includes
        the balancing loss's, which is off when ``dropout`` is.
        """
        return self.start_backward(batch, loss, dropout=dropout)()

    def start_backward(
        self, batch: Batch, loss: Loss = None, *, dropout: bool = True
    ) -> Callable[[], float | None]:
        """Do ``backward`` without waiting for the device. Calling the result waits, and gives the loss."""
        groups, key = self._groups(batch, loss), key_of(self.options.seed, self.step) if dropout else None
        micro_batches = self._micro_batches(self._examples(groups, key), loss, key)
        self.step, self.aux_loss, self.expert_tokens = self.step + 1, None, None
        self.end_tokens.update(*(document.end_tokens for group in groups for document in group))
        self._gradients.clear_gradient(len(micro_batches))
        if not self.targets:
            return lambda: None
        with torch.enable_grad(), exact_sums():
            total = self._total(self._pipeline.train(micro_batches, _teacher(loss)))
        tallies = self._tallies(micro_batches)

        def read() -> float:
            if tallies is not None:
                table = tallies.cpu()
                self.aux_loss = table[:, 0].sum().item() if self.traits.has_balancing_loss else None
                self.expert_tokens = table[:, 1:].long().tolist()
            return total.item()

        return read

    def evaluate(self, batch: Batch, loss: Loss = None) -> float | None:
        """Return the loss that ``backward`` would, but without dropout and without a gradient."""
        total = self._forward(self._examples(self._groups(batch, loss), None), loss)
        return total.item() if self.targets else None

    def logprobs(self, documents: Batch) -> list[Tensor]:
        """Return the log-probabilities of each document's targets, without dropout and without a gradient.

        Groups of documents are computed in the micro-batches that ``backward`` would make of them.
        """
        if self.traits.labels:
            raise InputError("the model has a scoring head, so it has no log-probabilities; call scores()")
        return self._outputs(documents)

    def scores(self, documents: Sequence[Document]) -> list[Tensor]:
        """Return each document's ``[labels]`` scores, without dropout and without a gradient."""
        if not self.traits.labels:
            raise InputError("the model has no scoring head; give it labels=, or call logprobs()")
        return self._outputs(documents)

    def sum_once(self, x: Tensor) -> Tensor:
        """Sum over the ranks what their calls of a group's loss have left in ``x``, counting each group once.

        The last stage calls that loss on all of a replica's tensor and context ranks alike.
        """
        is_counted = self.mesh.tp.rank == self.mesh.context.rank == 0
        return self.mesh.world.sum(x if is_counted else torch.zeros_like(x)).wait()

    def _outputs(self, batch: Batch) -> list[Tensor]:
        """Return what a group's loss would be given for each document."""

        def keep(number: int, outputs: list[Tensor]) -> Tensor:
            for example, output in zip(groups[number], outputs, strict=True):
                found[starts[example.number] : starts[example.number + 1]] = output
            return found.new_zeros(())

        groups = self._examples(self._groups(batch, keep), None)
        sizes = [self.traits.labels or example.targets for group in groups.values() for example in group]
        starts = list(accumulate(sizes, initial=0))
        found = torch.zeros(sum(sizes), dtype=wide(self.parallelism.dtype), device=self.mesh.device)
        self._forward(groups, keep)
        return list(self.sum_once(found).split(sizes)) if sizes else []

    @torch.no_grad()
    def _forward(self, groups: Groups, loss: Loss) -> Tensor:
        with exact_sums():
            return self._total(
                self._pipeline.evaluate(self._micro_batches(groups, loss, None), _teacher(loss))
            )

    def _groups(self, batch: Batch, loss: Loss) -> list[Sequence[Document]]:
        groups = [[item] if isinstance(item, Document) else item for item in batch]
        if loss is None and self.traits.labels:
            raise InputError("a model with a scoring head has no loss of its own; give loss=")
        if not callable(loss) and any(len(group) != 1 for group in groups):
            raise InputError(
                "groups of documents need a loss; give loss= a function, or a flat list of documents"
            )
        if teacher := _teacher(loss):
            if teacher.student is not self:
                raise InputError("the teacher was made for another model; make a Teacher for this one")
            for (document,) in groups:
                teacher.require_fit(document)
        return groups

    def _examples(self, groups: Sequence[Sequence[Document]], step_key: int | None) -> Groups:
        numbers = count()
        examples = {
            index: [to_example(x, next(numbers), self.traits, self._mask_tokens, step_key) for x in group]
            for index, group in enumerate(groups)
        }
        self.targets = sum(example.targets for group in examples.values() for example in group)
        return examples

    def _micro_batches(self, groups: Groups, loss: Loss, step_key: int | None) -> list[Tokens]:
        objective, mesh, cost = _objective(loss, max(self.targets, 1)), self.mesh, self.traits.cost
        tokens = sum(len(example) for group in groups.values() for example in group)
        step = Step(objective, step_key, tokens, self.targets)
        # Under a mean over the targets, a document without targets matters only to the balancing loss.
        needs_all = callable(loss) or self.traits.has_balancing_loss
        useful = [item for item in groups.items() if needs_all or item[1][0].targets]
        costs = [sum(cost.document(len(x), x.targets) for x in group) for _, group in useful]
        replicas = mesh.layout.peers(mesh.rank, "ep", "fsdp", "dp")
        limit = self.options.micro_tokens or self._default_micro_tokens(step.tokens // len(replicas))
        plan = plan_step(costs, [sum(map(len, group)) for _, group in useful], len(replicas), limit)
        return [
            to_tokens(dict(useful[index] for index in indices), step, self.traits, self.parallelism)
            for indices in plan[replicas.index(mesh.rank)]
        ]

    def _default_micro_tokens(self, replica_tokens: int) -> int:
        most, stages = (
            default_micro_tokens(self.mesh.layout, self.mesh.device.type != "cpu"),
            self.mesh.pp.size,
        )
        # A pipeline idles unless it has several micro-batches for each of its ranks.
        return most if stages == 1 else min(most, max(most // 8, replica_tokens // (4 * stages)))

    def _total(self, losses: list[Tensor]) -> Tensor:
        """Sum the ranks' losses. A tensor axis's ranks all have its loss, so only the first counts."""
        counted = [loss.double() for loss in losses if self.mesh.tp.rank == 0]
        own = torch.stack([torch.zeros((), dtype=torch.float64, device=self.mesh.device), *counted]).sum()
        return self.mesh.world.sum(own).wait()

    def _tallies(self, micro_batches: list[Tokens]) -> Tensor | None:
        """Return a row for each expert layer, with its balancing loss and then its experts' tokens."""
        if not (routers := self.traits.routers):
            return None
        shape = len(routers), 1 + max(routing.experts for routing in routers.values())
        table = torch.zeros(shape, dtype=torch.float64, device=self.mesh.device)
        rows = dict(zip(routers, table, strict=True))
        for tokens in micro_batches:
            for prefix, tally in tokens.tallies.items():
                rows[prefix][: len(tally)] += tally
        return self.mesh.world.sum(table).wait()


def _teacher(loss: Loss) -> Teacher | None:
    return loss if isinstance(loss, Teacher) else None


def _objective(loss: Loss, targets: int) -> MicroBatchLoss:
    if isinstance(loss, Teacher):
        return distillation(targets)
    return (lambda x: x.sum_over_groups(loss)) if loss else lambda x: x.cross_entropy(1 / targets)
