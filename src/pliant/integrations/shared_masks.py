"""Masks that depend on sizes alone, which all the layers of a model share."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .. import masks
from ..compiler.stored_mod import StoredMod
from ..compiler.trace.tracer import trace
from ..errors import UntraceableError
from ..sparsity.block_mask import BlockMask
from ..sparsity.combinators import MaskMod, noop_mask
from ..torch_internals import current_cuda_stream, is_observed, is_transforming
from .lazy_mask import block_mask_of


def causal_mask(q_len: int, kv_len: int, diagonal: int, device: torch.device) -> BlockMask:
    """Returns the mask in which query `i` sees the keys up to `i + diagonal`."""
    return band_mask(q_len, kv_len, None, diagonal, device)


def band_mask(q_len: int, kv_len: int, first: int | None, last: int | None, device: torch.device) -> BlockMask:
    """Returns the block mask of `band(first, last)`. Recent ones are used again."""
    arguments = q_len, kv_len, first, last, device
    if torch.compiler.is_compiling() or is_observed() or is_transforming():
        return _new_mask(*arguments)
    if device.type == "cpu":
        return _recent_mask(*arguments)
    # A CUDA graph must build its own, since it would outlive one that is evicted.
    if device.type != "cuda" or device.index is None or torch.cuda.is_current_stream_capturing():
        return _new_mask(*arguments)
    return _recent_mask(*arguments, current_cuda_stream(device.index))


def band(first: Any, last: Any) -> MaskMod:
    """Query `i` sees the keys from `i + first` to `i + last`. None leaves a side open."""
    if first is None and last is None:
        return noop_mask
    if first is None:
        return masks.causal if is_no_offset(last) else lambda b, h, q_idx, kv_idx: kv_idx <= q_idx + last
    if last is None:
        return lambda b, h, q_idx, kv_idx: kv_idx >= q_idx + first
    return lambda b, h, q_idx, kv_idx: (kv_idx >= q_idx + first) & (kv_idx <= q_idx + last)


def is_no_offset(offset: Any) -> bool:
    return not isinstance(offset, Tensor) and offset == 0


def traced_once(mask_mod: MaskMod, device: torch.device) -> MaskMod:
    """Returns the mod as its trace, which saves every layer from running it again."""
    if torch.compiler.is_compiling():
        return mask_mod
    try:
        traced = trace(None, mask_mod, torch.float32, device)
    except UntraceableError:
        return mask_mod
    return StoredMod(traced.entries, traced.numbers, traced.captures)


def _new_mask(
    q_len: int, kv_len: int, first: int | None, last: int | None, device: torch.device, stream: int = 0
) -> BlockMask:
    """`stream` is for the cache's key: a mask is ready only on the stream that built it."""
    return block_mask_of(traced_once(band(first, last), device), 1, q_len, kv_len, device)


_recent_mask = functools.lru_cache(maxsize=16)(_new_mask)
