"""Joins what the splits of a decoding step have found, weighing each by its lse."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from ....runtime.triton_launcher import AlignedPointer, Constant, Int32, Pointer
from .forward import Results, conclude, raised
from .rows import SPAN, rows_at


@dataclass(frozen=True)
class Merging(Constant):
    """The sides of the tile of shares that a program reads at once."""

    splits: int
    columns: int
    starts_early: bool


class Shares(NamedTuple):
    """Contiguous float32: `out` is `[splits, B, H, Lq, width]`, and the statistics lack the last dimension.

    The sums are taken relative to the greatest of `max_scores`.
    """

    out: AlignedPointer
    lse: Pointer
    max_scores: Pointer
    splits: Int32
    rows: Int32  # in one split
    heads: Int32
    q_len: Int32
    spans: Int32  # of 16 bytes in the width, which tells the compiler that every row is aligned


@triton.jit
def merge(shares: Shares, results: Results, tile: tl.constexpr) -> None:
    """A program makes some columns of one row."""
    if tile.starts_early:
        tl.extra.cuda.gdc_wait()
    row = tl.program_id(0) % shares.rows
    columns = tl.program_id(0) // shares.rows * tile.columns + tl.arange(0, tile.columns)
    width = shares.spans * SPAN
    peak, total, weighted = float("-inf"), 0.0, tl.zeros(columns.shape, tl.float32)
    for first in range(0, shares.splits, tile.splits):
        split = first + tl.arange(0, tile.splits)
        at, exists = split * shares.rows + row, split < shares.splits
        lse = tl.load(shares.lse + at, exists, other=float("-inf"))
        peaks = tl.load(shares.max_scores + at, exists, other=float("-inf"))
        in_tile = exists[:, None] & (columns < width)[None, :]
        out = tl.load(shares.out + at[:, None] * width + columns[None, :], in_tile, other=0.0)

        peak, shift, shrink = raised(peak, tl.max(peaks))
        weights = tl.exp(lse - shift)
        weighted = weighted * shrink + tl.sum(weights[:, None] * out, 0)
        total = total * shrink + tl.sum(weights)

    b, h, q = row // shares.q_len // shares.heads, row // shares.q_len % shares.heads, row % shares.q_len
    merged = tl.where(total == 0, 0.0, weighted * conclude(results, row, h, tl.program_id(0) == row, peak, total))
    tl.store(rows_at(results.out, b, h, q, wide=True) + columns, merged, columns < width)
