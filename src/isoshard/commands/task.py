"""A model with what it is to learn: its objective, and the head or the teacher that this needs."""

from dataclasses import dataclass

from isoshard.errors import InputError
from isoshard.model.hf.folder import ModelFolder
from isoshard.objectives.choice import choose_objective
from isoshard.objectives.objective import Objective
from isoshard.options import JobOptions


@dataclass(frozen=True)
class Task:
    folder: ModelFolder
    objective: Objective
    teacher: ModelFolder | None = None

    @classmethod
    def of(
        cls, folder: ModelFolder, options: JobOptions, name: str, label_names: tuple[str, ...] = ()
    ) -> "Task":
        """The objective is called ``name``, and the data has the ``label_names``."""
        objective = choose_objective(name, options.beta, options.teacher)
        if objective.needs_causal_model and not folder.architecture.causal:
            raise InputError(f"{name} needs a causal language model, but {folder.name} is bidirectional")
        if labels := objective.head_labels(label_names or folder.label_names):
            folder = folder.with_scoring_head(labels)
        elif folder.label_names:
            raise InputError(
                f"{name} needs a language model, but {folder.name} has a scoring head; "
                "give --objective reward or classify"
            )
        return cls(folder, objective)

    @classmethod
    def without_data(cls, folder: ModelFolder, options: JobOptions) -> "Task":
        name = asked_objective(folder, options)
        return cls.of(folder, options, "sft" if name == "auto" else name)


def asked_objective(folder: ModelFolder, options: JobOptions) -> str:
    """Return the objective's name, or auto if only the rows can tell."""
    name = options.objective
    if name == "auto" and options.teacher is not None:
        name = "distill"
    elif name == "auto" and folder.label_names:
        name = "reward" if len(folder.label_names) == 1 else "classify"
    if name != "auto":  # A mistake is then found before any text is tokenised.
        choose_objective(name, options.beta, options.teacher)
    return name
