"""A layout string such as ``dp=2,tp=2x2`` says which ranks work together along each axis."""

import math
import re
from dataclasses import dataclass

from isoshard.errors import InputError

AXES = ("tp", "ulysses", "cp", "ep", "fsdp", "dp", "pp")  # The first varies fastest.
MAX_RANKS = 65_536

_TERM = re.compile(r"(\w+)\s*=\s*(?:([0-9]{1,9})x)?([0-9]{1,9})")


@dataclass(frozen=True)
class Layout:
    """A layout gives the size of each axis. ``tp_rows`` is set when ``tp`` is a 2D grid."""

    tp: int = 1
    ulysses: int = 1
    cp: int = 1
    ep: int = 1
    fsdp: int = 1
    dp: int = 1
    pp: int = 1
    tp_rows: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Layout":
        sizes: dict[str, int] = {}
        for term in filter(None, map(str.strip, text.lower().split(","))):
            match = _TERM.fullmatch(term)
            if match is None:
                raise InputError(f"layout {text!r}: cannot read {term!r}; write it like dp=2,tp=4")
            name, rows, size = match.groups()
            if name not in AXES:
                raise InputError(f"layout {text!r}: no axis is called {name!r}; use {', '.join(AXES)}")
            if name in sizes:
                raise InputError(f"layout {text!r}: {name} is given twice")
            if rows and name != "tp":
                raise InputError(f"layout {text!r}: only tp can be a grid; give {name} one number")
            sizes[name] = int(rows or 1) * int(size)
            if sizes[name] == 0:
                raise InputError(f"layout {text!r}: {name} must be at least 1")
            if rows:
                sizes["tp_rows"] = int(rows)
        layout = cls(**sizes)
        if layout.ranks > MAX_RANKS:
            raise InputError(f"layout {text!r} has {layout.ranks:,} ranks; the limit is {MAX_RANKS:,}")
        return layout

    @property
    def sizes(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in AXES}

    @property
    def ranks(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def grid(self) -> tuple[int, int]:
        """The tensor ranks stand in this many rows and columns. ``tp=N`` is one row."""
        rows = self.tp_rows or 1
        return rows, self.tp // rows

    def peers(self, rank: int, *axes: str) -> tuple[int, ...]:
        """Return the ranks that differ from ``rank`` along ``axes`` alone, with itself, in ascending order.

        ``tp`` is made of two more: ``columns``, which varies first, and ``rows``.
        """
        rows, columns = self.grid
        varying = {*axes, "columns", "rows"} if "tp" in axes else axes
        ranks, stride = [rank], 1
        for name, size in ({"columns": columns, "rows": rows} | self.sizes | {"tp": 1}).items():
            if name in varying:
                own = rank // stride % size
                ranks = [other + (index - own) * stride for index in range(size) for other in ranks]
            stride *= size
        return tuple(ranks)

    def __str__(self) -> str:
        shown = {name: str(size) for name, size in self.sizes.items() if size > 1}
        if self.tp_rows:
            shown["tp"] = f"{self.tp_rows}x{self.tp // self.tp_rows}"
        return ",".join(f"{name}={shown[name]}" for name in reversed(AXES) if name in shown) or "dp=1"


def even_sizes(total: int, parts: int) -> list[int]:
    """Return the sizes of ``torch.tensor_split``'s slices, of which the larger come first."""
    size, larger = divmod(total, parts)
    return [size + 1] * larger + [size] * (parts - larger)
