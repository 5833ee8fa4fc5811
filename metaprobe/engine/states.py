"""A model's own cache, of any kind, seen as its tensors: keys and values, convolution windows, recurrent states."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor


def state_tensors(cache: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor that has a row for every sequence, with the name of the attribute that holds it."""
    if isinstance(cache, Tensor):
        if cache.ndim > 1:  # the others are counters, or stand for an empty layer
            yield name, cache
    elif isinstance(cache, dict | list | tuple):
        for part in cache.values() if isinstance(cache, dict) else cache:
            yield from state_tensors(part, name)
    elif not callable(cache):
        for attribute, part in getattr(cache, "__dict__", {}).items():
            yield from state_tensors(part, attribute)


def map_states(cache: Any, function: Callable[[str, Tensor], Tensor]) -> Any:
    """A copy of `cache`, with a function of each state's name and tensor in the tensor's place."""
    return copy.deepcopy(cache, {id(tensor): function(name, tensor) for name, tensor in state_tensors(cache)})
