"""Distillation: the mean over the targets of KL(teacher, student), over the whole vocabulary."""

from isoshard.errors import InputError
from isoshard.model.hf.folder import ModelFolder
from isoshard.model.hf.tokenizer import has_tokenizer, load_tokenizer, tokenizer_files
from isoshard.objectives.interface import MicroBatchLoss

_REMEDY = "give a teacher that has the model's tokenizer"


def distillation(targets: int) -> MicroBatchLoss:
    """Return the objective of a step that has that many ``targets``."""
    return lambda predictions: predictions.divergence(1 / targets)


def require_teacher(student: ModelFolder, teacher: ModelFolder) -> None:
    """Refuse a teacher that does not predict the same tokens, by the same ids, as the student.

    With one tokenizer, the two may pad their vocabularies to different sizes.
    """
    ours, theirs = student.architecture, teacher.architecture
    for model in (student, teacher):
        if model.label_names:
            raise InputError(f"{model.name} has a scoring head, but distillation needs two language models")
    if ours.causal != theirs.causal:
        causal, masked = (student, teacher) if ours.causal else (teacher, student)
        raise InputError(
            f"{causal.name} predicts the next token and {masked.name} masked ones; "
            "give a teacher of the model's kind"
        )
    if not (has_tokenizer(student.path) and has_tokenizer(teacher.path)):
        if ours.vocabulary != theirs.vocabulary:
            raise InputError(
                f"the teacher {teacher.name} has a vocabulary of {theirs.vocabulary} and the model one of "
                f"{ours.vocabulary}, and without both tokenizers nothing says that they agree; {_REMEDY}"
            )
    elif tokenizer_files(student.path) != tokenizer_files(teacher.path):  # Loading them takes seconds.
        own, other = (
            {number: token for token, number in load_tokenizer(model.path).get_vocab().items()}
            for model in (student, teacher)
        )
        if differing := {number for number, _ in own.items() ^ other.items()}:
            first = min(differing)
            tokens = [repr(names[first]) if first in names else "no token" for names in (other, own)]
            raise InputError(
                f"the teacher {teacher.name} has another vocabulary: id {first} is {tokens[0]} to it and "
                f"{tokens[1]} to the model ({len(differing)} such ids in all); {_REMEDY}"
            )
