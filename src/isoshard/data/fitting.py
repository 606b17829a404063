"""Fitting a row's documents to the model, and to ``--seq-len``."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from isoshard.data.documents import Document
from isoshard.data.formats.comparisons import SIDES, RatedRow
from isoshard.data.formats.kinds import KIND_OF_OBJECTIVE, SCORING_OBJECTIVES, RowKind
from isoshard.data.masking import possible_targets
from isoshard.data.model_facts import ModelFacts
from isoshard.errors import InputError

Completions = list[list[Document]]


class Fitter:
    """It cuts rows to length. ``counts`` has the targets that are left, and the rows that were truncated."""

    def __init__(self, model: ModelFacts, seq_len: int | None) -> None:
        self._model, self._seq_len, self._limit = model, seq_len, seq_len or model.max_positions
        self.counts = Counter(targets=0, truncated=0)

    def plain(self, row: Iterable[Document]) -> Iterator[Document]:
        is_cut = False
        for number, document in enumerate(row):
            if is_long := self._is_long(document):
                document, is_cut = document.part(0, self._limit), True
            targets = possible_targets(document, self._model)
            self.counts["targets"] += targets
            # A chat's later documents would otherwise repeat its start, with nothing to learn.
            if len(document) and (targets or not (is_long and number)):
                yield document
        self.counts["truncated"] += is_cut

    def rated(self, row: RatedRow[list[Document]], objective: str) -> Completions | None:
        """Return each completion's documents, or None if the length leaves nothing to compare."""
        completions, is_scored = row.completions, objective in SCORING_OBJECTIVES
        is_pair = KIND_OF_OBJECTIVE[objective] is RowKind.PAIR
        if is_scored:
            completions = [[Document(document.ids)] for (document,) in completions]
        if not all(len(document) for documents in completions for document in documents):
            raise InputError("the text is empty, so there is no token to score; drop the row")
        if is_pair:
            _require_comparable(completions, is_scored)
        if sum(self._is_long(document) for documents in completions for document in documents):
            if objective == "reward":  # A cut would leave a score for something that nobody judged.
                return None
            completions = [self._cut(documents, row.closing_tokens) for documents in completions]
            if not all(completions) or (is_pair and _are_equal(*completions)):
                return None
            self.counts["truncated"] += 1
        self.counts["targets"] += sum(1 if is_scored else one.targets for own in completions for one in own)
        return completions

    def _cut(self, documents: list[Document], closing_tokens: int) -> list[Document]:
        """Return the documents within the limit, without those that it leaves no target."""
        kept = []
        for document in documents:
            if len(document) <= self._limit:
                kept.append(document)
            elif closing_tokens:
                kept.append(
                    Document(np.delete(document.ids, np.s_[self._limit - closing_tokens : -closing_tokens]))
                )
            elif (part := document.part(0, self._limit)).targets:
                kept.append(part)
        return kept

    def _is_long(self, document: Document) -> bool:
        """Tell whether the document is past ``--seq-len``, and refuse one that the model cannot take."""
        document.require_vocabulary(self._model.vocabulary)
        if len(document) > self._limit and self._seq_len is None:
            raise InputError(
                f"{len(document)} tokens are more than the model's {self._limit} positions; "
                f"shorten the row, or pass --seq-len {self._limit} to drop its end"
            )
        return len(document) > self._limit


def _require_comparable(pair: Completions, is_scored: bool) -> None:
    if _are_equal(*pair):
        raise InputError(
            "chosen and rejected give the same tokens, so there is nothing to compare; drop the row"
        )
    for side, documents in zip(SIDES, pair, strict=True):
        if not (is_scored or any(document.targets for document in documents)):
            raise InputError(
                f"{side} has no reply that is learnt, so there is nothing to compare; drop the row"
            )


def _are_equal(first: list[Document], second: list[Document]) -> bool:
    return len(first) == len(second) and all(
        map(np.array_equal, *([x.ids for x in own] for own in (first, second)))
    )
