"""``Model``: the engine's way in for a Hugging Face model, with its loading and its export."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from isoshard.data.cache import template_end_tokens
from isoshard.data.documents import Dataset
from isoshard.engine.engine import Engine
from isoshard.engine.export import export_sharded
from isoshard.engine.state.bucket import Bucket
from isoshard.engine.state.sharded import ShardedState
from isoshard.errors import InputError, RunError
from isoshard.kernels.precision import wide
from isoshard.mesh.machine import has_bf16
from isoshard.mesh.mesh import Mesh
from isoshard.model.architecture import BlockStage
from isoshard.model.hf.end_tokens import unlearnt
from isoshard.model.hf.export import write_adapter, write_model
from isoshard.model.hf.folder import ModelFolder
from isoshard.model.hf.source import WeightSource
from isoshard.model.hf.tokenizer import MaskTokens
from isoshard.model.hf.whole import Global, WholeModel
from isoshard.model.initial import initial_values
from isoshard.model.network import Stage, Traits
from isoshard.options import ExportDtype, ModelOptions, one_of
from isoshard.parallel.parallelism import Parallelism
from isoshard.parallel.tensor.lora import is_adapter
from isoshard.planning.limits import require_layout
from isoshard.planning.placement import DataSummary, stage_layers

_USUAL_LENGTH = 2048  # Layers are placed for documents of this length, unless the data is given.


class Model(Engine):
    """It holds this rank's shard of a model's weights. The ``options`` are those of ``ModelOptions``.

    Given the ``data`` that it will train on, it places a pipeline's layers for that. Under LoRA it
    also trains the rows of any end token that it has never learnt: the data's, or else its template's.
    With ``labels``, a number or names, it has a scoring head in place of the language model's.
    """

    def __init__(
        self,
        source: str | PathLike[str] | ModelFolder,
        mesh: Mesh,
        *,
        data: Dataset | DataSummary | None = None,
        chat_template: str | PathLike[str] | None = None,
        labels: int | Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        given = resolved(ModelOptions(**options), mesh)
        self.folder = (
            source if isinstance(source, ModelFolder) else ModelFolder.open(source, given.init == "stored")
        )
        self.folder = self.folder.with_chat_template(chat_template)
        if isinstance(labels, int):
            known = self.folder.label_names
            labels = known if known and len(known) == labels else [f"LABEL_{n}" for n in range(labels)]
        if labels is not None:
            self.folder = self.folder.with_scoring_head(labels)
        arch = self.folder.architecture
        require_layout(mesh.layout, arch, given.interleave)
        if isinstance(data, Dataset):
            data = DataSummary.of(data, arch)
        self.data = data or DataSummary.of_text(min(_USUAL_LENGTH, arch.max_positions), arch)
        trained_tokens: tuple[int, ...] = ()
        if given.lora_rank and mesh.rank == 0:
            trained_tokens = unlearnt(
                self.folder, data.end_tokens if data else template_end_tokens(self.folder)
            )
        trained_tokens = mesh.job.gather_objects(trained_tokens)[0]
        parallelism = Parallelism(mesh, given, arch.hidden, trained_tokens, arch.head_modules)
        placement = stage_layers(arch, self.data, mesh.pp.size, given.interleave)
        stages = [BlockStage(arch, parallelism, x) for x in placement[mesh.pp.rank :: mesh.pp.size]]
        self._start(stages, arch.traits, parallelism, given, self.folder, self.folder.mask_tokens)

    def _start(
        self,
        stages: Sequence[Stage],
        traits: Traits,
        parallelism: Parallelism,
        options: ModelOptions,
        source: WeightSource,
        mask_tokens: MaskTokens | None = None,
    ) -> None:
        self.precision, self.lora = options.precision, parallelism.lora
        self.state = state = ShardedState(stages, parallelism, options.offload_optimizer)
        super().__init__(stages, traits, parallelism, state, options, mask_tokens)
        source.require_tensors({name: shape for name, shape in state.shapes.items() if not is_adapter(name)})
        like = torch.empty(0, dtype=wide(state.dtype), device=self.mesh.device)
        tensors = {
            name: Global(
                shape, like.dtype if is_adapter(name) else source.dtype_of(name), state.frozen.get(name)
            )
            for name, shape in state.shapes.items()
        }
        masters = partial(state.whole, share_of=lambda bucket: bucket.master)
        self.whole = WholeModel(source, tensors, masters, like, options.seed, self.lora)
        self.load_weights(source)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each whole weight in turn, under its Hugging Face name, with any adapter merged in."""
        return ((name, self.whole.tensor(name)) for name in self.whole.names())

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the gradients that ``backward`` took as ``weights`` does. Frozen weights have none."""
        if not self.state.has_gradient:
            raise RunError("there are no gradients: they last from backward() until the optimizer's step")
        names = (name for name in self.state.shapes if name not in self.state.frozen)
        wholes = ((name, self.state.whole(name, Bucket.gradient)) for name in names)
        return ((name, self.whole.source.oriented(name, whole).contiguous()) for name, whole in wholes)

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
        """Write the LoRA adapters alone, as a folder that PEFT loads."""
        if self.lora is None:
            raise InputError("the model has no adapters; give it a lora_rank")
        write = partial(write_adapter, step=self.step)
        export_sharded(self.state, self.whole, self.whole.names(adapters=True), write, out, replace)

    def load_weights(self, source: WeightSource) -> None:
        """Replace every weight, trained or frozen, with that of ``source``. Adapters start afresh."""
        self.state.update(partial(self._fill, source), self.state.buckets)

    def _fill(self, source: WeightSource, bucket: Bucket) -> None:
        for piece in bucket.pieces():
            tensor = piece.name, piece.weight.fill, self.state.shapes[piece.name]
            initial_values(piece.within(bucket.master), source, self.options.seed, *tensor, piece.region)
        bucket.round()


def resolved(options: ModelOptions, mesh: Mesh) -> ModelOptions:
    """Return the options with a precision in place of auto. All ranks call this together."""
    if options.precision != "auto":
        return options
    return replace(
        options, precision="bf16" if all(mesh.job.gather_objects(has_bf16(mesh.device))) else "fp32"
    )
