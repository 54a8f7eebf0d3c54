"""Arranges a batch's queries in rows, each of which belongs to one sequence.

A kernel computes a whole tile of queries against every key that one of them sees. If single tokens of many sequences
shared a tile, each would pay for the keys of all. So a row is a batch entry of its own, and a chunk takes several rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..sparsity.combinators import MaskMod
from .ragged import can_size_by_values, edges_of, locate

_CPU_WIDTHS = 1, 4, 16, 64, 256, 1024
_ROW_COST = 4  # reading a row's keys takes a CPU about as long as computing this many queries
_NARROWEST_CHUNK = 16  # on a GPU; in narrower rows a chunk's tiles would be too short for the tensor cores

Indices = tuple[Tensor, Tensor, Tensor, Tensor]


class Rows(NamedTuple):
    """Rows of `width` consecutive queries. Those at or past their sequence's end are padding.

    Attributes:
        sequences, starts, ends: `[rows]`: the sequence's number, the first query's position, and the sequence's length.
        tokens: `[rows * width]`, the packed token that each query is. None if the caller's tensors have rows already.
        places: `[tokens]`, the inverse.
    """

    width: int
    sequences: Tensor
    starts: Tensor
    ends: Tensor
    tokens: Tensor | None = None
    places: Tensor | None = None

    def indices(self, row: Tensor, h: Tensor, q_idx: Tensor, position: Tensor) -> Indices:
        """For use in a mod. Returns the arguments of the caller's mods.

        A packed row's padding repeats its last query. Were it hidden instead, none of the row's blocks would be full.
        """
        q_idx = self.starts[row].long() + q_idx
        q_idx = q_idx if self.places is None else torch.minimum(q_idx, self.ends[row].long() - 1)
        return self.sequences[row].long(), h, q_idx, position

    def is_visible(self, mask_mod: MaskMod, row: Tensor, h: Tensor, q_idx: Tensor, position: Tensor) -> Tensor:
        indices, end = self.indices(row, h, q_idx, position), self.ends[row]
        is_query = self.places is not None or indices[2] < end
        return is_query & (position >= 0) & (position < end) & mask_mod(*indices)

    def arrange(self, query: Tensor) -> Tensor:
        """Returns the caller's queries as `[rows, heads, width, D]`."""
        if self.tokens is None:
            return query
        return query.index_select(0, self.tokens).unflatten(0, (-1, self.width)).transpose(1, 2)

    def restore(self, result: Tensor) -> Tensor:
        """Returns `[rows, heads, width, ...]` in the caller's form."""
        return result if self.places is None else self.pack(result.transpose(1, 2))

    def pack(self, grid: Tensor) -> Tensor:
        """Returns `[rows, width, ...]` as `[tokens, ...]`, if the caller's tokens are packed."""
        return grid if self.places is None else grid.flatten(0, 1).index_select(0, self.places)


def whole_rows(counts: Tensor, lengths: Tensor, width: int) -> Rows:
    """Gives each sequence one row. Its last `counts` tokens are the queries."""
    sequences = torch.arange(len(lengths), dtype=torch.int32, device=lengths.device)
    return Rows(width, sequences, lengths - counts, lengths.clone())


def cut_into_rows(edges: Tensor, lengths: Tensor, tokens: int) -> Rows:
    """Cuts packed queries, the last tokens of sequences of `lengths`, into rows. Together they span `tokens`."""
    counts = edges.diff()
    width, rows = _fitted_shape(counts, lengths) if can_size_by_values(edges.device) else _fixed_shape(counts, tokens)
    row_edges = edges_of((counts + (width - 1)) // width)
    sequences, numbers, is_used = locate(rows + 1, row_edges)  # a spare row gives the results of the packed padding
    skipped, columns = numbers * width * is_used, torch.arange(width, dtype=torch.int32, device=edges.device)
    starts, ends = (lengths - counts)[sequences] + skipped, lengths[sequences] * is_used
    sources = ((edges[sequences] + skipped)[:, None] + columns).minimum(edges[sequences + 1, None] - 1)
    owners, offsets, is_token = locate(tokens, edges)
    places = torch.where(is_token, row_edges[owners] * width + offsets, rows * width).clamp(0, rows * width)
    return Rows(width, sequences, starts, ends, sources.flatten().clamp(0, tokens - 1), places)


def _fitted_shape(counts: Tensor, lengths: Tensor) -> tuple[int, int]:
    """Returns the width that costs these sequences least, and the number of rows."""
    widths = torch.tensor(_CPU_WIDTHS, device=counts.device)[:, None]
    rows = (counts + widths - 1) // widths
    best = int((rows * (widths + _ROW_COST) * lengths).sum(1).argmin())
    return _CPU_WIDTHS[best], int(rows[best].sum())


def _fixed_shape(counts: Tensor, tokens: int) -> tuple[int, int]:
    """Returns a width near the mean count, and enough rows for any counts. Only the sizes are used."""
    sequences = len(counts)
    if tokens <= sequences:
        return 1, tokens
    width = _NARROWEST_CHUNK
    while 2 * width * sequences <= tokens:
        width *= 2
    return width, (tokens + sequences * (width - 1)) // width
