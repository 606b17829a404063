"""Under selective recompute, backward keeps a recipe in place of a cheap function's result.

The function's own backward has kept its input anyway, so the recipe costs no memory.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

Recipe = Callable[[], Tensor]
_Recipes = dict[int, tuple["weakref.ref[Tensor]", Recipe]]

_recipes: ContextVar[_Recipes | None] = ContextVar("recipes", default=None)


def cheap(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return ``function(x)``, which selective recompute computes again rather than keeps."""
    out = function(x)
    if (recipes := _recipes.get()) is not None:
        source = _pack(x)
        recipes[id(out)] = weakref.ref(out), cache(torch.no_grad()(lambda: function(source())))
    return out


@contextmanager
def keeping_recipes(x: Tensor, fetch: Recipe) -> Iterator[None]:
    """In here, ``x`` too is not kept, since ``fetch`` gives it again."""
    token = _recipes.set({id(x): (weakref.ref(x), cache(fetch))})
    try:
        with torch.autograd.graph.saved_tensors_hooks(_pack, lambda recipe: recipe()):
            yield
    finally:
        _recipes.reset(token)


def _pack(x: Tensor) -> Recipe:
    known = (_recipes.get() or {}).get(id(x))
    return known[1] if known and known[0]() is x else x.detach().detach
