"""A model with what it is to learn: its objective, and the head or the teacher that this needs."""

from dataclasses import dataclass

from isoshard.data.documents import Dataset
from isoshard.errors import InputError
from isoshard.mesh.layout import Layout
from isoshard.model.hf.end_tokens import read_json
from isoshard.model.hf.folder import ModelFolder
from isoshard.objectives.choice import choose_objective
from isoshard.objectives.distill import require_teacher
from isoshard.objectives.objective import Objective
from isoshard.options import JobOptions
from isoshard.planning.case import Workload
from isoshard.planning.limits import require_layout
from isoshard.planning.placement import DataSummary


@dataclass(frozen=True)
class Task:
    folder: ModelFolder
    objective: Objective
    teacher: ModelFolder | None = None

    @classmethod
    def of(
        cls,
        folder: ModelFolder,
        teacher: ModelFolder | None,
        options: JobOptions,
        data: Dataset | None = None,
    ) -> "Task":
        """The ``data`` must have been prepared for ``asked_objective``. Without any, auto is sft."""
        if data is None:
            asked = asked_objective(folder, options)
            name, label_names = "sft" if asked == "auto" else asked, folder.label_names
        else:
            name, label_names = data.objective, data.label_names or folder.label_names
        objective = choose_objective(name, options.beta, options.teacher)
        if objective.needs_causal_model and not folder.architecture.causal:
            raise InputError(f"{name} needs a causal language model, but {folder.name} is bidirectional")
        if labels := objective.head_labels(label_names):
            _require_single_label(folder)
            folder = folder.with_scoring_head(labels)
        elif folder.label_names:
            raise InputError(
                f"{name} needs a language model, but {folder.name} has a scoring head; "
                "give --objective reward or classify"
            )
        return cls(folder, objective, teacher)

    def workload(
        self,
        documents: int,
        length: int,
        precision: str,
        lora_rank: int | None,
        is_training: bool = True,
        data: DataSummary | None = None,
        largest_row: int | None = None,
    ) -> Workload:
        """The ``largest_row`` is counted in documents of that ``length``. By default it is a made-up one."""
        objective, teacher = self.objective, self.teacher.architecture if self.teacher else None
        together = (largest_row or objective.made_up_documents) if objective.keeps_rows_whole else 1
        arch = self.folder.architecture
        return Workload(arch, documents, length, precision, is_training, lora_rank, data, teacher, together)


def _require_single_label(folder: ModelFolder) -> None:
    kind = read_json(folder.path / "config.json").get("problem_type")
    if len(folder.label_names) > 1 and kind not in (None, "single_label_classification"):
        raise InputError(
            f"{folder.name} has a head for {kind}, but classify learns one label for each row; "
            "give it a loss of your own in Python, or remove problem_type from its config"
        )


def open_teacher(
    student: ModelFolder, options: JobOptions, with_weights: bool = True, commit: str | None = None
) -> ModelFolder | None:
    """Return the ``--teacher``, if there is one. It must suit the student, and any layout that is given."""
    if options.teacher is None:
        return None
    asked_objective(student, options)  # Another objective is refused before anything is downloaded.
    teacher = ModelFolder.open(options.teacher, with_weights, commit)
    require_teacher(student, teacher)
    if options.layout != "auto":
        layout = Layout.parse(options.layout)
        require_layout(layout, student.architecture, options.interleave, teacher.architecture)
    return teacher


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
