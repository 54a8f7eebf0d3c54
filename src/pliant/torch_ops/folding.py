"""Makes the samples of `torch.vmap` into one larger batch, so that one launch serves them all."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.differentiation import Differentiation
from ..backends.spec import SINKS, TENSORS, Inputs, Settings
from ..compiler.limits import MAX_RANK
from ..compiler.trace.tape import Entry, Trace, mask_inputs, operands_of

_KEY, _VALUE, _MASK = map(Inputs._fields.index, ("key", "value", "mask"))


class Folding:
    """Entry `b` of sample `n` becomes entry `n * batch + b`.

    A capture that differs between the samples, or whose derivative does, gains a first dimension, which mods index.

    Args:
        tensors, dims: the call's tensors and then the seeds of `how`, and the mapped dimension of each, if any.
    """

    def __init__(self, samples: int, how: Differentiation, tensors: Sequence[Any], dims: Sequence[int | None]) -> None:
        self.samples, self.tensors, self.dims = samples, tensors, dims
        self.models, self.results = how.models()
        self.batch, self.kv_batch = (tensors[place].shape[dims[place] == 0] for place in (0, _KEY))
        mapped = [model for model, dim in zip(self.models, dims, strict=True) if dim is not None]
        self.varying = {*mapped, *self.models[how.inputs :], *self.results}

    def is_possible(self, settings: Settings, trace: Trace) -> bool:
        """A mask that was built for one batch entry is checked against the batch size, so that must stay its own."""
        is_checked = "b" in settings.unbuilt or ("B" in settings.unbuilt and self.batch > 1)
        if not self.samples or SINKS in self.varying or (is_checked and "b" in mask_inputs(trace.entries)):
            return False
        return all(self.tensors[model].dim() < MAX_RANK for model in self.varying if model >= TENSORS)

    def call(self, settings: Settings, rest: tuple[Any, ...]) -> tuple[Settings, tuple[Any, ...]]:
        """Folds the settings, and what `Inputs.split` leaves beside the tensors."""
        *numbers, tiles, trace = rest
        slots = frozenset(model - TENSORS for model in self.varying if model >= TENSORS)
        settings = settings._replace(unbuilt=settings.unbuilt.replace("B", "").replace("b", ""))
        return settings, (*numbers, tiles if self._shares_mask() else None, by_sample(trace, self.batch, slots))

    def inputs(self) -> list[Any]:
        return list(map(self.fold, self.tensors, self.dims, self.models))

    def fold(self, x: Any, dim: int | None, model: int) -> Any:
        is_shared = self._shares_mask() if model == _MASK else model == SINKS or model >= TENSORS
        if x is None or (is_shared and model not in self.varying):
            return x
        x = x.expand(self.samples, *x.shape) if dim is None else x.movedim(dim, 0)
        return x if model >= TENSORS else x.expand(-1, self.batch, *x.shape[2:]).flatten(0, 1)

    def unfold(self, x: Tensor, model: int) -> Tensor:
        """Returns a result with the samples as its first dimension."""
        if model >= TENSORS:
            return x
        x = x.unflatten(0, (self.samples, self.batch))
        return x.sum(1, keepdim=True) if model in (_KEY, _VALUE) and self.kv_batch != self.batch else x

    def _shares_mask(self) -> bool:
        mask = self.tensors[_MASK]
        return mask is None or (self.dims[_MASK] is None and mask.shape[0] == 1)


def by_sample(trace: Trace, batch: int, slots: frozenset[int]) -> Trace:
    """Returns mods of the folded batch index. They read the captures in `slots` at their own sample."""
    found = _by_sample(trace.entries, len(trace.numbers), slots)
    if found is None:
        return trace
    entries, places = found
    sites = {places[place]: site for place, site in trace.sites.items()}
    return Trace(entries, (*trace.numbers, batch), trace.captures, sites)


@functools.lru_cache(maxsize=1024)
def _by_sample(entries: tuple[Entry, ...], number: int, slots: frozenset[int]) -> Any:
    """Returns the new tape and the new place of each entry, or None if nothing would change."""
    start = entries.index(("input", torch.int64, "b"))
    if not slots and not any(start in operands_of(entry) for entry in entries):
        return None
    size, own, sample = start + 1, start + 2, start + 3
    places = [*range(start), own, *range(sample + 1, len(entries) + 3)]
    split = [("number", torch.int64, number), ("mod", torch.int64, start, size), ("floordiv", torch.int64, start, size)]

    def moved(entry: Entry) -> Entry:
        operands = [places[place] for place in operands_of(entry)]
        first = [sample] if entry[0].startswith("load") and entry[2] in slots else []
        return *entry[: len(entry) - len(operands)], *first, *operands

    return (*entries[: start + 1], *split, *map(moved, entries[start + 1 :])), places
