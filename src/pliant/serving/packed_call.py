"""Prepares and runs packed calls of one shape."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..sparsity.block_mask import BlockMask
from ..sparsity.combinators import MaskMod
from ..sparsity.tile_map import ceil_div
from . import layouts
from .gathering import (
    Gather,
    follows_a_table,
    gather_pages,
    gather_prefixes,
    pages_in_use,
    reads_in_place,
    suits_a_mask,
)
from .key_map import map_packed, map_pool
from .layouts import Layout, ManyRows, PagedRows, one_row, paged_rows
from .ragged import can_read, can_size_by_values
from .rows import cut_into_rows
from .sequences import Sequences


class PackedCall:
    """What packed calls of one shape share. Each part is made when a call first needs it."""

    def __init__(self, sequences: Sequences, mask_mod: MaskMod, query: Tensor, key: Tensor) -> None:
        self.sequences, self.mask_mod, self.pool_shape = sequences, mask_mod, key.shape[:-2]
        self.tokens, self.heads, self.query_edges = len(query), query.shape[1], sequences.query_edges(query)
        self.table: Tensor | None = None
        self.gather: Gather | None = None
        self.masked: dict[str, tuple[Layout, BlockMask]] = {}
        self.must_gather: bool | None = None  # because of the table or of junk; None until a call has looked
        if sequences.block_table is None:
            self.key_edges = sequences.key_edges(key)
            self.lengths, self.longest = self.key_edges.diff(), len(key)
            if sequences.seqused_k is not None:
                self.lengths = self._used_lengths(self.lengths).minimum(self.lengths).int()
        else:
            table, page_size = sequences.block_table.to(query.device), key.shape[1]
            lengths = self._used_lengths(table.shape[1] * page_size)
            if can_size_by_values(query.device):
                table = table[:, : ceil_div(int(lengths.max()), page_size)]
            self.table, self.longest = pages_in_use(table, lengths, len(key), page_size), table.shape[1] * page_size
            self.lengths = lengths.clamp(max=self.longest).int()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        # Each of many rows would get a gradient of all the keys. And dropout's pattern depends on the layout, which
        # therefore must not change with the grad mode, as that does under checkpointing.
        needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
        is_inference = self.tokens > 0 and not needs_gradients and options["dropout_p"] == 0
        if is_inference and (result := self._attend_in_place(query, key, value, options)) is not None:
            return result
        if self.sequences.seqused_k is None:
            edges, has_context = self.key_edges, not torch.compiler.is_compiling() and len(key) > self.tokens
        else:
            gather = self._gather()
            edges, has_context, key, value = gather.edges, True, gather(key), gather(value)
        if is_inference and has_context:
            masked = self._masked("many rows", lambda: self._over_packed_keys(edges, len(key)))
        else:
            masked = self._masked("one row", lambda: one_row(self.query_edges, self.tokens, edges, len(key)))
        return layouts.attend(*masked, query, key, value, **options)

    def _attend_in_place(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Any:
        """Returns None if the pages must be gathered instead."""
        if self.table is not None and self.longest and follows_a_table(query, (key, value), options["kernel_options"]):
            return layouts.attend(*self._masked("table", self._through_table), query, key, value, **options)
        if not self._can_try_in_place(key, value, query.dtype):
            return None
        masked = self._masked("pool", self._over_pool)
        result = layouts.attend(*masked, query, key.flatten(0, 1), value.flatten(0, 1), **options)
        out = result[0] if options["return_lse"] else result
        # Junk that shares a tile with tokens shows as a NaN, here or in the gradient of a mod's tensor.
        self.must_gather = out.requires_grad or bool(out.isnan().any())
        return None if self.must_gather else result

    def _can_try_in_place(self, key: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
        if self.table is None or not reads_in_place((key, value), dtype):
            return False
        if torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") != dtype:
            return False  # the whole pool would be converted
        if not can_size_by_values(self.table.device):
            return False  # junk beside the tokens may spoil a tile, and only a CPU can look and try again
        if self.must_gather is None:
            self.must_gather = not suits_a_mask(self.table, *self.pool_shape)
        return not self.must_gather

    def _used_lengths(self, room: Tensor | int) -> Tensor:
        """Nobody reads the keys of a sequence without a query, so they count as none."""
        return self.sequences.used_lengths(room, self.query_edges.device) * (self.query_edges.diff() > 0)

    def _gather(self) -> Gather:
        if self.gather is None and self.table is not None:
            self.gather = gather_pages(self.table, self.lengths, self.pool_shape[1])
        elif self.gather is None:
            self.gather = gather_prefixes(self.key_edges, self.lengths, self.pool_shape[0])
        return self.gather

    def _through_table(self) -> PagedRows:
        assert self.table is not None
        return paged_rows(cut_into_rows(self.query_edges, self.lengths, self.tokens), self.table, self.pool_shape[1])

    def _over_pool(self) -> ManyRows:
        assert self.table is not None
        rows = cut_into_rows(self.query_edges, self.lengths, self.tokens)
        return ManyRows(rows, map_pool(rows, self.table, *self.pool_shape))

    def _over_packed_keys(self, edges: Tensor, slots: int) -> ManyRows:
        rows = cut_into_rows(self.query_edges, self.lengths, self.tokens)
        return ManyRows(rows, map_packed(rows, edges, slots, self.longest))

    def _masked(self, name: str, make_layout: Callable[[], Layout]) -> tuple[Layout, BlockMask]:
        if name not in self.masked:
            layout = make_layout()
            self.masked[name] = layout, self._block_mask(layout)
        return self.masked[name]

    def _block_mask(self, layout: Layout) -> BlockMask:
        table = self.table
        if table is None or (can_read(table.device) and not (table < 0).any()):
            return layout.block_mask(self.mask_mod, self.heads)
        try:
            return layout.block_mask(_poisoned_where(table < 0, self.pool_shape[1], self.mask_mod), self.heads)
        except IndexError as error:
            sequence, entry = (table < 0).nonzero()[0].tolist()
            page = int(self.sequences.block_table[sequence, entry])  # type: ignore[index]
            cause = f"block_table[{sequence}, {entry}] is {page}, and the pool has {self.pool_shape[0]} pages"
            raise IndexError(cause) from error


def _poisoned_where(is_missing: Tensor, page_size: int, mask_mod: MaskMod) -> MaskMod:
    """Returns a mod that indexes out of range wherever `mask_mod` shows a key of a missing page."""
    only_zero, zero_or_one = is_missing.new_ones(1), is_missing.int()
    return lambda b, h, q_idx, kv_idx: mask_mod(b, h, q_idx, kv_idx) & only_zero[zero_or_one[b, kv_idx // page_size]]
