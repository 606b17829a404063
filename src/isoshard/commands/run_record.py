"""``run.json``: what decides a run's result, so that a resume can tell that it is the same run."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from isoshard.errors import InputError
from isoshard.files import Json, replace_file
from isoshard.model.hf.folder import ModelFolder

FORMAT = 1
_RATES = ("--lr", "--min-lr")


def weights_hash(digests: list[int]) -> str:
    """Join the ``ModelFolder.weights_digest`` of every share of a model."""
    return f"{sum(digests) % 2**256:064x}"


def going_on(run: Path) -> str:
    """Say how to keep the work of a run that cannot resume."""
    return f"To go on from its weights, run `isoshard export {run} NEW`, and train NEW with a new --out"


@dataclass
class RunRecord:
    """These are the keys of ``run.json``. A record from an earlier release has only the first two."""

    settings: Json  # These are the recorded options by flag, and the hashes of the "model" and the "data".
    model: str = ""  # This is the model's name on the hub, or where it last lay.
    commit: str | None = None
    weights: str | None = None  # This hashes every tensor of the model.
    teacher: str | None = None
    teacher_commit: str | None = None
    keep: int | None = None
    not_finite: Json | None = None  # This has the ``step`` that last was not finite, and its ``rows``.
    evaluated: list[Any] | None = None  # This step's export was scored, on the held-out data of this digest.
    skipped_steps: list[int] = field(default_factory=list)
    rate_changes: list[Json] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "RunRecord | None":
        """Return None if the file is missing or damaged."""
        try:
            values = json.loads(path.read_bytes())
            is_newer = values["isoshard_format"] > FORMAT
            record = cls(**{key.name: values[key.name] for key in fields(cls) if key.name in values})
        except (OSError, ValueError, KeyError, TypeError):
            return None
        if is_newer:
            raise InputError(f"{path} has format {values['isoshard_format']}; upgrade isoshard")
        record.settings.setdefault("--objective", "sft")  # An earlier release had no other.
        return record

    def write(self, path: Path) -> None:
        contents = json.dumps({"isoshard_format": FORMAT} | asdict(self), indent=2).encode() + b"\n"
        if not path.exists() or path.read_bytes() != contents:
            replace_file(path, contents)

    @property
    def has_stored_model(self) -> bool:
        """Tell whether the run began from stored weights."""
        return bool(self.settings["--init"] == "stored")

    def open_model(self, other_remedy: str) -> ModelFolder:
        """Return the model that the run began with, which must be as it was."""
        base = ModelFolder.open(self.model, commit=self.commit)
        is_same = base.fingerprint() == self.settings["model"] and (
            self.weights is None or self.weights == weights_hash([base.weights_digest()])
        )
        if not is_same:
            raise InputError(f"{self.model} has changed since the run began; put it back, or {other_remedy}")
        return base

    def require_same_run(self, settings: Json, run: Path, saved_step: int) -> None:
        """Refuse other ``settings``, except for a lower rate after a step that was not finite."""
        is_stuck = self.not_finite is not None and self.not_finite["step"] > saved_step
        for name, value in json.loads(json.dumps(settings)).items():
            before = self.settings.get(name)
            if value != before and not (is_stuck and name in _RATES and value < before):
                raise InputError(f"{run} holds another run: {self._difference(name, value, run)}")

    def take_rates(self, settings: Json, step: int) -> None:
        """Record the rates that the run has from after ``step``, where they are new."""
        for change in self.rate_changes:  # The run may have gone back to an earlier checkpoint.
            change["after_step"] = min(change["after_step"], step)
        for name in _RATES:
            if settings[name] != (before := self.settings[name]):
                self.rate_changes.append({"after_step": step, name: [before, settings[name]]})
                self.settings[name] = settings[name]

    def _difference(self, name: str, value: Any, run: Path) -> str:
        remedy = "change that back, or give a new --out"
        if name.startswith("-"):
            return f"{name} was {self.settings.get(name)}, and is now {value}; {remedy}"
        is_from_earlier_release = self.weights is None
        if name == "data" and is_from_earlier_release:
            return (
                "the data differs. If its files are unchanged, the earlier isoshard that began this run "
                f"misread them, and they now give other tokens. {going_on(run)}"
            )
        if name == "model" and is_from_earlier_release:
            remedy = "change that back (the hub's cache keeps earlier snapshots), or give a new --out"
        return f"the {name} differs; {remedy}"
