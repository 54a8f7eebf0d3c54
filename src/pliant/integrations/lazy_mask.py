"""A block mask that a model can also use as a tensor."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..compiler.stored_mod import StoredMod
from ..create import create_block_mask, create_mask
from ..sparsity.block_mask import BlockMask
from ..sparsity.combinators import MaskMod
from ..torch_internals import as_plain_tensors, values_are_unknown, writes_to

# What needs no values. Dynamo asks most of these of every tensor that it is given.
_PROPERTIES = "shape ndim dtype device layout requires_grad grad grad_fn _base is_cpu is_cuda is_meta is_leaf"
_PROPERTIES += " is_sparse is_mkldnn is_nested is_quantized"
_METHODS = "size dim numel stride storage_offset untyped_storage is_floating_point is_conj is_neg is_inference _is_view"
_METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in _PROPERTIES.split()]
    + [getattr(Tensor, name) for name in _METHODS.split()]
    + [Tensor.requires_grad.__set__]  # type: ignore[attr-defined]
)


class LazyMask(Tensor):
    """Eager attention's additive mask, `[B, 1, Lq, Lkv]`, whose values are computed only if a model uses them.

    Most models hand their mask to attention as it is, which then reads the block mask. Others add to it, extend it or
    edit it, and get plain tensors. Every model knows this form, while only some know the bools that SDPA takes.
    """

    _block_mask: BlockMask | None  # None if nothing is hidden
    _lengths: tuple[int, ...]
    _dense: Tensor | None
    _cut_from: tuple[LazyMask, tuple[slice, ...]] | None
    _counts_edits: bool  # False if `_dense` was made in a compiled graph, whose edits leave no count

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with as_plain_tensors():
                return func(*args, **kwargs)
        if args and isinstance(args[0], LazyMask):
            if func in (Tensor.contiguous, Tensor.detach):
                return args[0]
            if func is Tensor.to and _is_intact(args[0]) and (moved := _moved(*args, **kwargs)) is not None:
                return moved
            if func is Tensor.__getitem__ and _is_plain_cut(args[1]) and _is_intact(args[0]):
                return _cut(*args)
        return func(*_with_values(args), **{name: _with_values(x) for name, x in kwargs.items()})


def lazy_mask(block_mask: BlockMask | None, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns the tensor that stands for a block mask, or for no mask at all."""
    mask: Any
    if _is_exporting():  # a fake tensor cannot change its class; the values are dead code unless a model uses them
        mask = _additive(block_mask, shape, dtype, device)
    else:  # NaN exposes any code that reads the memory directly
        mask = torch.full((), math.nan, dtype=dtype, device=device).expand(shape).as_subclass(LazyMask)
    mask._block_mask, mask._lengths = block_mask, shape[2:]
    mask._dense, mask._cut_from, mask._counts_edits = None, None, False
    return mask


def sparse_if_possible(mask: Any, lengths: tuple[int, int]) -> BlockMask | Tensor | None:
    """Returns the block mask that a tensor stands for, or a plain tensor if it has been edited or must broadcast."""
    if isinstance(mask, LazyMask):
        return mask._block_mask if mask._lengths == lengths and _is_intact(mask) else _values_of(mask)
    is_exported = _is_exporting() and getattr(mask, "_lengths", None) == lengths and writes_to(mask) == 0
    return mask._block_mask if is_exported else mask


def checkpoint_without_masks(checkpoint: Any, layer: Any, *arguments: Any, **options: Any) -> Any:
    """Passes lazy masks around a checkpoint. If it offloaded one, the recomputation would get a dense copy."""
    masks = {place: x for place, x in enumerate(arguments) if isinstance(x, LazyMask)}
    with_masks = lambda *saved, **named: layer(*[masks.get(place, x) for place, x in enumerate(saved)], **named)
    others = [None if place in masks else x for place, x in enumerate(arguments)]
    return checkpoint(with_masks if masks else layer, *others, **options)


