"""The multiplications of a forward pass, by which documents and layers are dealt to ranks."""

from collections import Counter
from functools import lru_cache

from isoshard.kernels.attention.interface import WindowSize
from isoshard.model.architecture import Architecture
from isoshard.parallel.context.partition import attention_work


def layer_cost(arch: Architecture, layer: int, length: int) -> int:
    """For a document of ``length`` tokens."""
    return length * _products(arch, layer) + _attention(arch, arch.window_sizes[layer], length)


def head_cost(arch: Architecture, targets: int) -> int:
    return targets * arch.hidden * arch.vocabulary


def document_cost(arch: Architecture, length: int, targets: int) -> int:
    products, window_sizes = _totals(arch)
    attention = sum(
        layers * _attention(arch, window_size, length) for window_size, layers in window_sizes.items()
    )
    return length * products + attention + head_cost(arch, targets)


@lru_cache(maxsize=4)
def _totals(arch: Architecture) -> tuple[int, Counter[WindowSize]]:
    return sum(_products(arch, layer) for layer in range(arch.layers)), Counter(arch.window_sizes)


def _products(arch: Architecture, layer: int) -> int:
    mixture = arch.mixture_in(layer)
    units = mixture.units * mixture.routing.chosen if mixture else arch.mlp
    return arch.hidden * (2 * (arch.heads + arch.kv_heads) * arch.head_size + (2 + arch.is_gated) * units)


def _attention(arch: Architecture, window_size: WindowSize, length: int) -> int:
    return 2 * arch.heads * arch.head_size * attention_work(length, window_size)


def model_flops(arch: Architecture, length: int, targets: int) -> int:
    """Forward and backward: two for a multiplication, and three passes. Recompute counts for nothing."""
    return 6 * document_cost(arch, length, targets)


def parameters(arch: Architecture) -> int:
    """Those in matrices."""
    total = arch.vocabulary * arch.hidden * (2 - arch.tied)
    for layer in range(arch.layers):
        idle = (m.routing.experts - m.routing.chosen) * m.units if (m := arch.mixture_in(layer)) else 0
        total += _products(arch, layer) + (2 + arch.is_gated) * arch.hidden * idle
    return total
