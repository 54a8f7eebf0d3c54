"""Tracks a mod's in-place changes to real tensors. Kernels read captures only after the mod has returned."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...torch_internals import may_write

_OPERATORS = "add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
_WRITERS = frozenset({"__setitem__", "__set__", *(f"__i{name}__" for name in _OPERATORS)})
# These may update their statistics, or hand out the memory for others to write.
_POSSIBLE_WRITERS = frozenset({"batch_norm", "instance_norm", "numpy", "__array__", "__dlpack__"})


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, (tuple, list)):
            yield from tensors_in(value)
        elif isinstance(value, Tensor):
            yield value


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """Returns the arguments that a torch function may change, and whether it certainly does.

    It uses names and schemas, since inference tensors have no version counter, and `.data` has one of its own.
    """
    name = func.__name__.partition(".")[0]
    if kwargs.get("out") is not None:
        return [kwargs["out"]], True
    if name in _WRITERS or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace"):
        return args[:1] or [*kwargs.values()], True
    if name in _POSSIBLE_WRITERS or kwargs.get("max_norm") or may_write(func):
        return [*args, *kwargs.values()], False
    return (), False


def _share_memory(a: Tensor, b: Tensor) -> bool:
    a, b = torch.func.debug_unwrap(a), torch.func.debug_unwrap(b)
    return a.layout == b.layout == torch.strided and a.untyped_storage() is b.untyped_storage()


class Writes:
    """The real tensors that one run of a mod has changed.

    Attributes:
        changed: tensors that were read and then written, in this run or an earlier one.
        stale: the changed tensors of earlier runs. Reading one again would see that run's side effect.
        assigned: pairs of a tensor and the traced value that it now holds, as after `total += score`.
    """

    def __init__(self, earlier: Writes | None = None) -> None:
        self.stale: tuple[Tensor, ...] = earlier.changed if earlier else ()
        self.changed: tuple[Tensor, ...] = self.stale
        self.assigned: list[tuple[Tensor, Any]] = []

    def preserve(self, target: Tensor, is_certain: bool, *lists: list[Tensor]) -> None:
        """Replaces each tensor in `lists` by a copy, if the coming write to `target` could change it."""
        aliases = {id(x): x for reads in lists for x in reads if _share_memory(x, target)}
        self.changed += tuple(aliases.values()) if is_certain else ()
        copies = {key: x.clone() for key, x in aliases.items()}
        for reads in lists:
            reads[:] = [copies.get(id(x), x) for x in reads]

    def value_of(self, tensor: Tensor) -> Any:
        """Returns the traced value that was assigned to this very tensor, or None."""
        return next((value for target, value in self.assigned if target is tensor), None)

    def is_unreadable(self, tensor: Tensor) -> bool:
        """Whether the tensor's memory does not hold what the mod would find there in PyTorch."""
        spoiled = *self.stale, *(target for target, _ in self.assigned)
        return any(_share_memory(tensor, other) for other in spoiled)
