"""The kinds of row, and the objectives that each suits."""

from enum import Enum

from isoshard.data.formats.dialects import Fields, to_chat
from isoshard.data.formats.fields import CHAT_FIELDS, GROUP_FIELDS, PAIR_FIELDS
from isoshard.errors import InputError


class RowKind(Enum):
    PLAIN = "a text or a chat to imitate"
    PAIR = "a pair of chosen and rejected"
    GROUP = "a group of completions with rewards"
    LABELLED = "a text or a chat with a label"


# "auto" comes to the first objective of the first row's kind.
KIND_OF_OBJECTIVE = {
    "sft": RowKind.PLAIN,
    "distill": RowKind.PLAIN,
    "dpo": RowKind.PAIR,
    "reward": RowKind.PAIR,
    "grpo": RowKind.GROUP,
    "classify": RowKind.LABELLED,
}
SCORING_OBJECTIVES = ("reward", "classify")  # These give a document one score, and it has no targets.

_REPLIES = ("input_ids", "text", "completion", "output", "response")


class ObjectiveCheck:
    """It holds every row to one objective. If that is "auto", the first row decides it."""

    def __init__(self, objective: str) -> None:
        if objective != "auto" and objective not in KIND_OF_OBJECTIVE:
            raise InputError(f"the objective is {objective!r}; use auto, {', '.join(KIND_OF_OBJECTIVE)}")
        self.objective, self._is_auto = objective, objective == "auto"

    def admit(self, fields: Fields) -> RowKind:
        """Return the kind that the row is to be read as, or refuse it."""
        kinds = _kinds_of(fields)
        if self.objective == "auto":
            self.objective = _objectives_of(kinds[:1] or [RowKind.PLAIN])[0]
        wanted = KIND_OF_OBJECTIVE[self.objective]
        if wanted in kinds or not kinds:  # The kind's own reader can best say what such a row lacks.
            return wanted
        suited = f"the row is {kinds[0].value}, which suits --objective {' or '.join(_objectives_of(kinds))}"
        if self._is_auto:
            raise InputError(f"{suited}, but the first row is {wanted.value}; train on one kind at a time")
        raise InputError(f"{suited}, but {self.objective} needs {wanted.value}")


def _objectives_of(kinds: list[RowKind]) -> list[str]:
    return [objective for objective, kind in KIND_OF_OBJECTIVE.items() if kind in kinds]


def _kinds_of(fields: Fields) -> list[RowKind]:
    """Return the kinds that a row can be read as. One that has a reply of its own is plain first."""
    compared = [
        kind
        for kind, names in ((RowKind.PAIR, PAIR_FIELDS), (RowKind.GROUP, GROUP_FIELDS))
        if not fields.keys().isdisjoint(names)
    ]
    chats = filter(fields.__contains__, CHAT_FIELDS)
    is_plain = not fields.keys().isdisjoint(_REPLIES) or any(
        not compared or to_chat(fields, name).messages[-1]["role"] == "assistant" for name in chats
    )
    is_labelled = is_plain and label_of(fields) is not None
    return [RowKind.PLAIN] * is_plain + compared + [RowKind.LABELLED] * is_labelled


def label_of(fields: Fields) -> object:
    """Transformers' examples call a class ``labels``, which is otherwise a list of one for each token."""
    labels = fields.get("labels")
    return fields.get("label", None if isinstance(labels, list) else labels)
