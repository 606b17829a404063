"""The parallel methods that a rank's blocks are built with. One device is the same code on axes of size 1."""

from isoshard.kernels.choice import PLAIN, TUNED
from isoshard.kernels.fusion import require_compiler
from isoshard.kernels.precision import PRECISIONS
from isoshard.mesh.mesh import Mesh
from isoshard.options import ModelOptions
from isoshard.parallel.context.interface import Attend
from isoshard.parallel.context.ring import Ring
from isoshard.parallel.context.ulysses import Ulysses
from isoshard.parallel.expert.experts import ExpertParallel
from isoshard.parallel.recompute.policy import RecomputePolicy
from isoshard.parallel.tensor.interface import Hidden, TensorParallel
from isoshard.parallel.tensor.lora import Lora, is_adapter
from isoshard.parallel.tensor.megatron import TensorParallel1D
from isoshard.parallel.tensor.optimus import TensorParallel2D
from isoshard.parallel.tensor.vocabulary import VocabularyTable


class Parallelism:
    """``hidden`` is the width of the residual stream.

    LoRA also trains the rows of ``trained_tokens``, and all the weights of ``trained_modules``. If
    ``is_frozen``, nothing is trained.
    """

    def __init__(
        self,
        mesh: Mesh,
        options: ModelOptions,
        hidden: int,
        trained_tokens: tuple[int, ...] = (),
        trained_modules: tuple[str, ...] = (),
        is_frozen: bool = False,
    ) -> None:
        self.mesh, self.hidden, self.is_fp8 = mesh, Hidden(hidden), options.precision == "fp8"
        self.dtype, self.is_sharded = (
            PRECISIONS[options.precision],
            options.shard_weights or mesh.fsdp.size > 1,
        )
        self.lora = Lora.of(options.lora_rank, options.lora_alpha)
        self.kernels = TUNED if options.kernels == "tuned" else PLAIN
        if self.kernels != PLAIN:
            require_compiler(mesh.device)

        def freezes(name: str) -> bool:
            is_trained = is_adapter(name) or name.rpartition(".")[0] in trained_modules
            return is_frozen or (options.lora_rank is not None and not is_trained)

        self.tp: TensorParallel = (
            TensorParallel1D(mesh.tp, self.kernels, options.sequence_parallel, freezes)
            if mesh.layout.tp_rows is None
            else TensorParallel2D(mesh.tp, mesh.grid, self.kernels, freezes)
        )
        self.attend: Attend = Ulysses(mesh.ulysses, Ring(mesh.ring, self.kernels))
        self.experts = ExpertParallel(mesh.ep, mesh.context, self.tp)
        self.recompute = RecomputePolicy(options.recompute_mode, self.tp, options.offload)
        self._trained_tokens, self._tables = trained_tokens, dict[str, VocabularyTable]()

    def table(self, name: str, vocabulary: int, is_tied: bool) -> VocabularyTable:
        """Return the table of that name, which a tied embedding and head on one rank both get."""
        if name not in self._tables:
            is_at_both_ends = is_tied and self.mesh.pp.size > 1
            self._tables[name] = VocabularyTable(
                self.tp,
                name,
                vocabulary,
                self.hidden,
                "ends" if is_at_both_ends else "layer",
                self._trained_tokens,
            )
        return self._tables[name]
