"""The classes that a data set's labels name."""

import unicodedata
from collections.abc import Sequence

from isoshard.data.formats.dialects import string
from isoshard.errors import InputError

MAX_CLASSES = 100_000


class Classes:
    """It numbers labels by the ``given`` names. Without any, it learns the classes from the labels.

    Integers then stand for themselves. Names are numbered as they come, and ``final_numbers`` sorts them.
    """

    def __init__(self, given: Sequence[str]) -> None:
        self._given = tuple(given)
        self._numbers = {_tidied(name): number for number, name in enumerate(given)}
        self._spellings: dict[str, str] = {}
        self._are_names: bool | None = None

    def number(self, label: object) -> int:
        if isinstance(label, float) and label.is_integer():  # A table's column with gaps holds floats.
            label = int(label)
        if not isinstance(label, int | str) or not str(label).strip():
            raise InputError(f"the label must be one integer or one name, but is {label!r:.60}")
        name = _tidied(string(label, "the label")) if isinstance(label, str) else str(int(label))
        if self._given:
            return self._given_number(label, name)
        if self._are_names not in (None, isinstance(label, str)):
            raise InputError(f"the label is {label!r:.60}, but integers and names cannot be mixed; use one")
        self._are_names = isinstance(label, str)
        plainest = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (other := self._spellings.setdefault(plainest, name)) != name:
            raise InputError(
                f"the label {name!r:.60} is nearly the earlier {other!r:.60}; "
                "spell them alike, or give integers if they are two classes"
            )
        number = self._numbers.setdefault(name, len(self._numbers) if self._are_names else int(label))
        if not 0 <= number < MAX_CLASSES:
            raise InputError(
                f"the label {label!r:.60} would be class {number}, but classes go from 0 to "
                f"{MAX_CLASSES - 1:,}; drop the rows that have no label, or give the classes names"
            )
        return number

    def _given_number(self, label: int | str, name: str) -> int:
        if name in self._numbers:
            return self._numbers[name]
        if isinstance(label, int) and 0 <= label < len(self._given):
            return int(label)
        raise InputError(
            f"the label {label!r:.60} is unknown; the model's classes, from 0, are {list(self._given)!r:.300}"
        )

    def names(self) -> tuple[str, ...]:
        """Return the classes in the order of the head's outputs."""
        if self._given:
            return self._given
        if self._are_names or len(self._numbers) == 1:
            return tuple(sorted(self._numbers))
        return tuple(map(str, range(max(self._numbers.values()) + 1)))

    def final_numbers(self) -> list[int]:
        """Return the place among ``names`` of each number that ``number`` has given out."""
        places = {name: place for place, name in enumerate(self.names())}
        return [places[name] for name in (self._numbers if self._are_names else places)]


def _tidied(name: str) -> str:
    """Names that look the same are the same."""
    return unicodedata.normalize("NFC", name.strip())
