"""Runs a mod that is outside the mod language as it is, on real tensors."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..errors import ModError
from ..torch_internals import values_are_unknown
from .graph import INDEX_NAMES, Axis
from .render_torch import gather
from .symbols import spelled_out
from .tracer import Mod


def reads(mod: Mod, device: torch.device) -> Axis:
    """Which of the batch and the head a mask mod uses, at one position."""
    position = [torch.zeros((), dtype=torch.int64, device=device) for _ in INDEX_NAMES]
    with _Watching() as watch:
        mod(*position)
    axes = Axis.BATCH if watch.saw(position[0]) else Axis.NONE
    return axes | (Axis.HEAD if watch.saw(position[1]) else Axis.NONE)


def evaluate(mod: Mod, arguments: Sequence[Tensor], wanted: Tensor) -> Tensor:
    """Runs the mod on the wanted positions alone: it may well fail on the others."""
    wanted, *arguments = torch.broadcast_tensors(wanted, *arguments)
    dtype = torch.bool if len(arguments) == len(INDEX_NAMES) else arguments[0].dtype
    if values_are_unknown():  # shapes may not depend on values, so a wanted position stands in for the others
        chosen = wanted.flatten()
        places = torch.where(chosen, torch.arange(chosen.shape[0], device=chosen.device), chosen.int().argmax())
        return _map(mod, [argument.flatten()[places] for argument in arguments]).to(dtype).view(wanted.shape)
    result = torch.zeros_like(wanted, dtype=dtype, memory_format=torch.contiguous_format)
    flat = [argument[wanted] for argument in arguments]
    return result.masked_scatter(wanted, _map(mod, flat).to(dtype)) if len(flat[0]) else result


def _map(mod: Mod, flat: Sequence[Tensor]) -> Tensor:
    def at_one_position(*position: Tensor) -> Tensor:
        return torch.as_tensor(mod(*position), device=flat[0].device).reshape(())

    try:
        with _BatchedIndexing(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # the user has had our own warning
            return torch.vmap(at_one_position, randomness="different")(*flat)
    except RuntimeError as error:  # vmap refuses Python branches, and an autograd.Function without a rule
        if values_are_unknown():
            raise ModError(
                f"under torch.compile or torch.export, a mod that pliant cannot compile must work with torch.vmap: "
                f"{error}. Keep this call out of the graph with torch.compiler.disable."
            ) from error
        return torch.stack([at_one_position(*position) for position in zip(*flat, strict=True)])


def subscript_on_device(table: Tensor, key: Any) -> Tensor:
    """`table[key]`, without the `.item()` that PyTorch calls on a 0-d index."""
    parts = spelled_out(key, table.dim())
    scalars = [isinstance(part, Tensor) and not part.shape and part.dtype != torch.bool for part in parts]
    if not any(scalars):
        return table[key]
    pairs = list(zip(parts, scalars, strict=True))
    indices: list[Any] = [part.long() if is_scalar else None for part, is_scalar in pairs if part is not None]
    return gather(table, indices)[tuple(part for part, is_scalar in pairs if not is_scalar)]


class _BatchedIndexing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return subscript_on_device(*args) if func is Tensor.__getitem__ else func(*args, **(kwargs or {}))


class _Watching(TorchFunctionMode):
    """Notes the tensors whose values are used."""

    def __init__(self) -> None:
        self.used: list[Any] = []

    def saw(self, tensor: Tensor) -> bool:
        return any(tensor is other for other in self.used)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if not (name == "__get__" or name.startswith("new_") or name.endswith("_like")):
            for argument in (*args, *(kwargs or {}).values()):
                self.used += argument if isinstance(argument, tuple | list) else [argument]
        return func(*args, **(kwargs or {}))
