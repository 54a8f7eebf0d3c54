"""The weights pass: `exp(score - lse)` for each pair, or summed for each key or for each entry of an index mask."""

from typing import NamedTuple

import triton
import triton.language as tl

from ....runtime.triton_launcher import Pointer
from . import rows
from .forward import LN2, Operands, own_queries, statistics_at
from .normaliser import where_shown
from .rows import rows_at
from .schedule import FULL
from .sweep import Call, Position, Tile, keys_in, logits_of, own_keys, sweep, sweep_queries

_PARTIAL_SUMS = tl.constexpr(8)  # of each key. Threads hold a product's columns in eights, so they exchange none.


class Weighing(NamedTuple):
    """Both are contiguous. A row that weighs nothing has an lse of `+inf`. `found` is 0 wherever the mask may skip."""

    lse: Pointer
    found: Pointer


@triton.jit
def _weights(
    products: tl.tensor,
    shift: tl.tensor,
    call: Call,
    at: Position,
    tile: Tile,
    kind: tl.constexpr,
    static: tl.constexpr,
) -> tl.tensor:
    """The scores take their natural units just as the forward pass's maximum did, so that a huge one cancels."""
    logits = logits_of(products, call, at, tile, kind, static)
    weights = tl.exp2((logits * (static.mods.factor(call.captures, call.scale) * LN2) - shift) * (1 / LN2))
    return weights if kind == FULL else where_shown(logits, weights)


@triton.jit
def _meet_keys(carried: tl.tensor, held: tl.tuple, tile: Tile, kind: tl.constexpr, static: tl.constexpr) -> tl.tensor:
    inputs, found, call, own, query, shift = held
    kv = tile.positions
    key = rows.load(
        rows_at(inputs.key, own.b, own.kv_head, kv[:, None], static.wide), tile.exists[:, None], static.qk_width
    )
    at = Position(own.b, own.h, own.q, kv[None, :])
    weights = _weights(rows.all_pairs(query, key, static), shift, call, at, tile, kind, static)
    if static.weights == "pair":
        row = statistics_at(call, own.b, own.h, own.q)
        tl.store(found + row * call.kv_len + kv[None, :], weights, own.exists & tile.exists[None, :])
    else:
        by_key = tl.sum(tl.where(own.exists, weights, 0.0), 0)
        carried = _store_by_entry(found, call.blocks.count, by_key, carried, tile.start, static)
    return carried


@triton.jit
def _store_by_entry(
    found: tl.tensor, count: tl.tensor, by_key: tl.tensor, carried: tl.tensor, start: tl.tensor, static: tl.constexpr
) -> tl.tensor:
    """Stores this program's sum for each entry in a tile. That of an entry with several tiles is `carried` along."""
    found += tl.program_id(0).to(tl.int64) * count
    if static.pitch >= static.inner:
        carried = tl.where(start % static.pitch == 0, 0.0, carried) + tl.sum(by_key)
        tl.store(found + start // static.pitch, carried)
    else:
        entries: tl.constexpr = static.inner // static.pitch
        places = start // static.pitch + tl.arange(0, entries)
        tl.store(found + places, tl.sum(tl.reshape(by_key, (entries, static.pitch)), 1), places < count)
    return carried


@triton.jit
def weigh_rows(inputs: Operands, weighing: Weighing, call: Call, static: tl.constexpr) -> None:
    """Finds the weight of each pair, or else a row of sums by entry for each program."""
    own, listed = own_queries(call, static)
    query = rows.load(rows_at(inputs.query, own.b, own.h, own.q, static.wide), own.exists, static.qk_width)
    shift = tl.load(weighing.lse + statistics_at(call, own.b, own.h, own.q), own.exists, other=float("inf"))
    held = inputs, weighing.found, call, own, query, shift
    sweep(_meet_keys, tl.zeros((), tl.float32), held, listed, call.kv_len, static)


@triton.jit
def _meet_queries(sums: tl.tensor, held: tl.tuple, tile: Tile, kind: tl.constexpr, static: tl.constexpr) -> tl.tensor:
    inputs, weighing, call, b, h, kv, key = held
    q = tile.positions
    query = rows.load(rows_at(inputs.query, b, h, q[:, None], static.wide), tile.exists[:, None], static.qk_width)
    # A thread has a load for each of its columns, and constant offsets spare each an addition.
    start, offsets = (0, q) if static.entry_size else (tile.start, tl.arange(0, static.inner))
    shift = tl.load(weighing.lse + statistics_at(call, b, h, start) + offsets, tile.exists, other=float("inf"))[None, :]
    at = Position(b, h, q[None, :], kv)
    weights = _weights(rows.all_pairs(key, query, static), shift, call, at, tile, kind, static)
    return sums + tl.sum(tl.reshape(weights, (static.outer, static.inner // _PARTIAL_SUMS, _PARTIAL_SUMS)), 1)


@triton.jit
def weigh_keys(inputs: Operands, weighing: Weighing, call: Call, static: tl.constexpr) -> None:
    """Sums the weights that one head gives to a tile of keys."""
    tile, owner = own_keys(call, static)
    kv, exists = keys_in(tile, call, static)
    b, h = owner // call.heads, owner % call.heads
    key = rows.load(rows_at(inputs.key, b, h // call.group, kv, static.wide), exists, static.qk_width)
    held = inputs, weighing, call, b, h, tl.minimum(kv, call.kv_len - 1), key
    sums = tl.zeros((static.outer, _PARTIAL_SUMS), tl.float32)
    sums = sweep_queries(_meet_queries, sums, held, call, b, h, tile, static)
    tl.store(weighing.found + owner.to(tl.int64) * call.kv_len + kv, tl.sum(sums, 1)[:, None], exists)
