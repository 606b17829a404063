"""Cutting a long text into chunks that, tokenised one by one, give the tokens of the whole.

A tokenizer takes over a hundred times its text's size in memory. So the text is cut where a trial shows
that the tokens on both sides do not care. The next chunk begins with some of the text before the cut,
whose tokens are then dropped, since tokenizers treat the start of a text differently.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from isoshard.data.formats.rows import MAX_ROW_CHARACTERS
from isoshard.errors import InputError

CHUNK_CHARACTERS = 1 << 15
_CONTEXT = 256
_TRIALS = 16

Encode = Callable[[str], list[int]]


class TextChunk(NamedTuple):
    text: str
    repeated: int  # The chunk before it had this many of its first tokens.
    is_first: bool
    is_last: bool


def text_chunks(blocks: Iterable[str], encode: Encode) -> Iterator[TextChunk]:
    text, repeated, is_first, search_from = "", 0, True, CHUNK_CHARACTERS
    for block in (
        whole[at : at + CHUNK_CHARACTERS] for whole in blocks for at in range(0, len(whole), CHUNK_CHARACTERS)
    ):
        text += block
        while len(text) >= search_from + 4 * _CONTEXT:
            if (cut := _safe_cut(text, search_from, encode)) is None:
                search_from += search_from // 4
                if search_from > MAX_ROW_CHARACTERS:
                    raise InputError(f"over {MAX_ROW_CHARACTERS:,} characters have no break between words")
                continue
            yield TextChunk(text[:cut], repeated, is_first, False)
            text, is_first, search_from = text[cut - _CONTEXT :], False, CHUNK_CHARACTERS
            repeated = len(encode(text[:_CONTEXT]))
    yield TextChunk(text, repeated, is_first, True)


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
    """Return the tokens from the last few of ``before`` on, unless ``after`` changes those before it."""
    alone, together = encode(before), encode(before + after)
    return together[max(len(alone) - 2, 0) :] if together[: len(alone)] == alone else None
