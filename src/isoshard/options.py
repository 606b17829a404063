"""Every option, declared once.

The flags, the TOML keys, the Python arguments, the planner's inputs and a run's record derive from the
fields here. This imports no PyTorch, so that the command line starts quickly.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, get_args, get_origin

from isoshard.errors import InputError
from isoshard.mesh.layout import MAX_RANKS

ExportDtype = Literal["source", "bf16", "fp16", "fp32"]
Init = Literal["stored", "random"]
ObjectiveName = Literal["auto", "sft", "dpo", "grpo", "reward", "classify", "distill"]
OptimizerKind = Literal["adamw", "sgd"]
Precision = Literal["auto", "bf16", "fp32", "fp64", "fp8"]
Recompute = Literal["none", "selective", "most", "full"]


class Rule(NamedTuple):
    """A rule says which values an option takes, as a test and in words."""

    allows: Callable[[Any], bool]
    words: str

    def check(self, name: str, value: Any) -> None:
        if value is not None and not self.allows(value):
            raise InputError(f"{name} is {value!r}, but must be {self.words}")


def at_least(least: int) -> Rule:
    return Rule(lambda x: least <= x < math.inf, f"a finite number of at least {least}")


def between(least: int, most: int) -> Rule:
    return Rule(lambda x: least <= x <= most, f"from {least} to {most:,}")


def one_of(choices: Any) -> Rule:
    return Rule(lambda x: x in get_args(choices), f"one of {', '.join(get_args(choices))}")


POSITIVE = Rule(lambda x: 0 < x < math.inf, "a finite number above 0")
_EPOCHS = Rule(lambda x: 1 <= x <= 100_000, "from 1 to 100,000; give --steps for a longer run")
_STEP_NUMBERS = Rule(lambda x: all(step >= 1 for step in x), "steps, which count from 1")
_BETAS = Rule(lambda x: len(x) == 2 and all(0 <= beta < 1 for beta in x), "two numbers from 0 to below 1")


@dataclass(frozen=True)
class About:
    """This is all that is known of an option besides its name, its type and its default."""

    help: str
    rule: Rule | None = None
    recorded: bool = False  # It decides the result, so a run records it and a resume may not change it.
    not_on: tuple[str, ...] = ()  # These commands have no use for it.
    default_on: Mapping[str, Any] = field(default_factory=dict)  # These commands have another default.
    alias: str | None = None  # This second flag is no key in a TOML file.


def option(default: Any, help: str, rule: Rule | None = None, **more: Any) -> Any:
    return field(default=default, metadata={"about": About(help, rule, **more)})


def flag_of(declared: Field[Any]) -> str:
    """An option that is on by default has a flag that turns it off."""
    return "--" + "no-" * (declared.default is True) + declared.name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group of options checks its values when it is made."""

    is_from_flags: ClassVar[bool] = True  # Errors name an option as the user wrote it.

    def __post_init__(self) -> None:
        for declared in fields(self):
            kinds = (declared.type, *get_args(declared.type))
            choices = [one_of(kind) for kind in kinds if get_origin(kind) is Literal]
            for rule in filter(None, [*choices, declared.metadata["about"].rule]):
                name = flag_of(declared) if self.is_from_flags else declared.name
                rule.check(name, getattr(self, declared.name))

    def values(self, group: type["Options"]) -> dict[str, Any]:
        """Return the values of the options in ``group``, which is one of this group's bases."""
        return {declared.name: getattr(self, declared.name) for declared in fields(group)}

    def recorded(self) -> dict[str, Any]:
        """Return the options that decide a run's result, by their flags."""
        return {
            flag_of(x): not getattr(self, x.name) if x.default is True else getattr(self, x.name)
            for x in fields(self)
            if x.metadata["about"].recorded
        }

    def as_flags(self, group: type["Options"]) -> list[str]:
        """Return the command line that gives the options of ``group`` their values here."""
        changed = ((x, value) for x in fields(group) if (value := getattr(self, x.name)) != x.default)
        return [flag_of(x) if isinstance(value, bool) else f"{flag_of(x)} {value}" for x, value in changed]


