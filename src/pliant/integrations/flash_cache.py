"""Writes and reads key-value caches in FlashAttention's layouts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..serving.ragged import can_read
from ..sparsity.block_mask import BlockMask
from ..sparsity.tile_map import ceil_div
from .flash_options import Sides, check_layout, lower_right_mask
from .lazy_mask import block_mask_of
from .shared_masks import band


class Cache:
    """One call's use of a cache. A sequence has `lengths` slots before the call, and `ends` after it."""

    def __init__(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        lengths: Tensor | int | None,
        rows: Tensor | None,
        starts: Tensor | None,
        table: Tensor | None,
    ) -> None:
        self.batch, self.device = len(q), q.device
        vectors = {"cache_seqlens": None if isinstance(lengths, int) else lengths, "cache_batch_idx": rows}
        _check_indices(self.batch, q.device, 1, **vectors, cache_leftpad=starts)
        _check_indices(self.batch, q.device, 2, block_table=table)
        if rows is not None and table is not None:
            raise ValueError("cache_batch_idx cannot be used with block_table: pick the table's rows instead")
        if rows is None and table is None and len(keys) < self.batch:
            raise ValueError(f"the cache has {len(keys)} rows, for a batch of {self.batch}")
        self.keys, self.values, self.rows, self.starts, self.table = keys, values, rows, starts, table
        self.capacity = keys.shape[1] * (1 if table is None else table.shape[1])
        self.lengths = self.ends = self.capacity if lengths is None else lengths
        self.new, self.longest = 0, self._checked_longest(0)

    def plan(self, k: Any, v: Any) -> None:
        """Checks the new tokens, and counts them."""
        check_layout(4, "batch, new tokens, heads, head size", k=k, v=v)
        for name, x, cache in ("k", k, self.keys), ("v", v, self.values):
            shape = self.batch, k.shape[1], *cache.shape[2:]
            if x.shape != shape or x.dtype != cache.dtype:
                raise ValueError(f"{name} must be {cache.dtype} {shape} for its cache, got {x.dtype} {tuple(x.shape)}")
        self.new = k.shape[1]
        self.ends, self.longest = self.lengths + self.new, self._checked_longest(self.new)

    def rotated(
        self, q: Tensor, k: Tensor | None, cos: Any, sin: Any, interleaved: bool, queries_advance: bool
    ) -> tuple[Tensor, Tensor]:
        if k is None or cos is None or sin is None:
            raise ValueError("a rotary embedding needs rotary_cos, rotary_sin and the new k and v")
        if cos.dim() != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > q.shape[3]:
            expected, found = f"[positions, at most {q.shape[3] // 2}]", f"{tuple(cos.shape)} and {tuple(sin.shape)}"
            raise ValueError(f"rotary_cos and rotary_sin must both be {expected}, got {found}")
        at_q, at_k = self._next(q.shape[1] if queries_advance else 1), self._next(self.new)
        return _rotated(q, cos[at_q], sin[at_q], interleaved), _rotated(k, cos[at_k], sin[at_k], interleaved)

    def append(self, k: Tensor, v: Tensor) -> None:
        rows = torch.arange(self.batch, device=self.device) if self.rows is None else self.rows
        slots = _slots(rows[:, None], self._next(self.new), self.table, self.keys.shape[1])
        self.keys[slots], self.values[slots] = k, v

    def read(self, sides: Sides, q_len: int) -> tuple[Tensor, Tensor, BlockMask | None]:
        """Returns keys and values, `[B, L, H, D]`, and their mask."""
        longest = self.longest
        if self.table is None:
            index = slice(self.batch) if self.rows is None else self.rows, slice(longest)
            keys, values = self.keys[index], self.values[index]
        else:
            pages = self._pages_in_use(self.table)
            keys, values = [x[pages].flatten(1, 2)[:, :longest] for x in (self.keys, self.values)]
        if self.starts is None and not isinstance(self.ends, Tensor):
            return keys, values, lower_right_mask(sides, q_len, longest, self.device)
        places, ends, in_band = torch.arange(longest, device=self.device), self.ends, band(*sides)
        is_token = (places < _column(ends)).expand(self.batch, -1)
        is_token = is_token if self.starts is None else is_token & (places >= self.starts[:, None])

        def visible(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            end = ends[b] if isinstance(ends, Tensor) else ends
            return is_token[b, kv_idx] & in_band(b, h, q_idx + end - q_len, kv_idx)

        # Kernels multiply whole tiles of values, and a weight of zero would not keep out the NaN of an empty slot.
        values = torch.where(is_token[:, :, None, None], values, 0)
        return keys, values, block_mask_of(visible, self.batch, q_len, longest, self.device)

    def _next(self, count: int) -> Tensor:
        """Returns the positions after each sequence, `[B or 1, count]`."""
        return torch.arange(count, device=self.device)[None] + _column(self.lengths)

    def _pages_in_use(self, table: Tensor) -> Tensor:
        """Replaces the entries past each sequence's end, which may hold anything, by page 0."""
        firsts = torch.arange(0, self.longest, self.keys.shape[1], device=self.device)
        return table[:, : len(firsts)] * (firsts < _column(self.ends))

    def _checked_longest(self, new: int) -> int:
        """Returns a bound on `ends`."""
        lengths = self.lengths
        if isinstance(lengths, Tensor) and not (can_read(self.device) and self.batch):
            return self.capacity
        least, most = map(int, lengths.aminmax()) if isinstance(lengths, Tensor) else (lengths, lengths)
        if least < 0 or most + new > self.capacity:
            raise ValueError(f"cache_seqlens of {lengths} and {new} new tokens do not fit in {self.capacity} slots")
        return most + new


def pages_of(k: Tensor, cu_seqlens: Tensor, longest: int, table: Tensor) -> dict[str, Any]:
    """Returns the arguments of `varlen_attention` for paged keys. A narrower table is cheaper to gather on a GPU."""
    _check_indices(len(cu_seqlens) - 1, k.device, 2, block_table=table)
    return {"block_table": table[:, : ceil_div(longest, k.shape[1])], "seqused_k": cu_seqlens.diff()}


def _check_indices(batch: int, device: torch.device, dimensions: int, **tensors: Any) -> None:
    for name, x in tensors.items():
        if x is None:
            continue
        if not isinstance(x, Tensor) or x.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be an int32 or int64 tensor, got {getattr(x, 'dtype', type(x).__name__)}")
        if x.dim() != dimensions or len(x) != batch or x.device != device:
            expected = f"[{batch}{', pages' * (dimensions - 1)}] on {device}"
            raise ValueError(f"{name} must be {expected}, got {list(x.shape)} on {x.device}")


def _column(lengths: Tensor | int) -> Tensor | int:
    return lengths[:, None] if isinstance(lengths, Tensor) else lengths


def _slots(rows: Tensor, positions: Tensor, table: Tensor | None, page_size: int) -> tuple[Tensor, Tensor]:
    """Returns the index into a cache's first two dimensions."""
    return (rows, positions) if table is None else (table[rows, positions // page_size], positions % page_size)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns the first columns of `[B, L, H, D]` by angles `[B or 1, L or 1, pairs]`."""
    half, axis, cos, sin = cos.shape[2], -1 if interleaved else -2, cos[:, :, None], sin[:, :, None]
    pairs = x[..., : 2 * half].to(torch.promote_types(x.dtype, torch.float32))
    a, b = pairs.unflatten(-1, (half, 2) if interleaved else (2, half)).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., 2 * half :]], -1)
