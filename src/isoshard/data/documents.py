"""Documents, singly and as a memory-mapped store."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from isoshard.errors import InputError

IGNORED = -100

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

# A document of a pair, a group or a labelled row has its completion's index and its reward, margin or class.
# It also has the place at which its sampler's log-probabilities start, or -1.
RATING = np.dtype([("completion", "<i8"), ("rating", "<f8"), ("logprobs_start", "<i8")])


class Place(NamedTuple):
    """A place says where a row stands in its file. The numbers count from 1, and 0 means none."""

    file: Path
    row: int = 0
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}{f', row {self.row}' * bool(self.row)}{f', line {self.line}' * bool(self.line)}"


class Document:
    """A document is token ids and labels, as in Transformers: aligned with the ids, and -100 where ignored.

    Label i is predicted from the ids before it, so the first is never a target. Without labels, every
    later id is one. A masked language model instead predicts label i at id i, and without labels it
    masks ids at random. ``targets`` is the count for a causal model. ``end_tokens`` are the ids that end
    the replies of its data set's chats, at which the tuned model has to stop.
    """

    __slots__ = ("end_tokens", "has_labels", "ids", "labels", "targets")

    def __init__(
        self, ids: ArrayLike, labels: ArrayLike | None = None, *, end_tokens: Sequence[int] = ()
    ) -> None:
        self.end_tokens = tuple(end_tokens)
        self.ids = integers(ids, "input_ids")
        self.has_labels = labels is not None
        self.labels = self.ids if labels is None else integers(labels, "labels")
        if len(self.labels) != len(self.ids):
            raise InputError(f"there are {len(self.ids)} input_ids but {len(self.labels)} labels")
        self.targets = int(np.count_nonzero(self.labels[1:] != IGNORED))

    def __len__(self) -> int:
        return len(self.ids)

    def part(self, start: int, stop: int) -> "Document":
        labels = self.labels[start:stop] if self.has_labels else None
        return Document(self.ids[start:stop], labels, end_tokens=self.end_tokens)

    def require_vocabulary(self, size: int) -> None:
        for kind, values in (("token id", self.ids), ("label", self.labels[self.labels != IGNORED])):
            outside = values[(values < 0) | (values >= size)]
            if len(outside):
                raise InputError(f"{kind} {outside[0]} is outside the model's vocabulary, 0 to {size - 1}")


def integers(values: ArrayLike, name: str) -> Integers:
    try:
        array = np.asarray(values)
        if array.ndim == 1 and (array.dtype.kind in "iu" or not len(array)):
            return array.astype(np.int64, copy=False)
    except ValueError:  # nested lists of unequal lengths
        pass
    raise InputError(f"{name} must be a flat list of integers, but is {values!r:.60}")


@dataclass(frozen=True)
class Row:
    """A row is the documents that a loss takes together, with what its file says about them.

    ``completion_of`` tells which completion each document belongs to: 0 for the chosen and 1 for the
    rejected one of a pair, or its index in a group. A completion is several documents only if it is a chat
    whose replies need prompts of their own. A group has a reward for each completion, and may have, for each
    document, the log-probabilities that the sampler gave its targets.
    """

    number: int  # This is its index among the data set's rows.
    documents: list[Document]
    completion_of: list[int]
    rewards: tuple[float, ...] = ()
    sampler_logprobs: list[Floats] | None = None
    margin: float = 0.0  # A reward model must score the chosen completion higher by this much.
    label: int | None = None  # This is an index into the data set's ``label_names``.

    @property
    def tokens(self) -> int:
        return sum(map(len, self.documents))


@dataclass(frozen=True)
class Dataset(Sequence[Document]):
    """A data set maps its documents from ``folder``. ``truncated`` rows lost their end to ``seq_len``.

    For a masked language model, ``targets`` counts all the tokens of a text that can be masked. Under
    "reward" and "classify" it counts the documents, since each gets one score.
    """

    folder: Path
    tokens: int
    targets: int
    truncated: int
    split_rows: int  # the rows in which one text or chat gave several documents
    dropped: int  # the pairs and groups that ``seq_len`` left nothing to compare
    first_dropped: tuple[int, ...]  # the first such row's file, number and line
    digest: str  # of the documents themselves, and of any rewards, margins and labels
    end_tokens: tuple[int, ...]  # the ids that end the learnt replies of chats
    objective: str  # the one that was asked for, or what "auto" came to
    label_names: tuple[str, ...]  # the classes of "classify", in the order of the head's outputs
    seq_len: int | None
    files: tuple[Path, ...] = field(compare=False)
    skipped_files: tuple[Path, ...] = field(compare=False)  # those of a folder's other splits

    TOKENS_FILE = "tokens.bin"  # little-endian int32 pairs: id, label
    NO_LABELS = -1  # in place of each label of a document that has none
    ENDS_FILE = "ends.bin"  # little-endian int64: the token at which each document ends
    ROW_ENDS_FILE = "row_ends.bin"  # little-endian int64: the document at which each row ends
    PLACES_FILE = "places.bin"  # little-endian int64 triples: each row's file, number and line
    RATINGS_FILE = "ratings.bin"  # a RATING for each document, or nothing if the rows are plain
    LOGPROBS_FILE = "logprobs.bin"  # little-endian float64: the sampler's log-probabilities
    FILES = (TOKENS_FILE, ENDS_FILE, ROW_ENDS_FILE, PLACES_FILE, RATINGS_FILE, LOGPROBS_FILE)

    @cached_property
    def _row_ends(self) -> Integers:
        return np.memmap(self.folder / self.ROW_ENDS_FILE, dtype="<i8", mode="r")

    @cached_property
    def ends(self) -> Integers:
        return np.memmap(self.folder / self.ENDS_FILE, dtype="<i8", mode="r")

    @cached_property
    def _pairs(self) -> NDArray[np.int32]:
        return np.memmap(self.folder / self.TOKENS_FILE, dtype="<i4", mode="r", shape=(self.tokens, 2))

    @cached_property
    def _ratings(self) -> NDArray[np.void]:
        return np.memmap(self.folder / self.RATINGS_FILE, dtype=RATING, mode="r")

    def __len__(self) -> int:
        return len(self.ends)

    @overload
    def __getitem__(self, index: int) -> Document: ...

    @overload
    def __getitem__(self, index: slice) -> list[Document]: ...

    def __getitem__(self, index: int | slice) -> Document | list[Document]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[one] for one in chosen]
        pairs = self._pairs[self.ends[chosen - 1] if chosen else 0 : self.ends[chosen]]
        labels = None if pairs[0, 1] == self.NO_LABELS else pairs[:, 1]
        return Document(pairs[:, 0], labels, end_tokens=self.end_tokens)

    def __reduce__(self) -> tuple[type["Dataset"], tuple[Any, ...]]:
        """Each rank maps the files itself."""
        return Dataset, tuple(getattr(self, one.name) for one in fields(self))

    @property
    def row_count(self) -> int:
        return len(self._row_ends)

    def row_lengths(self) -> Integers:
        return np.diff(self.ends[self._row_ends - 1], prepend=0)

    def row(self, number: int) -> Row:
        number = range(self.row_count)[number]
        span = slice(self._row_ends[number - 1] if number else 0, self._row_ends[number])
        documents = self[span]
        if self.objective in ("sft", "distill"):
            return Row(number, documents, [0] * len(documents))
        completion_of, ratings, starts = map(list, zip(*self._ratings[span].tolist(), strict=True))
        if self.objective == "classify":
            return Row(number, documents, completion_of, label=int(ratings[0]))
        if self.objective != "grpo":
            return Row(number, documents, completion_of, margin=ratings[0])
        rewards = tuple(dict(zip(completion_of, ratings, strict=True)).values())
        logprobs = None if starts[0] < 0 else self._sampler_logprobs(starts[0], documents)
        return Row(number, documents, completion_of, rewards, logprobs)

    def _sampler_logprobs(self, start: int, documents: list[Document]) -> list[Floats]:
        ends = np.cumsum([document.targets for document in documents])
        values = np.fromfile(self.folder / self.LOGPROBS_FILE, "<f8", ends[-1], offset=8 * start)
        return np.split(values, ends[:-1])

    def place(self, index: int) -> str:
        """Return the file and the line of the row that document ``index`` came from."""
        places = np.memmap(self.folder / self.PLACES_FILE, dtype="<i8", mode="r").reshape(-1, 3)
        row = np.searchsorted(self._row_ends, range(len(self))[index], side="right")
        return self._place(*places[row].tolist())

    def _place(self, file: int, row: int, line: int) -> str:
        return str(Place(self.files[file], row, line))

    def row_place(self, number: int) -> str:
        return self.place(int(self._row_ends[number]) - 1)

    def notes(self) -> list[str]:
        """Return a line for each way in which the documents are not simply the files' rows."""
        notes = []
        if skipped := self.skipped_files:
            names = ", ".join(map(str, skipped[:3])) + ", ..." * (len(skipped) > 3)
            notes.append(f"{len(skipped):,} files of other splits were skipped: {names}")
        if self.truncated:
            notes.append(f"{self.truncated:,} rows lost their end to --seq-len {self.seq_len}")
        if self.dropped:
            notes.append(
                f"{self.dropped:,} rows were dropped, since --seq-len {self.seq_len} leaves them nothing to "
                f"compare; the first is {self._place(*self.first_dropped)}"
            )
        if self.split_rows:
            notes.append(
                f"{self.split_rows:,} rows became several documents, "
                "since they were packed or their replies need prompts of their own"
            )
        return notes

    def steps(self, batch_tokens: int, epoch: int = 0, seed: int | None = None) -> Iterator[list[Document]]:
        """Yield one epoch's steps, shuffled if ``seed`` is given."""
        for indices in self.step_indices(batch_tokens, epoch, seed):
            yield [self[index] for index in indices.tolist()]

    def row_steps(self, batch_tokens: int, epoch: int = 0, seed: int | None = None) -> Iterator[list[Row]]:
        """Yield the same steps as ``steps``, with each one's documents in their rows."""
        for numbers in self.step_row_numbers(batch_tokens, epoch, seed):
            yield [self.row(number) for number in numbers.tolist()]

    def step_indices(self, batch_tokens: int, epoch: int, seed: int | None) -> Iterator[Integers]:
        """Yield the indices of each step's documents."""
        sizes = np.diff(self._row_ends, prepend=0)
        for rows in self.step_row_numbers(batch_tokens, epoch, seed):
            yield rows if len(self) == self.row_count else self._documents_of(rows, sizes[rows])

    def step_row_numbers(self, batch_tokens: int, epoch: int, seed: int | None) -> Iterator[Integers]:
        """Yield each step's row numbers. A step takes the next whole rows that fit, and at least one."""
        order = np.arange(self.row_count)
        if seed is not None:
            # NumPy promises that this generator, unlike its newer ones, never changes its numbers.
            np.random.RandomState([seed % 2**32, seed >> 32, epoch]).shuffle(order)
        ends = np.cumsum(self.row_lengths()[order])
        start = 0
        while start < len(order):
            limit = (int(ends[start - 1]) if start else 0) + min(batch_tokens, self.tokens)
            stop = max(start + 1, int(np.searchsorted(ends, limit, side="right")))
            yield order[start:stop]
            start = stop

    def _documents_of(self, rows: Integers, sizes: Integers) -> Integers:
        ranges = [np.arange(end - size, end) for end, size in zip(self._row_ends[rows], sizes, strict=True)]
        return np.concatenate(ranges)