@dataclass(frozen=True, kw_only=True)
class Strategy(Options):
    """These change only a run's speed and memory. The planner chooses those that are None."""

    is_from_flags = False

    micro_tokens: int | None = option(
        None, "Tokens a replica takes at once. Default: the planner's choice.", at_least(1)
    )
    recompute: Recompute | None = option(
        None, "What backward computes again. Default: the least that fits.", not_on=("eval",)
    )
    shard_weights: bool = option(False, "Split weights and gradients over all that share them, except dp.")
    sequence_parallel: bool = option(True, "Under tp, keep whole activations between the products.")
    offload: bool = option(
        False, "Keep saved inputs in host memory. Implies --recompute full unless given.", not_on=("eval",)
    )
    offload_optimizer: bool = option(
        False, "Keep master weights and optimizer state in host memory.", not_on=("eval",)
    )
    interleave: int = option(1, "Under pp, the stages on each rank.", at_least(1))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.offload and self.recompute == "none":
            raise InputError(
                "offload moves the inputs that recompute saves, but recompute is none; drop either"
            )

    @property
    def recompute_mode(self) -> Recompute:
        return self.recompute or ("full" if self.offload else "none")


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Strategy):
    """These are the keyword arguments of ``Model``."""

    precision: Precision = option(
        "auto",
        "auto is bf16 where the hardware has it, else fp32.",
        recorded=True,
    )
    kernels: Literal["plain", "tuned"] = option(
        "plain",
        "tuned fuses by torch.compile and, on GPUs, adds cuDNN, Triton and overlap.",
        not_on=("plan",),
    )
    lora_rank: int | None = option(
        None,
        "Freeze the model and train adapters of this rank.",
        at_least(1),
        recorded=True,
        not_on=("eval",),
    )
    lora_alpha: float | None = option(
        None,
        "Adapters are scaled by this over the rank. Default: the rank.",
        POSITIVE,
        recorded=True,
        not_on=("eval", "plan"),
    )
    init: Init = option(
        "stored",
        "random ignores any stored weights.",
        recorded=True,
        not_on=("plan",),
        default_on={"bench": "random"},
    )
    seed: int = option(
        0,
        "For the shuffle, dropout, masking and random weights.",
        between(0, 2**64 - 1),
        recorded=True,
        not_on=("plan",),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora_alpha is not None and self.lora_rank is None:
            raise InputError(f"the LoRA alpha is {self.lora_alpha}, but there is no LoRA rank; give one")


@dataclass(frozen=True, kw_only=True)
class JobOptions(ModelOptions):
    """Every command that takes a model takes these."""

    is_from_flags = True

    objective: ObjectiveName = option(
        "auto", "auto goes by the rows: pairs are dpo, groups are grpo, the rest sft.", recorded=True
    )
    beta: float | None = option(
        None,
        "dpo's strength (0.1), or grpo's pull towards the starting model (0).",
        at_least(0),
        recorded=True,
    )
    teacher: str | None = option(None, "The model that distill learns from.")
    layout: str = option("auto", "Such as tp=2, cp=4 or dp=2,tp=2x2. auto is the planner's choice.")
    device: Literal["cpu", "cuda"] | None = option(None, "Default: cuda where present.")
    batch_tokens: int = option(
        16_384,
        "A step takes the next whole rows that fit in this.",
        at_least(1),
        recorded=True,
        default_on={"verify": 256},
    )
    seq_len: int | None = option(
        None, "Longest document: text is cut into pieces, other rows lose their end.", recorded=True
    )
    chat_template: str | None = option(
        None, "Another model's chat template, or a Jinja file.", not_on=("bench", "plan")
    )


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions(Options):
    """These are the keyword arguments of ``Optimizer``."""

    is_from_flags = False

    optimizer: OptimizerKind = option("adamw", "sgd has no momentum.", recorded=True)
    lr: float | None = option(
        None, "Peak rate. Default: the objective's, or 6e-4 with --init random.", at_least(0), recorded=True
    )
    betas: tuple[float, float] = option((0.9, 0.999), "AdamW's betas.", _BETAS, recorded=True)
    weight_decay: float = option(0.0, "Norms and biases never decay.", at_least(0), recorded=True)
    clip: float = option(1.0, "Largest global gradient norm; 0 is no limit.", at_least(0), recorded=True)


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    """Both ``train`` and ``export`` take these."""

    export_dtype: ExportDtype = option("source", "The dtype of the exported weights.")


@dataclass(frozen=True, kw_only=True)
class TrainOptions(ExportOptions, OptimizerOptions):
    """Only ``train`` takes these."""

    is_from_flags = True

    out: Path = option(MISSING, "The run's folder: a new one, or one to resume.")
    steps: int | None = option(None, "Steps to take, going round the data as needed.", between(1, 10**9))
    epochs: int | None = option(None, "Passes over the data. Default: 1.", _EPOCHS)
    shuffle: bool = option(True, "Take the rows in file order.", recorded=True)
    min_lr: float = option(0.0, "The rate that the schedule decays to.", at_least(0), recorded=True)
    schedule: Literal["constant", "linear", "cosine"] = option(
        "cosine", "How the rate decays after the warm-up.", recorded=True
    )
    warmup: int | None = option(None, "Warm-up steps. Default: 3% of the steps.", at_least(0), recorded=True)
    save_every: int | None = option(None, "Steps between checkpoints. Default: 15 minutes.", at_least(1))
    keep: int | None = option(
        None, "Checkpoints to keep. Default: the run's own number, at first 2.", at_least(1)
    )
    skip_step: list[int] | None = option(None, "Pass over this step's rows, with no update.", _STEP_NUMBERS)
    eval_data: list[Path] | None = option(None, "Held-out data, evaluated at the end.")
    eval_every: int | None = option(None, "Also evaluate every this many steps.", at_least(1))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is not None and self.epochs is not None:
            raise InputError(f"--steps {self.steps} and --epochs {self.epochs} both set the length; give one")
        if self.eval_every and not self.eval_data:
            raise InputError("--eval-every needs --eval-data; give both")
        if self.lr is not None and self.min_lr > self.lr:
            raise InputError(f"--min-lr {self.min_lr} is above --lr {self.lr}; lower it")

    def learning_rate(self, step: int, steps: int) -> float:
        """Return the rate of ``step``, counted from 1.

        As in Transformers, a warm-up starts from 0. So a run of one step has none, or it would learn nothing.
        """
        assert self.lr is not None
        done = step - 1
        warmup = steps * 3 // 100 if self.warmup is None or steps == 1 else self.warmup
        if done < warmup:
            return self.lr * done / warmup
        progress = (done - warmup) / (steps - warmup)
        factor = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.lr - (self.lr - self.min_lr) * (1 - factor[self.schedule])


@dataclass(frozen=True, kw_only=True)
class EvalOptions(Options):
    """Only ``eval`` takes these."""

    starting_model: str | None = option(
        None,
        "What dpo and grpo compare with. Default: for a run's model/, the model that the run began with.",
    )


@dataclass(frozen=True, kw_only=True)
class BenchOptions(Options):
    """Only ``bench`` takes these."""

    timed_steps: int = option(5, "Steps to time, after two of warm-up.", at_least(1), alias="--steps")
    layers_only: bool = option(False, "Leave out the embedding and the head.")
    trace: Path | None = option(None, "A folder for each rank's profiler timeline of a step.")


@dataclass(frozen=True, kw_only=True)
class PlanOptions(Options):
    """These describe the devices to plan for. What is None is the hardware's own."""

    devices: int = option(MISSING, "How many ranks to plan for.", between(1, MAX_RANKS))
    hardware: Literal["local", "h100", "a100"] = option(
        "local", "A preset, or a measurement of this machine."
    )
    devices_per_node: int | None = option(None, "Default: 8 for a preset.", POSITIVE)
    memory_gib: float | None = option(None, "The memory of each device.", POSITIVE)
    link_speed: float | None = option(None, "GB/s one way, between a node's devices.", POSITIVE)
    network_speed: float | None = option(None, "GB/s one way for each device, between nodes.", POSITIVE)
    top: int = option(5, "How many layouts to show.", at_least(1))
