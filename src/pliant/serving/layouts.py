"""The ways in which many sequences become one call of `flex_attention`.

Each turns mods in a sequence's own positions into mods over the call's indices.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..attention import attend as attend_to_call
from ..attention import check_call, flex_attention
from ..backends.spec import PageTable
from ..create import create_block_mask, create_index_mask
from ..options import as_requested
from ..sparsity.block_mask import BlockMask
from ..sparsity.combinators import MaskMod, ScoreMod
from ..sparsity.tile_map import compact, unflattened, unpack_planes
from .key_map import TILE_KEYS, KeyMap
from .ragged import locate
from .rows import Indices, Rows

_QUERY_BLOCK = 128


class OneRow(NamedTuple):
    """Packed queries and keys as they are, in a batch of one. It suits training, where they are the same tokens."""

    q_sequences: Tensor
    q_positions: Tensor
    kv_sequences: Tensor
    kv_positions: Tensor

    def indices(self, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Indices:
        return self.q_sequences[q_idx].long(), h, self.q_positions[q_idx].long(), self.kv_positions[kv_idx].long()

    def block_mask(self, mask_mod: MaskMod, heads: int | None) -> BlockMask:
        def in_sequence(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            is_own = self.q_sequences[q_idx] == self.kv_sequences[kv_idx]
            return is_own & mask_mod(*self.indices(b, h, q_idx, kv_idx))

        lengths = len(self.q_sequences), len(self.kv_sequences)
        return create_block_mask(in_sequence, None, heads, *lengths, self.q_sequences.device)

    def arrange(self, query: Tensor) -> Tensor:
        return query.transpose(0, 1)[None]

    def restore(self, result: Tensor) -> Tensor:
        return result[0].transpose(0, 1)


def one_row(q_edges: Tensor, q_tokens: int, kv_edges: Tensor, kv_tokens: int) -> OneRow:
    """The padding of the queries and that of the keys get different sequences, so that they never meet."""
    q_sequences, q_offsets, is_query = locate(q_tokens, q_edges)
    kv_sequences, kv_positions, is_key = locate(kv_tokens, kv_edges)
    q_positions = q_offsets + (kv_edges.diff() - q_edges.diff())[q_sequences]
    return OneRow(
        torch.where(is_query, q_sequences, -1), q_positions, torch.where(is_key, kv_sequences, -2), kv_positions
    )


class ManyRows(NamedTuple):
    """A batch of rows of queries, which share one row of keys. It suits few queries and many keys."""

    rows: Rows
    keys: KeyMap

    def indices(self, row: Tensor, h: Tensor, q_idx: Tensor, slot: Tensor) -> Indices:
        return self.rows.indices(row, h, q_idx, self.keys.position(row, slot))

    def block_mask(self, mask_mod: MaskMod, heads: int | None) -> BlockMask:
        """Classifies each row's own pages, and maps those to the slots. So the mod never runs over a whole pool."""
        rows, keys = self.rows, self.keys

        def over_own_pages(row: Tensor, h: Tensor, q_idx: Tensor, index: Tensor) -> Tensor:
            return rows.is_visible(mask_mod, row, h, q_idx, keys.position_in_own_pages(row, index))

        # The extra page is past every sequence's end, and so is hidden. It stands for the pages of other sequences.
        lengths = rows.width, (keys.max_pages + 1) * keys.page_size
        block_size = min(rows.width, _QUERY_BLOCK), keys.page_size  # a block that overhangs the queries is never full
        own: Any = create_block_mask(over_own_pages, len(rows.ends), heads, *lengths, rows.ends.device, block_size)
        distinct = own._planes if torch.compiler.is_compiling() else compact(own._planes)  # Dynamo's strides mislead
        marks = unpack_planes(unflattened(distinct, lengths, block_size), keys.max_pages + 1)
        planes = keys.planes(*marks).expand(*own._planes.shape[:2], -1)
        geometry = (rows.width, keys.slots), (block_size[0], keys.group * keys.page_size)
        over_slots = MaskOverSlots(self, mask_mod, planes, None if torch.compiler.is_compiling() else own)
        return BlockMask._from_planes(planes, *geometry, over_slots, own._unbuilt, True)

    def index_mask(self, indices: Tensor, block_size: int, table: Tensor, mask_mod: MaskMod) -> BlockMask:
        """Maps entries from a sequence's blocks to the slots. A block that may span pages becomes several entries."""
        rows, keys = self.rows, self.keys
        size = math.gcd(block_size, keys.page_size) if keys.first_slots is None else 1
        longest = keys.max_pages * keys.page_size
        within = torch.arange(0, min(block_size, longest), size, device=indices.device)
        positions = (rows.arrange(indices.long()).clamp(-1, longest)[..., None] * block_size + within).flatten(-2)
        is_token = (positions >= 0) & (positions < rows.ends[:, None, None, None])
        slots = keys.slots_at(table[rows.sequences], (positions * is_token).flatten(1)).view(positions.shape)
        entries = torch.where(is_token, slots // size, -1)
        return create_index_mask(entries, keys.slots, BLOCK_SIZE=size, mask_mod=MaskOverSlots(self, mask_mod))

    def arrange(self, query: Tensor) -> Tensor:
        return self.rows.arrange(query)

    def restore(self, result: Tensor) -> Tensor:
        return self.rows.restore(result)


@dataclass(frozen=True, eq=False)
class MaskOverSlots:
    """The mask mod of `ManyRows`, which shows the layout that it was made for.

    Attributes:
        planes: of the mask that it was made with.
        over_own_pages: that mask before it was mapped to the slots. It suits `PagedRows` with one page to spare.
    """

    layout: ManyRows
    mask_mod: MaskMod
    planes: Tensor | None = None
    over_own_pages: BlockMask | None = None

    def __call__(self, row: Tensor, h: Tensor, q_idx: Tensor, slot: Tensor) -> Tensor:
        return self.layout.rows.is_visible(self.mask_mod, row, h, q_idx, self.layout.keys.position(row, slot))


class PagedRows(NamedTuple):
    """A batch of rows of queries, each with a row of a page table. To the call, a key's index is its position."""

    rows: Rows
    table: PageTable
    page_size: int

    def indices(self, row: Tensor, h: Tensor, q_idx: Tensor, position: Tensor) -> Indices:
        return self.rows.indices(row, h, q_idx, position)

    def block_mask(self, mask_mod: MaskMod, heads: int | None) -> BlockMask:
        rows, (count, pages) = self.rows, self.table.pages.shape
        is_visible = lambda *at: rows.is_visible(mask_mod, *at)
        lengths, block_size = (rows.width, pages * self.page_size), (min(rows.width, _QUERY_BLOCK), TILE_KEYS)
        return create_block_mask(is_visible, count, heads, *lengths, rows.ends.device, block_size)

    def arrange(self, query: Tensor) -> Tensor:
        return self.rows.arrange(query)

    def restore(self, result: Tensor) -> Tensor:
        return self.rows.restore(result)


def paged_rows(rows: Rows, table: Tensor, page_size: int) -> PagedRows:
    """`table` has a row for each sequence."""
    return PagedRows(rows, PageTable(table.int()[rows.sequences].contiguous(), rows.ends.int()), page_size)


Layout = OneRow | ManyRows | PagedRows


def attend(
    layout: Layout,
    block_mask: BlockMask,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None,
    return_lse: bool,
    **options: Any,
) -> Any:
    """Attends to keys and values of the shape `[slots, heads, head size]`, or in pages for `PagedRows`."""
    mod = (lambda score, *at: score_mod(score, *layout.indices(*at))) if callable(score_mod) else score_mod
    query, options = layout.arrange(query), options | {"enable_gqa": True, "return_lse": return_lse}
    if isinstance(layout, PagedRows):
        pools = key.transpose(1, 2), value.transpose(1, 2)
        call = check_call(query, *pools, mod, block_mask, table=layout.table, **options)
        result = as_requested(attend_to_call(call), query.dtype, return_lse, None)
    else:
        pools = key.transpose(0, 1)[None], value.transpose(0, 1)[None]
        result = flex_attention(query, *pools, mod, block_mask, **options)
    return (layout.restore(result[0]), layout.restore(result[1])) if return_lse else layout.restore(result)
