"""A Hugging Face model spread over a mesh: loading it, its step and its export."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from isoshard.data.documents import Document
from isoshard.engine.batches import Step, to_tokens
from isoshard.engine.export import export_sharded
from isoshard.engine.parallelism import choose_parallelism, stage_layers
from isoshard.engine.pipeline import Pipeline
from isoshard.engine.state.bucket import Bucket
from isoshard.engine.state.sharded import ShardedState
from isoshard.engine.step_plan import plan_step
from isoshard.errors import InputError, RunError
from isoshard.kernels.choice import PLAIN, TUNED
from isoshard.kernels.fusion import require_compiler
from isoshard.kernels.gemm.matmul import exact_sums
from isoshard.kernels.precision import PRECISIONS, wide
from isoshard.kernels.random import key_of
from isoshard.mesh.machine import has_bf16
from isoshard.mesh.mesh import Mesh
from isoshard.model.hf.export import write_adapter, write_model
from isoshard.model.hf.folder import ModelFolder
from isoshard.model.hf.whole import Global, WholeModel
from isoshard.model.initial import initial_values
from isoshard.model.transformer import Stage
from isoshard.objectives.examples import to_examples
from isoshard.options import ExportDtype, ModelOptions, one_of
from isoshard.parallel.tensor.interface import own_features
from isoshard.parallel.tensor.lora import Lora, is_adapter
from isoshard.parallel.tokens import Tokens
from isoshard.parallel.weights import Weight
from isoshard.planning.limits import require_layout
from isoshard.planning.search import default_micro_tokens

_DATA_AXES = ("ep", "fsdp", "dp")


class Model:
    """Every rank of the mesh makes the same calls with the same arguments, and gets the same results.

    ``step`` counts the calls of ``backward``. With the seed, it decides the next one's dropout and masking.
    ``targets`` is the number that the last ``backward`` or ``evaluate`` had. For a mixture of experts,
    ``backward`` also leaves its ``aux_loss``, if that is on, and ``expert_tokens`` by layer and expert.
    """

    def __init__(self, source: str | PathLike[str] | ModelFolder, mesh: Mesh, **options: Any) -> None:
        self.options = given = ModelOptions(**options)
        precision, interleave, seed = given.precision, given.interleave, given.seed
        self.folder = (
            source if isinstance(source, ModelFolder) else ModelFolder.open(source, given.init == "stored")
        )
        self.mesh, self._arch = mesh, self.folder.architecture
        require_layout(mesh.layout, self._arch, interleave)
        if precision == "auto":
            precision = "bf16" if all(mesh.job.gather_objects(has_bf16(mesh.device))) else "fp32"
        self.precision, self._micro_tokens, self._seed = precision, given.micro_tokens, seed
        self.lora = Lora.of(given.lora_rank, given.lora_alpha)
        kernels = TUNED if given.kernels == "tuned" else PLAIN
        if kernels != PLAIN:
            require_compiler(mesh.device)
        self.step = self.targets = 0
        self.end_tokens = set[int]()  # Those that ended the replies learnt so far. An export stops at them.
        self.aux_loss: float | None = None
        self.expert_tokens: list[list[int]] | None = None

        self.parallelism, self._token_split = choose_parallelism(
            mesh,
            given.sequence_parallel,
            given.recompute_mode,
            given.offload,
            self.lora,
            precision == "fp8",
            kernels,
        )
        placed = stage_layers(self._arch, mesh.pp.size, interleave if mesh.pp.size > 1 else 1)
        stages = [self._make_stage(layers) for layers in placed[mesh.pp.rank :: mesh.pp.size]]
        self.module = nn.ModuleList(stages)
        weights = [module for module in self.module.modules() if isinstance(module, Weight)]
        for weight in weights:
            weight.is_frozen = self.lora is not None and not any(map(is_adapter, weight.shapes))
        is_sharded = given.shard_weights or mesh.fsdp.size > 1
        units = [stage.units() for stage in stages]
        self.state = ShardedState(units, mesh, PRECISIONS[precision], is_sharded, given.offload_optimizer)
        self.folder.require_tensors(
            {name: x for name, x in self.state.shapes.items() if not is_adapter(name)}
        )
        like = torch.empty(0, dtype=wide(self.state.dtype), device=mesh.device)
        tensors = {
            name: Global(
                shape,
                like.dtype if is_adapter(name) else self.folder.dtype_of(name),
                self.state.frozen.get(name),
            )
            for name, shape in self.state.shapes.items()
        }
        masters = partial(self.state.whole, share_of=lambda bucket: bucket.master)
        self.whole = WholeModel(self.folder, tensors, masters, like, seed, self.lora)
        self.load_weights(self.folder)
        features = len(own_features(self.parallelism.tp, self._arch.hidden))
        self._pipeline = Pipeline(mesh, stages, self.state, self.parallelism.recompute, features)

    def backward(self, documents: Sequence[Document]) -> float | None:
        """Take the gradient of a step's mean loss, in place of any earlier one, and return the loss.

        A step without targets has neither. The gradient includes the balancing loss's.
        """
        return self.start_backward(documents)()

    def start_backward(self, documents: Sequence[Document]) -> Callable[[], float | None]:
        """``backward``, without waiting for the device. Calling the result waits, and gives the loss."""
        batches = self._micro_batches(documents, key_of(self._seed, self.step))
        self.step, self.aux_loss, self.expert_tokens = self.step + 1, None, None
        self.end_tokens.update(*(document.end_tokens for document in documents))
        self.state.clear_gradient(len(batches))
        if not self.targets:
            return lambda: None
        with torch.enable_grad(), exact_sums():
            loss = self._total(self._pipeline.train(batches, 1 / self.targets))
        tallies = self._tallies(batches)

        def read() -> float:
            if tallies is not None:
                table = tallies.cpu()
                self.aux_loss = table[:, 0].sum().item() if self._arch.has_balancing_loss else None
                self.expert_tokens = table[:, 1:].long().tolist()
            return loss.item()

        return read

    @torch.no_grad()
    def evaluate(self, documents: Sequence[Document]) -> float | None:
        """The mean loss over the documents' targets, without dropout, or None if there is none."""
        with exact_sums():
            total = self._total(self._pipeline.evaluate(self._micro_batches(documents, None))).item()
        return total / self.targets if self.targets else None

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each whole weight in turn, under its Hugging Face name, with any adapter merged in."""
        return ((name, self.whole.tensor(name)) for name in self.whole.names())

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        """The gradients that ``backward`` took: as ``weights``, or under LoRA the adapters' alone."""
        if not self.state.has_gradient:
            raise RunError("there are no gradients: they last from backward() until the optimizer's step")
        names = (name for name in self.state.shapes if name not in self.state.frozen)
        wholes = ((name, self.state.whole(name, Bucket.gradient)) for name in names)
        return ((name, self.folder.oriented(name, whole).contiguous()) for name, whole in wholes)

    def export(
        self, out: str | PathLike[str], *, dtype: ExportDtype = "source", replace: bool = False
    ) -> None:
        """Write a Hugging Face folder, by default in the dtypes that the weights came in.

        ``out`` must be new or empty, unless it is to ``replace`` an earlier export.
        """
        one_of(ExportDtype).check("dtype", dtype)
        write = partial(write_model, step=self.step, dtype=dtype, end_tokens=self.end_tokens)
        export_sharded(self.state, self.whole, self.whole.names(), write, out, replace)

    def export_adapter(self, out: str | PathLike[str], *, replace: bool = False) -> None:
        """As ``export``, for the LoRA adapters alone, as a folder that PEFT loads."""
        if self.lora is None:
            raise InputError("the model has no adapters; give it a lora_rank")
        write = partial(write_adapter, step=self.step)
        export_sharded(self.state, self.whole, self.whole.names(adapters=True), write, out, replace)

    def load_weights(self, source: ModelFolder) -> None:
        """Replace every weight, trained or frozen, with that of ``source``. Adapters start afresh."""
        self.state.update(partial(self._fill, source), self.state.buckets)

    def _make_stage(self, layers: range) -> Stage:
        return Stage(self._arch, self.parallelism, layers)

    def _fill(self, source: ModelFolder, bucket: Bucket) -> None:
        for piece in bucket.pieces():
            tensor = piece.name, piece.weight.fill, self.state.shapes[piece.name]
            initial_values(piece.within(bucket.master), source, self._seed, *tensor, piece.region)
        bucket.round()

    def _micro_batches(self, documents: Sequence[Document], step_key: int | None) -> list[Tokens]:
        examples = to_examples(documents, self.folder, step_key)
        mesh = self.mesh
        self.targets = sum(example.targets for example in examples)
        step = Step(step_key, sum(map(len, examples)))
        replicas = mesh.layout.peers(mesh.rank, *_DATA_AXES)
        micro_tokens = self._micro_tokens or _default_micro_tokens(mesh, step.tokens // len(replicas))
        batches = plan_step(examples, self._arch, len(replicas), micro_tokens)[replicas.index(mesh.rank)]
        return [to_tokens(batch, self._arch, self._token_split, step, mesh.device) for batch in batches]

    def _total(self, losses: list[Tensor]) -> Tensor:
        """A tensor axis's ranks all have its loss, so only the first counts."""
        counted = [loss.double() for loss in losses if self.mesh.tp.rank == 0]
        own = torch.stack([torch.zeros((), dtype=torch.float64, device=self.mesh.device), *counted]).sum()
        return self.mesh.world.sum(own).wait()

    def _tallies(self, batches: list[Tokens]) -> Tensor | None:
        """For each expert layer, its balancing loss and then its experts' tokens."""
        if (mixture := self._arch.mixture) is None:
            return None
        names = self._arch.names
        rows = {f"{names.layer}.{layer}.{names.router}": row for row, layer in enumerate(mixture.layers)}
        table = torch.zeros(
            len(rows), 1 + mixture.routing.experts, dtype=torch.float64, device=self.mesh.device
        )
        for tokens in batches:
            for name, tally in tokens.tallies.items():
                table[rows[name]] += tally
        return self.mesh.world.sum(table).wait()


def _default_micro_tokens(mesh: Mesh, replica_tokens: int) -> int:
    most = default_micro_tokens(mesh.layout, mesh.device.type != "cpu")
    # A pipeline idles unless it has several micro-batches for each of its ranks.
    return most if mesh.pp.size == 1 else min(most, max(most // 8, replica_tokens // (4 * mesh.pp.size)))
