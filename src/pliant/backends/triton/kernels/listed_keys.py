"""The last three products of a backward pass, under an index mask whose entries are too narrow for a tile of keys.

Atomics add to dK and dV, and set the pace. So a key should get one sum for all of a token's heads, and the kernel that
owns queries has no room for that many. It leaves two factors in memory instead, dS and the weights.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from ....runtime.triton_launcher import AlignedPointer, Constant, Int32
from .forward import Queries, own_token
from .gathered import Gathered, keys_of, sweep_items
from .rows import View, rows_at
from .schedule import PARTIAL
from .sweep import Call, tiles_in

PADDED_LANES = tl.constexpr(128)  # a list's lanes are padded to a multiple of this, so that any tile fits


class Run(NamedTuple):
    """Some consecutive lists, each of one token and the heads that share it."""

    first: Int32
    count: Int32
    padded_tiles: Int32  # of `PADDED_LANES`, in a list


class Factors(NamedTuple):
    """Each is contiguous `[lists of the run, sharers, lanes]`, with zeros in the lanes that pad a list."""

    grad_scores: AlignedPointer
    weights: AlignedPointer
    run: Run


class Multiplied(NamedTuple):
    """`sums` gain `factor.T @ rows`. If the factor is dS, `grad_query` is `factor @ key`."""

    factor: AlignedPointer
    rows: View
    sums: View
    key: View
    grad_query: View


@dataclass(frozen=True)
class Multiplying(Constant):
    """As the attention kernels' constants have them. A program takes `columns` of the `width`."""

    outer: tl.constexpr
    inner: tl.constexpr
    columns: tl.constexpr
    width: int
    sharers: int
    entry_size: int
    pitch: int
    precision: str
    wide: bool
    finds_queries: bool


@triton.jit
def own_list(run: Run, place: tl.tensor, call: Call, static: tl.constexpr) -> tl.tuple:
    """Returns what `own_token` does, for a place in the run, and where its rows start among the factors."""
    own, listed = own_token(run.first * tiles_in(static.sharers, static.outer) + place, call, static)
    row = place // tiles_in(static.sharers, static.outer) * static.sharers + own.h % static.sharers
    return own, listed, row.to(tl.int64) * run.padded_tiles * PADDED_LANES


@triton.jit
def lanes_of(tile: Gathered, static: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tile.start, static.inner) + tl.arange(0, static.inner)[None, :]


@triton.jit
def _at(view: View, own: Queries, h: tl.tensor, rows: tl.tensor, columns: tl.tensor, static: tl.constexpr) -> tl.tensor:
    return rows_at(view, own.b, h, rows, static.wide) + columns


@triton.jit
def _take_tile(
    by_head: tl.tensor, held: tl.tuple, tile: Gathered, kind: tl.constexpr, static: tl.constexpr
) -> tl.tensor:
    factors, rows, operands, columns, own = held
    kv, exists = tile.positions[:, None], tile.exists[:, None] & (columns < static.width)
    factor = tl.load(factors + lanes_of(tile, static), own.exists, other=0.0)
    by_key = tl.dot(tl.trans(factor), rows, input_precision=static.precision)
    tl.atomic_add(_at(operands.sums, own, own.kv_head, kv, columns, static), by_key, exists, sem="relaxed")
    if static.finds_queries:
        key = tl.load(_at(operands.key, own, own.kv_head, kv, columns, static), exists, other=0.0)
        by_head = tl.dot(factor, key, by_head, input_precision=static.precision)
    return by_head


@triton.jit
def multiply_factor(operands: Multiplied, run: Run, call: Call, static: tl.constexpr) -> None:
    """Adds to dK and finds dQ, or adds to dV. The whole run takes the same columns, whose sums so stay in L2."""
    places = run.count * tiles_in(static.sharers, static.outer)
    columns = tl.program_id(0) // places * static.columns + tl.arange(0, static.columns)[None, :]
    own, listed, starts = own_list(run, tl.program_id(0) % places, call, static)
    exists = own.exists & (columns < static.width)
    rows = tl.load(_at(operands.rows, own, own.h, own.q, columns, static), exists, other=0.0)
    held, by_head = (operands.factor + starts, rows, operands, columns, own), tl.zeros(rows.shape, tl.float32)
    by_head = sweep_items(_take_tile, by_head, held, listed, keys_of, call.kv_len, PARTIAL, static)
    if static.finds_queries:
        tl.store(_at(operands.grad_query, own, own.h, own.q, columns, static), by_head, exists)
