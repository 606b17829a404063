"""Cutting a long text into windows that, tokenised one by one, give the tokens of the whole.

A tokenizer takes over a hundred times its text's size in memory. So the text is cut where a trial shows
that the tokens on both sides do not care. The next window begins with some of the text before the cut,
whose tokens are then dropped, since tokenizers treat the start of a text differently.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from isoshard.data.formats.rows import MAX_ROW_CHARACTERS
from isoshard.errors import InputError

WINDOW = 1 << 15  # characters
_CONTEXT = 256
_TRIALS = 16

Encode = Callable[[str], list[int]]


class Window(NamedTuple):
    text: str
    repeated: int  # tokens at its start, which the window before it had
    is_first: bool
    is_last: bool


def windows(blocks: Iterable[str], encode: Encode) -> Iterator[Window]:
    text, repeated, is_first, search_from = "", 0, True, WINDOW
    for block in (whole[at : at + WINDOW] for whole in blocks for at in range(0, len(whole), WINDOW)):
        text += block
        while len(text) >= search_from + 4 * _CONTEXT:
            if (cut := _safe_cut(text, search_from, encode)) is None:
                search_from += search_from // 4
                if search_from > MAX_ROW_CHARACTERS:
                    raise InputError(f"over {MAX_ROW_CHARACTERS:,} characters have no break between words")
                continue
            yield Window(text[:cut], repeated, is_first, False)
            text, is_first, search_from = text[cut - _CONTEXT :], False, WINDOW
            repeated = len(encode(text[:_CONTEXT]))
    yield Window(text, repeated, is_first, True)


def _safe_cut(text: str, start: int, encode: Encode) -> int | None:
    stop = start + 2 * _CONTEXT
    ends_of_words = (match.end() for match in re.compile(r"\S(?=\s)").finditer(text, start, stop))
    for cut in chain(islice(ends_of_words, _TRIALS), range(start, stop, 2 * _CONTEXT // _TRIALS)):
        before, after = text[cut - _CONTEXT : cut], text[cut : cut + _CONTEXT]
        # In a run of one pattern, the tokens can depend on where it began, however far away that is.
        period = max(before.find(before[: _CONTEXT // 4], 1), 1)
        trials = [_around(before[skipped:], after, encode) for skipped in (0, period)]
        if trials[0] is not None and trials[0] == trials[1]:
            return cut
    return None


def _around(before: str, after: str, encode: Encode) -> list[int] | None:
    """The tokens from the last few of ``before`` on, if ``after`` leaves those of ``before`` as they are."""
    alone, together = encode(before), encode(before + after)
    return together[max(len(alone) - 2, 0) :] if together[: len(alone)] == alone else None
