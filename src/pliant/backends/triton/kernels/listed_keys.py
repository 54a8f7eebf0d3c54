"""Adds to dK or dV at the keys that each token lists, where entries are too narrow to make a tile of keys.

Atomics set the pace, so a key should get one sum for all of a token's heads. The kernel for dQ has no room for that
many. It leaves the two factors, dS and the weights, in memory, and this kernel multiplies them by Q or by dO.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from ....runtime.triton_launcher import AlignedPointer, Constant, Int32
from .forward import Queries, own_token, tiles_of_a_token
from .gathered import Gathered, keys_of, sweep_items
from .rows import View, rows_at
from .schedule import PARTIAL
from .sweep import Call

PADDED_LANES = tl.constexpr(128)  # a list's lanes are padded to a multiple of this, so that any tile fits


class Run(NamedTuple):
    """Some consecutive lists, each of one token and the heads that share it."""

    first: Int32
    count: Int32
    padded_tiles: Int32  # of `PADDED_LANES`, in a list


class Factors(NamedTuple):
    """Each is contiguous `[lists of the run, sharers, lanes]`."""

    grad_scores: AlignedPointer
    weights: AlignedPointer
    run: Run


class Factor(NamedTuple):
    data: AlignedPointer
    run: Run


@dataclass(frozen=True)
class Adding(Constant):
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


@triton.jit
def own_list(run: Run, place: tl.tensor, call: Call, static: tl.constexpr) -> tl.tuple:
    """Returns what `own_token` does, for a place in the run, and where its rows start among the factors."""
    own, listed = own_token(run.first * tiles_of_a_token(static.sharers, static.outer) + place, call, static)
    row = place // tiles_of_a_token(static.sharers, static.outer) * static.sharers + own.h % static.sharers
    return own, listed, row.to(tl.int64) * run.padded_tiles * PADDED_LANES


@triton.jit
def lanes_of(tile: Gathered, static: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tile.start, static.inner) + tl.arange(0, static.inner)[None, :]


@triton.jit
def _add_tile(nothing: tl.tensor, held: tl.tuple, tile: Gathered, kind: tl.constexpr, static: tl.constexpr) -> tl.tensor:
    factors, rows, sums, columns, own = held
    factor = tl.load(factors + lanes_of(tile, static), own.exists, other=0.0)
    products = tl.dot(tl.trans(factor), rows, input_precision=static.precision)
    into = rows_at(sums, own.b, own.kv_head, tile.positions[:, None], static.wide) + columns
    tl.atomic_add(into, products, tile.exists[:, None] & (columns < static.width), sem="relaxed")
    return nothing


@triton.jit
def _columns_of(source: View, own: Queries, columns: tl.tensor, static: tl.constexpr) -> tl.tensor:
    at = rows_at(source, own.b, own.h, own.q, static.wide) + columns
    return tl.load(at, own.exists & (columns < static.width), other=0.0)


@triton.jit
def add_to_keys(factor: Factor, source: View, sums: View, call: Call, static: tl.constexpr) -> None:
    """Adds `factor.T @ source` to float32 sums. The whole run takes the same columns, whose sums so stay in L2."""
    places = factor.run.count * tiles_of_a_token(static.sharers, static.outer)
    columns = tl.program_id(0) // places * static.columns + tl.arange(0, static.columns)[None, :]
    own, listed, starts = own_list(factor.run, tl.program_id(0) % places, call, static)
    held = factor.data + starts, _columns_of(source, own, columns, static), sums, columns, own
    sweep_items(_add_tile, tl.zeros((), tl.int32), held, listed, keys_of, call.kv_len, PARTIAL, static)