def block_mask_of(
    mask_mod: MaskMod, batch: int, q_len: int, kv_len: int, device: torch.device, heads: int | None = None
) -> BlockMask:
    height = 1 if q_len == 1 else 128  # a block that overhangs the queries is never full
    return create_block_mask(mask_mod, batch, heads, q_len, kv_len, device, (height, 128))


def _is_exporting() -> bool:
    return not torch.compiler.is_dynamo_compiling() and values_are_unknown()


def _is_intact(mask: LazyMask) -> bool:
    """Returns whether the block mask still matches the values, which a model may have edited in place."""
    if mask._cut_from is not None:
        return _is_intact(mask._cut_from[0])
    if mask._dense is None:
        return True
    return mask._counts_edits and not torch.compiler.is_compiling() and writes_to(mask._dense) == 0


def _values_of(mask: LazyMask) -> Tensor:
    """Returns the mask as a plain tensor, which is computed once."""
    if mask._cut_from is not None:
        return _values_of(mask._cut_from[0])[mask._cut_from[1]]
    if mask._dense is None:
        mask._dense = _additive(mask._block_mask, mask.shape, mask.dtype, mask.device)
        mask._counts_edits = not torch.compiler.is_compiling()
    return mask._dense


def _additive(block_mask: BlockMask | None, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if block_mask is None:
        return torch.zeros(shape, dtype=dtype, device=device)
    if _is_exporting():  # `create_mask` checks its indices, and a graph keeps those checks even if the mask is unused
        b, h, q_idx, kv_idx = (torch.arange(size, device=device) for size in shape)
        visible = block_mask.mask_mod(b[:, None, None, None], h[:, None, None], q_idx[:, None], kv_idx).expand(shape)
    else:
        visible = create_mask(block_mask.mask_mod, shape[0], 1, shape[2], shape[3], device)
    return torch.where(visible, torch.zeros((), dtype=dtype, device=device), torch.finfo(dtype).min)


def _with_values(argument: Any) -> Any:
    if type(argument) in (tuple, list):
        return type(argument)([_with_values(x) for x in argument])
    return _values_of(argument) if isinstance(argument, LazyMask) else argument


def _moved(mask: LazyMask, *arguments: Any, copy: bool = False, **options: Any) -> Tensor | None:
    """Returns `mask.to(...)` without values, or None if it needs them. `device_map` and FSDP do this in each layer."""
    like = torch.empty((0, 0, 0, 0), dtype=mask.dtype, device=mask.device).to(*_with_values(arguments), **options)
    if not copy and like.dtype == mask.dtype and like.device == mask.device:
        return mask
    block_mask = mask._block_mask
    if block_mask is not None and like.device != mask.device:
        if not isinstance(block_mask.mask_mod, StoredMod):  # a closure's tensors would stay behind
            return None
        block_mask = block_mask.to(like.device)
    return lazy_mask(block_mask, tuple(mask.shape), like.dtype, like.device) if like.is_floating_point() else None


def _is_plain_cut(index: Any) -> bool:
    return type(index) is tuple and len(index) == 4 and all(type(x) is slice and x.step is None for x in index)


def _cut(mask: LazyMask, index: tuple[slice, ...]) -> Tensor:
    """Returns `mask[rows, :, queries, keys]`, still without values."""
    rows, heads, queries, keys = (range(size)[part] for size, part in zip(mask.shape, index, strict=True))
    shape, block_mask = (len(rows), len(heads), len(queries), len(keys)), mask._block_mask
    if shape == tuple(mask.shape):
        return mask
    if block_mask is not None:
        whole = block_mask.mask_mod
        shifted = lambda b, h, q_idx, kv_idx: whole(b + rows.start, h, q_idx + queries.start, kv_idx + keys.start)
        block_mask = block_mask_of(shifted, len(rows), len(queries), len(keys), mask.device)
    part: Any = lazy_mask(block_mask, shape, mask.dtype, mask.device)
    part._cut_from = mask, index
    return part
