"""A run's options and their checks. This imports no PyTorch, so that the command line starts quickly."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from isoshard.errors import InputError
from isoshard.mesh.layout import MAX_RANKS

Device = Literal["cpu", "cuda"]
Hardware = Literal["local", "h100", "a100"]
Init = Literal["stored", "random"]
Kernels = Literal["plain", "tuned"]
OptimizerKind = Literal["adamw", "sgd"]
Precision = Literal["auto", "bf16", "fp32", "fp64", "fp8"]
Recompute = Literal["none", "selective", "most", "full"]
Schedule = Literal["constant", "linear", "cosine"]

BATCH_TOKENS = 16_384


@dataclass(frozen=True)
class ModelOptions:
    """What all commands share: the model, and how it and a step are spread."""

    model: str
    layout: str
    device: Device | None
    precision: Precision
    batch_tokens: int
    micro_tokens: int | None
    seq_len: int | None
    no_sequence_parallel: bool
    init: Init
    seed: int
    recompute: Recompute | None = None
    offload: bool = False
    shard_weights: bool = False
    offload_optimizer: bool = False
    interleave: int = 1
    lora_rank: int | None = None
    lora_alpha: float | None = None
    kernels: Kernels = "plain"

    def __post_init__(self) -> None:
        require_at_least("--batch-tokens", self.batch_tokens, 1)
        require_at_least("--micro-tokens", self.micro_tokens, 1)
        if not 0 <= self.seed < 2**64:
            raise InputError(f"--seed is {self.seed}, but must be from 0 to 2**64 - 1")
        require_at_least("--interleave", self.interleave, 1)
        choose_recompute(self.recompute, self.offload)
        require_lora(self.lora_rank, self.lora_alpha)


@dataclass(frozen=True)
class TrainOptions:
    out: Path
    steps: int | None
    epochs: int | None
    no_shuffle: bool
    optimizer: OptimizerKind
    betas: tuple[float, float]
    lr: float
    min_lr: float
    schedule: Schedule
    warmup: int | None
    weight_decay: float
    clip: float
    save_every: int | None
    keep: int
    eval_data: list[Path] | None
    eval_every: int | None

    def __post_init__(self) -> None:
        if self.steps is not None and self.epochs is not None:
            raise InputError(f"--steps {self.steps} and --epochs {self.epochs} both set the length; give one")
        require_at_least("--steps", self.steps, 1)
        require_at_least("--epochs", self.epochs, 1)
        require_at_least("--save-every", self.save_every, 1)
        require_at_least("--eval-every", self.eval_every, 1)
        if self.eval_every and not self.eval_data:
            raise InputError("--eval-every needs --eval-data; give both")
        require_at_least("--keep", self.keep, 1)
        require_betas("--betas", self.betas)
        for name in ("lr", "min_lr", "warmup", "weight_decay", "clip"):
            require_at_least(f"--{name.replace('_', '-')}", getattr(self, name), 0)
        if self.min_lr > self.lr:
            raise InputError(f"--min-lr {self.min_lr} is above --lr {self.lr}; lower it")

    def learning_rate(self, step: int, steps: int) -> float:
        """The rate of ``step``, counted from 1. As in Transformers, a warm-up starts from 0."""
        done = step - 1
        warmup = steps * 3 // 100 if self.warmup is None else self.warmup
        if done < warmup:
            return self.lr * done / warmup
        progress = (done - warmup) / (steps - warmup)
        factor = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.lr - (self.lr - self.min_lr) * (1 - factor[self.schedule])


@dataclass(frozen=True)
class Cluster:
    """The devices to plan for. What is None is the hardware's own."""

    devices: int
    hardware: Hardware
    devices_per_node: int | None
    memory_gib: float | None
    link_speed: float | None
    network_speed: float | None

    def __post_init__(self) -> None:
        if not 1 <= self.devices <= MAX_RANKS:
            raise InputError(f"--devices is {self.devices}, but must be from 1 to {MAX_RANKS:,}")
        for name in ("devices_per_node", "memory_gib", "link_speed", "network_speed"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(
                    f"--{name.replace('_', '-')} is {value}, but must be a finite number above 0"
                )


def default_lr(init: Init) -> float:
    return 6e-4 if init == "random" else 2e-5


def choose_recompute(recompute: Recompute | None, offload: bool) -> Recompute:
    if offload and recompute == "none":
        raise InputError("offload moves the inputs that recompute saves, but recompute is none; drop either")
    return recompute or ("full" if offload else "none")


def require_lora(rank: int | None, alpha: float | None) -> None:
    require_at_least("the LoRA rank", rank, 1)
    if alpha is not None and not 0 < alpha < math.inf:
        raise InputError(f"the LoRA alpha is {alpha}, but must be a finite number above 0")
    if alpha is not None and rank is None:
        raise InputError(f"the LoRA alpha is {alpha}, but there is no LoRA rank; give one")


def require_at_least(name: str, value: float | None, least: int) -> None:
    if value is not None and not least <= value < math.inf:
        raise InputError(f"{name} is {value}, but must be a finite number of at least {least}")


def require_betas(name: str, betas: tuple[float, float]) -> None:
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise InputError(f"{name} is {betas}, but must be two numbers from 0 to below 1")


def require_choice(name: str, value: str, choices: Any) -> None:
    if value not in get_args(choices):
        raise InputError(f"{name} is {value!r}, but must be one of {', '.join(get_args(choices))}")
