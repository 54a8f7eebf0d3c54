"""Joins what the splits of a decoding step have found, weighing each by its lse."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from ....runtime.triton_launcher import AlignedPointer, Constant, Int32
from .forward import Results, conclude, raised
from .rows import SPAN, rows_at


@dataclass(frozen=True)
class Merging(Constant):
    """The sides of the tile of partials that a program reads at once."""

    splits: int
    columns: int
    starts_early: bool
    softmax: bool  # without one, every split has the weight 1, and they are simply summed


class Partials(NamedTuple):
    """Contiguous float32: the outputs `[splits, B, H, Lq, width]`, and then each row's lse, and then its maximum.

    An lse is relative to that maximum.
    """

    out: AlignedPointer
    splits: Int32
    rows: Int32  # in one split
    heads: Int32
    q_len: Int32
    spans: Int32  # of 16 bytes in the width, which tells the compiler that every row is aligned


@triton.jit
def merge(partials: Partials, results: Results, tile: tl.constexpr) -> None:
    """Merges the splits, for some columns of one row."""
    if tile.starts_early:
        tl.extra.cuda.gdc_wait()
    row = tl.program_id(0) % partials.rows
    columns = tl.program_id(0) // partials.rows * tile.columns + tl.arange(0, tile.columns)
    width = partials.spans * SPAN
    all_rows = partials.splits * partials.rows
    statistics = partials.out + all_rows * width
    peak, total, weighted = float("-inf"), 0.0, tl.zeros(columns.shape, tl.float32)
    for first in range(0, partials.splits, tile.splits):
        split = first + tl.arange(0, tile.splits)
        at, exists = split * partials.rows + row, split < partials.splits
        lse = tl.load(statistics + at, exists, other=float("-inf"))
        peaks = tl.load(statistics + all_rows + at, exists, other=float("-inf"))
        in_tile = exists[:, None] & (columns < width)[None, :]
        out = tl.load(partials.out + at[:, None] * width + columns[None, :], in_tile, other=0.0)

        peak, shift, shrink = raised(peak, tl.max(peaks))
        weights = tl.exp(peaks - shift + lse)
        weighted = weighted * shrink + tl.sum(weights[:, None] * out, 0)
        total = total * shrink + tl.sum(weights)

    if not tile.softmax:
        total = tl.full((), 1.0, tl.float32)
    b, h, q = row // partials.q_len // partials.heads, row // partials.q_len % partials.heads, row % partials.q_len
    merged = tl.where(total == 0, 0.0, weighted * conclude(results, row, h, tl.program_id(0) == row, peak, total))
    tl.store(rows_at(results.out, b, h, q, wide=True) + columns, merged, columns < width)
