"""Chooses whether kernels read pages where they lie, and otherwise copies the sequences' tokens end to end."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.packed_heads import fills_tiles, heads_in_tile
from ..backends.stored_keys import card_reads
from ..runtime import cuda
from .key_map import TILE_KEYS
from .ragged import can_size_by_values, edges_of, locate
from .rows import Rows

_PAGES_WORTH_A_TOKEN = 16  # a row's mask takes about as long over this many pages as gathering one token does


def reads_in_place(pools: Sequence[Tensor], dtype: torch.dtype) -> bool:
    """Returns whether queries of `dtype` can read `[pages, page size, heads, head size]` pools without a copy.

    They then take a pool as one row of slots, and skip the tiles that a mask hides.
    """
    return all(pool.dtype == dtype and dtype.itemsize > 1 and _is_one_row(pool) for pool in pools)


def follows_a_table(query: Tensor, pools: Sequence[Tensor], kernel_options: Mapping[str, Any] | None) -> bool:
    """Returns whether a GPU's kernel would run the call, and could find each key through a page table."""
    backend, kind = (kernel_options or {}).get("BACKEND", "AUTO"), query.device.type
    is_gpu_kernel = backend in ("FLASH", "TRITON", "TRITON_DECODE") or (backend == "AUTO" and kind == "cuda")
    if not is_gpu_kernel or torch.compiler.is_compiling():
        return False
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype
    is_read = lambda pool: pool.dtype == dtype != torch.float64 or card_reads(pool)  # or it would be converted whole
    return all(map(is_read, pools)) and pools[0].dtype == pools[1].dtype and len(pools[0]) < 2**31


def may_suit_a_table(rows: Rows, pool: Tensor) -> bool:
    """Returns whether the Hopper kernel might take these rows. Under a mask, it would read what lies between pages."""
    is_packable = heads_in_tile(rows.width, pool.shape[3]) > 0
    return cuda.is_hopper(pool.device) and is_packable and pool.itemsize == 2 and pool.shape[1] % TILE_KEYS > 0


def is_faster_by_table(rows: Rows, query: Tensor, kv_heads: int) -> bool:
    """Returns whether it would take them with this many query heads."""
    heads = query.shape[1]
    return fills_tiles((len(rows.ends), heads, rows.width, query.shape[-1]), heads // kv_heads)


def suits_a_mask(table: Tensor, pages: int, page_size: int) -> bool:
    """Returns whether a mask over the pool can stand for the table, and would be small, and its tiles well filled.

    The table comes from `pages_in_use`. A `PagedCache` need not ask, since it keeps each sequence's pages together.
    """
    ordered = table.sort().values
    is_used = ordered < pages
    if (ordered < 0).any() or (is_used[:, 1:] & (ordered.diff() == 0)).any():
        return False  # a slot has one position in a sequence
    tiles = ordered * page_size // TILE_KEYS
    starts_a_tile = is_used & (torch.nn.functional.pad(tiles, (1, 0), value=-1).diff() > 0)
    slots, read = int(is_used.sum()) * page_size, int(starts_a_tile.sum()) * TILE_KEYS
    return len(table) * pages <= _PAGES_WORTH_A_TOKEN * slots and read <= 2 * slots + len(table) * TILE_KEYS


def pages_in_use(table: Tensor, lengths: Tensor, pages: int, page_size: int) -> Tensor:
    """Returns the table with `pages` past each sequence's end, and -1 in place of a page that is out of range.

    A sequence that is longer than its row of the table is out of range throughout.
    """
    table, firsts = table.long(), torch.arange(table.shape[1], device=table.device) * page_size
    is_sound = (table >= 0) & (table < pages) & (lengths[:, None] <= table.shape[1] * page_size)
    return torch.where(firsts < lengths[:, None], torch.where(is_sound, table, -1), pages)


class Gather(NamedTuple):
    """The slots of the sequences' tokens, in order, and where each sequence starts among them."""

    slots: Tensor
    edges: Tensor

    def __call__(self, pool: Tensor) -> Tensor:
        """Copies from `[pages, page size, heads, head size]`, or from `[tokens, heads, head size]`."""
        if pool.dim() == 4 and not _is_one_row(pool):
            return pool[self.slots // pool.shape[1], self.slots % pool.shape[1]]
        return pool.flatten(0, -3).index_select(0, self.slots)  # several times as fast on a CPU


def gather_pages(table: Tensor, lengths: Tensor, page_size: int) -> Gather:
    """The table's entries must be pages of the pool, or negative, as far as `lengths` reach."""
    edges = edges_of(lengths)
    sequences, positions, is_token = locate(_size(edges, table.numel() * page_size), edges)
    pages = table[sequences, positions * is_token // page_size].long()
    return Gather(_with_stand_ins(pages * page_size + positions % page_size, is_token & (pages >= 0)), edges)


def gather_prefixes(starts: Tensor, lengths: Tensor, tokens: int) -> Gather:
    """Takes the first `lengths` tokens of each packed sequence."""
    edges = edges_of(lengths)
    sequences, positions, is_token = locate(_size(edges, tokens), edges)
    slots = starts[sequences].long() + positions
    return Gather(_with_stand_ins(slots, is_token & (slots >= 0) & (slots < tokens)), edges)


def _size(edges: Tensor, most: int) -> int:
    return int(edges[-1]) if can_size_by_values(edges.device) else most


def _with_stand_ins(slots: Tensor, is_token: Tensor) -> Tensor:
    """Fills the gaps with some token's slot, since a weight of zero would not cancel an unused slot's NaN."""
    return torch.where(is_token, slots, torch.nn.functional.pad(slots * is_token, (0, 1)).max())


def _is_one_row(pool: Tensor) -> bool:
    return 1 in pool.shape[:2] or pool.stride(0) == pool.shape[1] * pool.stride(1)
