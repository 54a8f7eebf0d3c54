"""The forward-mode pass: one sweep that rebuilds the weights, and sums the tangents of the output and of lse."""

from typing import NamedTuple

import triton
import triton.language as tl

from ....runtime.triton_launcher import Pointer
from . import rows
from .dropout import pattern_of, regained, thinned
from .forward import Operands, Queries, own_queries, statistics_at, values_of
from .normaliser import shift_of, through_weights, weights_of, where_shown
from .rows import View, rows_at
from .sweep import Call, Position, Tile, logits_of, sweep


class RowResults(NamedTuple):
    """The output and a contiguous lse, or their tangents."""

    out: View
    lse: Pointer


@triton.jit
def _product_tangents(
    tangents: Operands, own: Queries, queries: tl.tuple, key: tl.tuple, tile: Tile, static: tl.constexpr
) -> tl.tensor:
    """Returns `dq . k + q . dk`, as one product of longer rows."""
    query, query_tangent = queries
    if static.moves_key:
        at = rows_at(tangents.key, own.b, own.kv_head, tile.positions[:, None], static.wide)
        key_tangent = rows.load(at, tile.exists[:, None], static.qk_width)
        if static.moves_query:
            return rows.all_pairs(query_tangent + query, key + key_tangent, static)
        else:
            return rows.all_pairs(query, key_tangent, static)
    elif static.moves_query:
        return rows.all_pairs(query_tangent, key, static)
    else:
        return tl.zeros((static.outer, static.inner), tl.float32)


@triton.jit
def _meet_keys(state: tl.tuple, held: tl.tuple, tile: Tile, kind: tl.constexpr, static: tl.constexpr) -> tl.tuple:
    mean, sums = state
    inputs, tangents, call, own, queries, shift, pattern = held
    kv, exists = tile.positions[:, None], tile.exists[:, None]
    key = rows.load(rows_at(inputs.key, own.b, own.kv_head, kv, static.wide), exists, static.qk_width)
    at = Position(own.b, own.h, own.q, tile.positions[None, :])
    products = rows.all_pairs(queries[0], key, static)
    moved = _product_tangents(tangents, own, queries, key, tile, static)
    logits = logits_of(products, call, at, tile, kind, static)
    weights = weights_of(logits, shift, call, static)
    moved = where_shown(logits, static.mods.tangent(call.captures, *at, products, call.scale, moved))
    moved = through_weights(moved, logits, weights, static)

    value = values_of(inputs, own, key, kv, exists, static)
    sums = rows.add_weighted(sums, thinned(moved, pattern, at, static), value, static)
    if static.moves_value:
        value_tangent = rows.load(rows_at(tangents.value, own.b, own.kv_head, kv, static.wide), exists, static.v_width)
        sums = rows.add_weighted(sums, thinned(weights, pattern, at, static), value_tangent, static)
    return mean + tl.sum(moved, 1) if static.softmax else mean, sums


@triton.jit
def push_tangents(
    inputs: Operands, tangents: Operands, primal: RowResults, results: RowResults, call: Call, static: tl.constexpr
) -> None:
    """An input stands in for its own absent tangent, and is not read as one."""
    own, listed = own_queries(call, static)
    row = statistics_at(call, own.b, own.h, own.q)
    query = rows.load(rows_at(inputs.query, own.b, own.h, own.q, static.wide), own.exists, static.qk_width)
    query_tangent = rows.load(rows_at(tangents.query, own.b, own.h, own.q, static.wide), own.exists, static.qk_width)
    shift = shift_of(tl.load(primal.lse + row, own.exists, other=float("-inf")))
    pattern = pattern_of(call.dropout, own.b * call.heads + own.h, static)

    held = inputs, tangents, call, own, (query, query_tangent), shift, pattern
    state = tl.zeros((static.outer,), tl.float32), rows.zeros(static.outer, static.v_width)
    mean, sums = sweep(_meet_keys, state, held, listed, call.kv_len, static)
    sums = [regained(part, call.dropout, static) for part in sums]
    if static.softmax:
        out = rows.load(rows_at(primal.out, own.b, own.h, own.q, static.wide), own.exists, static.v_width)
        sums = rows.add_scaled(sums, out, -mean[:, None])
    tl.store(results.lse + row, mean[:, None], own.exists)
    rows.store(rows_at(results.out, own.b, own.h, own.q, static.wide), own.exists, sums, static.v_width)
