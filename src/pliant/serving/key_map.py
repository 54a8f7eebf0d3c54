"""Says where the keys of each row of queries lie in one long row of slots."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.spec import SHORT_QUERY
from ..sparsity.tile_map import ceil_div, pack_planes
from .ragged import can_size_by_values
from .rows import Rows

TILE_KEYS = 128  # in a kernel's usual tile


class KeyMap(NamedTuple):
    """Maps slots to positions, and a mask's blocks from a sequence's own pages to those of the slots.

    Attributes:
        max_pages: of one sequence.
        group: how many neighbouring pages make one block of a mask.
        page_numbers: `[rows, pages]`: each page's number within the row's sequence, or else `max_pages`.
        first_slots: `[rows]`, if sequences lie end to end. They may then begin within a page.
    """

    slots: int
    page_size: int
    max_pages: int
    group: int
    page_numbers: Tensor
    first_slots: Tensor | None = None

    def position(self, row: Tensor, slot: Tensor) -> Tensor:
        """For use in a mod. Another sequence's slot gets a position outside the row's sequence."""
        if self.first_slots is not None:
            return slot - self.first_slots[row]
        return self.page_numbers[row, slot // self.page_size].long() * self.page_size + slot % self.page_size

    def position_in_own_pages(self, row: Tensor, index: Tensor) -> Tensor:
        """For use in a mod. `index` counts from the start of the sequence's first page."""
        return index if self.first_slots is None else index - self.first_slots[row] % self.page_size

    def slots_at(self, table: Tensor, positions: Tensor) -> Tensor:
        """The inverse of `position`. `positions` is `[rows, n]`, and `table` lists each row's pages."""
        if self.first_slots is not None:
            return positions + self.first_slots[:, None]
        return table.gather(1, positions // self.page_size).long() * self.page_size + positions % self.page_size

    def planes(self, live: Tensor, full: Tensor) -> Tensor:
        """Returns flat planes over the slots, from bools `[rows, heads, query blocks, max_pages + 1]`."""
        blocks = ceil_div(self.page_numbers.shape[1], self.group)
        margin = 0, blocks * self.group - self.page_numbers.shape[1]
        numbers = torch.nn.functional.pad(self.page_numbers, margin, value=self.max_pages).long()[:, None, None]
        marks = torch.stack([live, full]).expand(2, len(numbers), -1, -1, -1)
        by_page = marks.gather(-1, numbers.expand(*marks.shape[:-1], -1))
        live, full = by_page.unflatten(-1, (blocks, self.group))
        return pack_planes(live.any(-1), full.all(-1)).flatten(2)


def pages_in_a_tile(page_size: int) -> int:
    return 1 if TILE_KEYS % page_size else TILE_KEYS // page_size


def map_pool(rows: Rows, table: Tensor, pages: int, page_size: int) -> KeyMap:
    """Maps a pool where it lies. No sequence may list a page twice, and the table's unused entries must be `pages`."""
    table, max_pages = table[rows.sequences].long(), table.shape[1]
    numbers = torch.arange(max_pages, dtype=torch.int32, device=table.device)
    page_numbers = numbers.new_full((len(table), pages + 1), max_pages).scatter_(1, table, numbers.expand_as(table))
    # A GPU's decoding kernel needs no groups: it gathers its tiles from single pages.
    group = 1 if rows.width <= SHORT_QUERY and not table.is_cpu else pages_in_a_tile(page_size)
    return KeyMap(pages * page_size, page_size, max_pages, group, page_numbers[:, :-1])


def map_packed(rows: Rows, edges: Tensor, slots: int, longest: int) -> KeyMap:
    """Maps sequences that lie end to end, and have at most `longest` tokens each."""
    longest = int(rows.ends.max()) if can_size_by_values(edges.device) else longest
    first_slots, max_pages = edges[rows.sequences], ceil_div(longest, TILE_KEYS) + 1
    pages = torch.arange(ceil_div(slots, TILE_KEYS), dtype=torch.int32, device=edges.device)
    numbers = pages - first_slots[:, None] // TILE_KEYS
    page_numbers = torch.where(numbers < 0, max_pages, numbers.clamp(max=max_pages))
    return KeyMap(slots, TILE_KEYS, max_pages, 1, page_numbers, first_slots)
