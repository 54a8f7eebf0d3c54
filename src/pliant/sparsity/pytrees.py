"""Registers `BlockMask` with PyTorch's pytrees, which must show it in two ways.

Code written for FlexAttention expects a mask to be one leaf, whose tensors a cast or a shard does not reach. But the
inputs of an exported program must flatten to tensors. A class cannot be a leaf and a node, so a mask is a node whose
children depend on the caller: its tensors for PyTorch's tracers, and otherwise an alias of it that is not registered.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..compiler.stored_mod import StoredMod
from ..torch_internals import PYTREE_MODULES, TRACER_MODULES, pytree
from . import storage

_COPIES = frozenset({"clone", "contiguous", "cpu", "cuda", "detach", "pin_memory", "stack", "to"})


class Leaf:
    """Base of a mask's alias. For `tree_map`, copying and in-place tensor functions apply to each of its tensors."""

    __slots__ = ()

    @classmethod
    def _of(cls, mask: Any) -> Any:
        leaf: Any = object.__new__(cls)
        leaf.__dict__, leaf._whole = vars(mask), mask
        return leaf

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _map_tensors(func, *args, **(kwargs or {})) if func.__name__ in _COPIES else NotImplemented

    def __getattr__(self, name: str) -> Any:
        if (name in _COPIES or name.endswith("_")) and name[0] != "_" and hasattr(torch.Tensor, name):
            return functools.partial(_map_tensors, getattr(torch.Tensor, name), self)
        return super().__getattr__(name)  # type: ignore[misc]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return _map_tensors(torch.Tensor.to, self, *args, **kwargs)


def _map_tensors(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    first = args[0][0] if isinstance(args[0], (tuple, list)) else args[0]
    keyed, context = storage.flatten_with_keys(first)

    def pick(x: Any, place: int) -> Any:
        if isinstance(x, (tuple, list)):
            return [pick(item, place) for item in x]
        return storage.flatten_with_keys(x)[0][place][1] if isinstance(x, Leaf) else x

    results = [function(*pick(args, place), **kwargs) for place in range(len(keyed))]
    return type(first)._of(storage.unflatten(type(first).__bases__[1], results, context))


def register(cls: type, leaf_cls: type[Leaf]) -> None:
    def flatten_with_keys(mask: Any) -> tuple[list[Any], Any]:
        if _shows_tensors(mask):
            return storage.flatten_with_keys(mask)
        return [(pytree.GetAttrKey("_whole"), leaf_cls._of(mask))], None

    def flatten(mask: Any) -> tuple[list[Any], Any]:
        keyed, context = flatten_with_keys(mask)
        return [child for _, child in keyed], context

    def unflatten(children: Iterable[Any], context: Any) -> Any:
        if context is not None:
            return storage.unflatten(cls, children, context)
        (child,) = children
        return getattr(child, "_whole", child)

    pytree.register_pytree_node(
        cls,
        flatten,
        unflatten,
        flatten_with_keys_fn=flatten_with_keys,
        serialized_type_name=f"pliant.{cls.__name__}",
        to_dumpable_context=storage.context_as_text,
        from_dumpable_context=storage.context_from_text,
    )


def _shows_tensors(mask: Any) -> bool:
    if torch.compiler.is_dynamo_compiling():
        # The caller is unknown. Strict export flattens a model's outputs here, but the model may be casting its inputs.
        captures = mask.mask_mod.captures if isinstance(mask.mask_mod, StoredMod) else ()
        return torch.compiler.is_exporting() and not any(x.is_floating_point() for x in captures)
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith((__name__, *PYTREE_MODULES)):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith(TRACER_MODULES)
