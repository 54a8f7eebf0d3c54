"""Runs a mod that cannot be traced directly on real tensors."""

import contextlib
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import ModError
from ..torch_internals import is_transforming, values_are_unknown, without_vmap_fallback
from .ir.evaluator import gather
from .ir.graph import INDEX_NAMES, Axis
from .trace.symbols import spelled_out
from .trace.tracer import Mod, StepLimit


def reads(mod: Mod, device: torch.device) -> Axis:
    """Returns which of the batch and head indices a mask mod uses when it runs at position 0."""
    position = [torch.zeros((), dtype=torch.int64, device=device) for _ in INDEX_NAMES]
    with _Watching() as watch:
        mod(*position)
    axes = Axis.BATCH if watch.saw(position[0]) else Axis.NONE
    return axes | (Axis.HEAD if watch.saw(position[1]) else Axis.NONE)


def evaluate(mod: Mod, arguments: Sequence[Tensor], wanted: Tensor) -> Tensor:
    """Runs the mod only at the positions in `wanted`, since it may fail at the others."""
    if values_are_unknown():
        return _record(mod, arguments, wanted)
    result = empty_result(arguments, wanted).zero_()
    wanted, *arguments = torch.broadcast_tensors(wanted, *arguments)
    flat = [argument[wanted] for argument in arguments]
    if not len(flat[0]):
        return result
    try:
        values = _batched(mod, flat)
    except RuntimeError:  # vmap refuses Python branches, and an autograd.Function without a rule
        values = torch.stack([_at_one_position(mod, StepLimit, *position) for position in zip(*flat, strict=True)])
    return result.masked_scatter(wanted, values.to(result.dtype))


def empty_result(arguments: Sequence[Tensor], wanted: Tensor) -> Tensor:
    dtype = torch.bool if len(arguments) == len(INDEX_NAMES) else arguments[0].dtype
    return wanted.new_empty(torch.broadcast_shapes(wanted.shape, *(x.shape for x in arguments)), dtype=dtype)


def _record(mod: Any, arguments: Sequence[Tensor], wanted: Tensor) -> Tensor:
    """Adds the mod to the graph of torch.compile or torch.export. Dynamo's mods can also run outside that graph."""
    may_defer = hasattr(mod, "evaluate_later") and not (torch.compiler.is_exporting() or is_transforming())
    like = empty_result(arguments, wanted)
    # Shapes may not depend on values, so a wanted position replaces the others.
    chosen = wanted.expand(like.shape).flatten()
    places = torch.where(chosen, torch.arange(chosen.shape[0], device=chosen.device), chosen.int().argmax())
    flat = [argument.expand(like.shape).flatten()[places] for argument in arguments]
    try:
        with without_vmap_fallback() if may_defer else contextlib.nullcontext():
            return _batched(mod, flat).to(like.dtype).view(like.shape)
    except RuntimeError as error:
        if may_defer:
            return mod.evaluate_later(arguments, wanted)
        raise ModError(
            f"on fake tensors, as in torch.export, a mod that pliant cannot compile must work with torch.vmap: {error}"
        ) from error


def _batched(mod: Mod, flat: Sequence[Tensor]) -> Tensor:
    # A recorded mod that fails halfway would leave the grad mode that it had set.
    with warnings.catch_warnings(), torch.set_grad_enabled(torch.is_grad_enabled()):
        warnings.filterwarnings("ignore", "There is a performance drop")  # pliant has warned already
        return torch.vmap(functools.partial(_at_one_position, mod, _BatchedIndexing), randomness="different")(*flat)


def _at_one_position(mod: Mod, mode: type[StepLimit], *position: Tensor) -> Tensor:
    with mode():
        return torch.as_tensor(mod(*position), device=position[0].device).reshape(())


def subscript_on_device(table: Tensor, key: Any) -> Tensor:
    """`table[key]`, without the `.item()` that PyTorch calls on a 0-d index."""
    parts = spelled_out(key, table.dim())
    scalars = [isinstance(part, Tensor) and not part.shape and part.dtype != torch.bool for part in parts]
    if not any(scalars):
        return table[key]
    pairs = list(zip(parts, scalars, strict=True))
    indices: list[Any] = [part.long() if is_scalar else None for part, is_scalar in pairs if part is not None]
    return gather(table, indices)[tuple(part for part, is_scalar in pairs if not is_scalar)]


class _BatchedIndexing(StepLimit):
    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return subscript_on_device(*args) if func is Tensor.__getitem__ else func(*args, **kwargs)


def _effective_indices(table: Tensor, key: Any) -> list[Any]:
    """Returns the parts of `key`, less the integer indices into expanded dimensions."""
    parts = [part for part in spelled_out(key, table.dim()) if part is not None]
    if any(isinstance(part, bool) or getattr(part, "dtype", None) is torch.bool for part in parts):
        return parts  # a bool index does not span one dimension
    return [part for part, stride in zip(parts, table.stride(), strict=True) if stride]


class _Watching(StepLimit):
    """Records the tensors whose values are used."""

    def __init__(self) -> None:
        self.used: list[Any] = []

    def saw(self, tensor: Tensor) -> bool:
        return any(tensor is other for other in self.used)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.__name__
        if func is Tensor.__getitem__:
            self.used += [args[0], *_effective_indices(*args)]
        elif not (name == "__get__" or name.startswith("new_") or name.endswith("_like")):
            for argument in (*args, *kwargs.values()):
                self.used += argument if isinstance(argument, tuple | list) else [argument]
        return func(*args, **kwargs)
