"""From ``--objective`` and its options to the objective."""

from isoshard.errors import InputError
from isoshard.objectives.classify import Classification
from isoshard.objectives.dpo import Dpo
from isoshard.objectives.grpo import Grpo
from isoshard.objectives.objective import Objective
from isoshard.objectives.reward import Reward
from isoshard.objectives.sft import Distillation, Sft

OBJECTIVES: dict[str, type[Objective]] = {
    "sft": Sft,
    "dpo": Dpo,
    "grpo": Grpo,
    "reward": Reward,
    "classify": Classification,
    "distill": Distillation,
}


def choose_objective(name: str, beta: float | None = None, teacher: str | None = None) -> Objective:
    """Refuse an option that the objective would ignore, and the lack of one that it needs."""
    kind = OBJECTIVES[name]
    if beta is not None and kind.beta is None:
        raise InputError(f"--beta is for dpo and grpo, but the objective is {name}; leave it out")
    if teacher is not None and not kind.has_teacher:
        raise InputError(f"--teacher is for distill, but the objective is {name}; leave out either")
    if teacher is None and kind.has_teacher:
        raise InputError(f"--objective {name} needs a model to learn from; give --teacher MODEL")
    return kind() if beta is None else kind(beta)
