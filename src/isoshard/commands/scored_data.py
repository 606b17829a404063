"""A data set with the starting model's scores, which are worked out once and then read a step at a time."""

import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from isoshard.commands.learner import Learner
from isoshard.commands.score_file import ScoreFile
from isoshard.commands.setup import Reporter
from isoshard.data.documents import Dataset, Integers, Row
from isoshard.kernels.upload import upload
from isoshard.mesh.mesh import Mesh
from isoshard.objectives.objective import StartingScores


class ScoredData:
    """All ranks make the same calls. Rank 0 alone has the file, so a step's scores come from there."""

    def __init__(self, data: Dataset, mesh: Mesh) -> None:
        self.data, self._mesh, self._is_scored = data, mesh, False
        self._file: ScoreFile | None = None

    def score(
        self,
        learner: Learner,
        steps: Iterable[Integers],
        folder: Path,
        reporter: Reporter,
        after_step: Callable[[], None] = lambda: None,
    ) -> None:
        """Keep in ``folder`` the scores of the ``steps``' rows, working out those that it lacks.

        The learner's model must have the starting weights. If its objective needs no scores, there are none.
        """
        self._is_scored = learner.objective.needs_starting_scores
        if not self._is_scored:
            return
        self._file = ScoreFile(folder, self.data, reporter.note) if self._mesh.rank == 0 else None
        if not (missing := self._missing(steps)):
            return
        reporter.note(f"scoring {sum(map(len, missing)):,} rows with the starting model")
        with reporter.progress(len(missing), label="scoring") as show:
            for numbers in missing:
                started, rows = time.perf_counter(), self._rows(numbers)
                scores = map(learner.objective.starting_scores, rows, learner.logprobs(rows))
                if self._file:
                    self._file.add(zip(numbers.tolist(), (x.cpu().numpy() for x in scores), strict=True))
                show(None, sum(row.tokens for row in rows), time.perf_counter() - started)
                after_step()
        if self._file:
            self._file.sync()

    def step(self, numbers: Integers) -> tuple[Sequence[Row], StartingScores]:
        """Return the rows with these numbers, and their scores."""
        if not self._is_scored:
            return self._rows(numbers), [None] * len(numbers)
        own = self._file.read(numbers.tolist()) if self._file else []
        sizes = self._from_first_rank(np.array([len(x) for x in own], np.int64), len(numbers)).tolist()
        scores = self._from_first_rank(np.concatenate([np.empty(0), *own]), sum(sizes))
        return self._rows(numbers), scores.split(sizes)

    def _rows(self, numbers: Integers) -> list[Row]:
        return [self.data.row(number) for number in numbers.tolist()]

    def _missing(self, steps: Iterable[Integers]) -> list[Integers]:
        """Return, by step, the rows that come for the first time and are not in the file."""
        own = (self._file.has() if self._file else np.empty(0)).astype(np.uint8)
        has = self._from_first_rank(own, self.data.row_count).cpu().numpy().astype(bool)
        missing, left = [], np.count_nonzero(~has)
        for numbers in steps:
            if not left:  # A run of many epochs need not be gone through.
                break
            if len(new := numbers[~has[numbers]]):
                has[new], left = True, left - len(new)
                missing.append(new)
        return missing

    def _from_first_rank(self, values: NDArray[Any], size: int) -> Tensor:
        """Give every rank rank 0's ``size`` values. The others bring only the dtype."""
        own = values if self._mesh.rank == 0 else np.empty(size, values.dtype)
        return self._mesh.world.broadcast(upload(own, self._mesh.device), 0).wait()
