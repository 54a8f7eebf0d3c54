"""The online softmax, for a tile of one head's queries or, in decoding, of a whole group's."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ....runtime.triton_launcher import Int32, Pointer
from . import rows
from .dropout import pattern_of, regained, thinned
from .rows import View, rows_at
from .schedule import KINDS, bits_at
from .strips import sweep_strips
from .sweep import Call, Position, Route, Tile, logits_of, own_tile, route_of, sweep

LN2 = tl.constexpr(math.log(2))


class Inputs(NamedTuple):
    query: View
    key: View
    value: View


class Results(NamedTuple):
    """In decoding, the batch dimension counts splits, then batch entries. The statistics are contiguous.

    The sinks join whichever results are final, and so are counted once. A flag saves a second compile of the kernel.
    """

    out: View
    lse: Pointer
    max_scores: Pointer
    wants_max: Int32
    sinks: Pointer
    has_sinks: Int32
    splits: Int32


class Queries(NamedTuple):
    """A program's rows. `h` may differ from row to row, and is then a column as `q` and `exists` are."""

    b: tl.tensor
    kv_head: tl.tensor
    h: tl.tensor
    q: tl.tensor
    exists: tl.tensor


@triton.jit
def _meet_keys(state: tl.tuple, held: tl.tuple, tile: Tile, kind: tl.constexpr, spec: tl.constexpr) -> tl.tuple:
    peak, total, weighted = state
    inputs, call, own, query, pattern = held
    kv, exists = tile.positions[:, None], tile.exists[:, None]
    key = rows.load(rows_at(inputs.key, own.b, own.kv_head, kv, spec.wide), exists, spec.qk_width)
    at = Position(own.b, own.h, own.q, tile.positions[None, :])
    logits = logits_of(rows.all_pairs(query, key, spec), call, at, tile, kind, spec)

    factor = spec.mods.factor(call.captures, call.scale)
    new_peak = tl.maximum(peak, tl.max(logits, 1) * factor)
    shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
    weights, shrink = tl.exp2(logits * factor - shift[:, None]), tl.exp2(peak - shift)

    value = rows.load(rows_at(inputs.value, own.b, own.kv_head, kv, spec.wide), exists, spec.v_width)
    kept = thinned(weights, pattern, at, spec)
    weighted = rows.add_weighted(rows.scaled(weighted, shrink[:, None]), kept, value, spec)
    return new_peak, total * shrink + tl.sum(weights, 1), weighted


@triton.jit
def _attend(
    inputs: Inputs, results: Results, call: Call, own: Queries, route: Route, split: tl.tensor, spec: tl.constexpr
) -> None:
    query = rows.load(rows_at(inputs.query, own.b, own.h, own.q, spec.wide), own.exists, spec.qk_width)
    total = tl.zeros((spec.outer,), tl.float32)
    state = total + float("-inf"), total, rows.zeros(spec.outer, spec.v_width)
    held = inputs, call, own, query, pattern_of(call.dropout, own.b * call.heads + own.h, spec)
    if spec.strip < spec.inner:
        peak, total, weighted = sweep_strips(_meet_keys, state, held, route, call.kv_len, spec)
    else:
        peak, total, weighted = sweep(_meet_keys, state, held, route, call.kv_len, spec)

    peak, total = peak[:, None], total[:, None]
    if spec.has_mask:
        is_live, is_full = bits_at(call.blocks, own.b, own.h, own.q, tl.zeros((), tl.int32), spec)
        total = tl.where(is_full & ~is_live, float("nan"), total)  # the row's list had an entry past the grid
    b = split * call.batch + own.b
    factor = conclude(results, statistics_at(call, b, own.h, own.q), own.h, own.exists, peak * LN2, total)
    out = [tl.where(total == 0, 0.0, part) for part in rows.scaled(weighted, regained(factor, call.dropout, spec))]
    rows.store(rows_at(results.out, b, own.h, own.q, spec.wide), own.exists, out, spec.v_width)


@triton.jit
def conclude(
    results: Results, row: tl.tensor, h: tl.tensor, exists: tl.tensor, peak: tl.tensor, total: tl.tensor
) -> tl.tensor:
    """Stores the rows' statistics, and returns the factor that turns their weighted sums into their outputs.

    `total` is the sum of `exp(score - peak)`. It carries a NaN, which a maximum drops.
    """
    tl.store(results.max_scores + row, tl.where(total == total, peak, total), exists & (results.wants_max != 0))
    sink = tl.load(results.sinks + h, results.has_sinks != 0, other=float("-inf"))
    _, shift, shrink = raised(peak, sink)
    total = total * shrink + tl.exp(sink - shift)
    tl.store(results.lse + row, shift + tl.log(total), exists)
    return shrink / total


@triton.jit
def raised(peak: tl.tensor, other: tl.tensor) -> tl.tuple:
    """The greater of two peaks, what to subtract from scores under it, and how sums under the first one shrink."""
    new_peak = tl.maximum(peak, other)
    shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
    return new_peak, shift, tl.where(peak == shift, 1.0, tl.exp(peak - shift))  # a fused product would not cancel


@triton.jit
def statistics_at(call: Call, b: tl.tensor, h: tl.tensor, q: tl.tensor) -> tl.tensor:
    return (b.to(tl.int64) * call.heads + h) * call.q_len + q


@triton.jit
def own_queries(call: Call, spec: tl.constexpr) -> tl.tuple:
    """This program's tile of one head's queries. The last tiles start first: under most masks they see the most."""
    tiles = tl.cdiv(call.q_len, spec.outer)
    turn, owner = own_tile(tiles)
    tile, b, h = tiles - 1 - turn, owner // call.heads, owner % call.heads
    q = tile * spec.outer + tl.arange(0, spec.outer)[:, None]
    own = Queries(b, h // call.group, h, tl.minimum(q, call.q_len - 1), q < call.q_len)
    return own, route_of(call, b, h, tile, call.kv_len, spec)


@triton.jit
def attend(inputs: Inputs, results: Results, call: Call, spec: tl.constexpr) -> None:
    own, route = own_queries(call, spec)
    _attend(inputs, results, call, own, route, 0, spec)


@triton.jit
def attend_to_split(inputs: Inputs, results: Results, call: Call, spec: tl.constexpr) -> None:
    """The rows are all the queries of all the heads that share these keys, and they see one share of the live tiles."""
    if spec.starts_early:
        tl.extra.cuda.gdc_wait()
    height, kv_heads = call.q_len * call.group, call.heads // call.group
    tiles = tl.cdiv(height, spec.outer)
    tile, owner = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    kv_head, split, b = owner % kv_heads, owner // kv_heads % results.splits, owner // kv_heads // results.splits
    lanes = tile * spec.outer + tl.arange(0, spec.outer)[:, None]
    h, q = kv_head * call.group + lanes % call.group, tl.minimum(lanes // call.group, call.q_len - 1)

    whole = route_of(call, b, kv_head, 0, call.kv_len, spec)
    live = whole.bounds[KINDS]
    entries_in_tile: tl.constexpr = spec.inner // spec.strip
    share = tl.cdiv(live, results.splits * entries_in_tile) * entries_in_tile
    first, last = tl.minimum(split * share, live), tl.minimum((split + 1) * share, live)
    route = Route(whole.entries, [tl.minimum(tl.maximum(bound, first), last) for bound in whole.bounds])
    _attend(inputs, results, call, Queries(b, kv_head, h, q, lanes < height), route, split, spec)
