"""The sizes of a rank's tensors under a layout, and the bytes that each parallel method then sends.

Blocks state their footprints in these terms. Traffic is a whole step's, summed over all ranks. It is exact
for documents of one length, except where routing or a sliding window decides it.
"""

from typing import NamedTuple

from isoshard.options import Recompute


class Sizes(NamedTuple):
    """The defaults are those of one token on one device."""

    hidden: int
    tokens: float = 1  # A micro-batch has this many in a rank's inner activations.
    step_tokens: float = 1
    length: int = 1  # This is each document's.
    micro_batches: int = 1  # A grid moves its weights for each of these, over all replicas.
    rows: int = 1  # A line of tensor ranks is a grid's one row.
    columns: int = 1
    is_grid: bool = False
    copies: int = 1  # Without sequence parallelism, this many ranks hold the same hidden activations.
    ulysses: int = 1
    ring: int = 1
    cut_documents: float = 0  # The ring cuts this fraction of the documents.
    ep: int = 1
    compute_bytes: int = 4  # This is the size of a number that is computed with.
    sum_bytes: int = 4  # This is the size of one that sums are kept in.
    is_gpu: bool = False
    is_training: bool = True
    lora_rank: int = 0
    recompute: Recompute = "none"
    offload: bool = False
    ends_layer: bool = False  # Nothing after this block needs its result, so a replay stops short of it.

    @property
    def tp(self) -> int:
        return self.rows * self.columns

    @property
    def hidden_values(self) -> float:
        """Return the elements of a rank's part of the residual stream."""
        return self.tokens * self.hidden * self.copies / self.columns

    @property
    def replays(self) -> bool:
        """Return whether backward first runs the layer again."""
        return self.is_training and self.recompute in ("most", "full")

    @property
    def replays_product(self) -> bool:
        return self.replays and not self.ends_layer

    @property
    def product_passes(self) -> int:
        """Count a projection's products: forward, by its input, by its weight, and replayed."""
        return 1 + self.is_training * (1 if self.lora_rank else 2) + self.replays_product

    def scaled(self, factor: float) -> "Sizes":
        """Return the sizes for ``factor`` rows in place of each token."""
        return self._replace(tokens=self.tokens * factor, step_tokens=self.step_tokens * factor)

    def megatron_bytes(self, is_column_parallel: bool) -> float:
        """Return what a projection sends on a line of ranks."""
        forwards = 1 + self.replays_product
        if self.copies > 1:  # One direction has an all-reduce, and the other nothing.
            return self._gather_bytes * 2 * (self.is_training if is_column_parallel else forwards)
        gathers_again = is_column_parallel and not self.lora_rank
        return self._gather_bytes * (forwards + self.is_training * (1 + gathers_again))

    def summa_bytes(self, inputs: float, weights: float) -> float:
        """Return what a projection sends on a grid, where every micro-batch moves the weights too."""
        moved = (
            self.step_tokens * inputs * (self.columns - 1) + weights * (self.rows - 1) * self.micro_batches
        )
        return moved * self.compute_bytes * self.product_passes

    def norm_bytes(self, sums: int) -> float:
        """Return what a norm with that many sums for each token sends along a grid's rows."""
        passes = 1 + self.is_training + self.replays
        return self.is_grid * sums * passes * self.step_tokens * 2 * (self.columns - 1) * self.sum_bytes

    def saved_input_bytes(self) -> float:
        """Return what it takes to join a layer's input, of which recompute kept a part on each rank."""
        return self._gather_bytes * (self.copies > 1 and self.is_training and self.recompute != "none")

    def vocabulary_bytes(self, sums: int) -> float:
        """Return what the tokens send to visit a vocabulary-parallel table, and for that many sums each."""
        numbers = sums * self.step_tokens * self.tp * (self.tp - 1)
        return self._gather_bytes * (1 + self.is_training) + numbers * self.sum_bytes

    def all_to_all_bytes(self, features: float, ranks: int) -> float:
        """Return what Ulysses or the experts send, if that many features of each token travel."""
        passes = 1 + self.is_training + self.replays
        return self.step_tokens * features * (ranks - 1) / ranks * self.compute_bytes * passes

    def ring_bytes(self, features: float) -> float:
        """Return what the ring sends, if that many features of each token go to every other rank."""
        backward = self.compute_bytes * (1 + (self.recompute == "full")) + self.sum_bytes
        rows = self.step_tokens * self.cut_documents * (self.ring - 1)
        return rows * features * (self.compute_bytes + self.is_training * backward)

    @property
    def _gather_bytes(self) -> float:
        return self.step_tokens * self.hidden * self.compute_bytes * (self.tp - 1)
