"""The online softmax, for a tile of one head's queries or, in decoding, of a whole group's."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ....runtime.triton_launcher import Int32, Int64, Pointer
from . import float8, pages, rows
from .dropout import pattern_of, regained, thinned
from .gathered import entries_of, split_of
from .normaliser import where_shown
from .rows import View, rows_at
from .schedule import KINDS, bits_at
from .subtiles import sweep_subtiles
from .sweep import Call, Position, Tile, TileList, logits_of, own_tile, sweep, tile_list_of, tiles_in

LN2 = tl.constexpr(math.log(2))


class Operands(NamedTuple):
    query: View
    key: View  # or a `PagedView`
    value: View


class Statistic(NamedTuple):
    """A float32 for each row. Several can lie in one allocation, which spares the host time."""

    data: Pointer
    start: Int64  # negative if nobody wants it


class Results(NamedTuple):
    """In decoding, the batch dimension counts splits, then batch entries. The statistics are contiguous.

    A split's lse is relative to its maximum, which if it were huge would swallow the rest.
    The sinks join whichever results are final, and so are counted once. A flag saves a second compile of the kernel.
    """

    out: View
    lse: Statistic
    max_scores: Statistic
    sinks: Pointer
    has_sinks: Int32
    splits: Int32


class Queries(NamedTuple):
    """A program's rows. `h` may differ from row to row, and is then a column as `q` and `exists` are.

    Under an index mask the rows are heads of one token, and `q` is a scalar.
    """

    b: tl.tensor
    kv_head: tl.tensor
    h: tl.tensor
    q: tl.tensor
    exists: tl.tensor


@triton.jit
def _as_operand(parts: tl.tuple, dtype: tl.constexpr, static: tl.constexpr) -> tl.tuple:
    return float8.widened(parts, dtype) if static.float8 != "" else parts


@triton.jit
def values_of(
    inputs: Operands, own: Queries, key: tl.tuple, kv: tl.tensor, exists: tl.tensor, static: tl.constexpr
) -> tl.tuple:
    if static.value_is_key:
        return rows.leading(key, static.v_width)
    else:
        starts = rows_at(inputs.value, own.b, own.kv_head, kv, static.wide)
        if static.pairs_values:
            return float8.load_in_pairs(starts, exists, static)
        else:
            return _as_operand(rows.load(starts, exists, static.v_width), key[0].dtype, static)


@triton.jit
def meet_keys(state: tl.tuple, held: tl.tuple, tile: Tile, kind: tl.constexpr, static: tl.constexpr) -> tl.tuple:
    peak, total, weighted = state
    inputs, call, own, query, unit, pattern = held
    kv, exists = tile.positions[:, None], tile.exists[:, None]
    source = own
    if static.page_size:
        page, kv, exists = pages.locate(inputs.key, own.b, kv, exists, static)
        source = Queries(page, own.kv_head, own.h, own.q, own.exists)
    key = rows.load(rows_at(inputs.key, source.b, own.kv_head, kv, static.wide), exists, static.qk_width)
    key = _as_operand(key, query[0].dtype, static)
    at = Position(own.b, own.h, own.q, tile.positions[None, :])
    products = rows.all_pairs(query, key, static)
    if query[0].dtype != inputs.query.data.dtype.element_ty:
        products *= unit
    logits = logits_of(products, call, at, tile, kind, static)

    if static.softmax:
        factor = static.mods.factor(call.captures, call.scale)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        # The shift goes first. Fused with the product, a huge one would not cancel.
        weights, shrink = tl.exp2((logits - shift[:, None]) * factor), tl.exp2((peak - shift) * factor)
    else:
        weights = where_shown(logits, logits)

    value = values_of(inputs, source, key, kv, exists, static)
    kept = thinned(weights, pattern, at, static)
    if static.softmax:
        weighted = rows.add_weighted(rows.scaled(weighted, shrink[:, None]), kept, value, static)
        return new_peak, total * shrink + tl.sum(weights, 1), weighted
    else:
        return peak, total, rows.add_weighted(weighted, kept, value, static)


@triton.jit
def begin(inputs: Operands, call: Call, own: Queries, static: tl.constexpr) -> tl.tuple:
    """Returns the first state of `meet_keys`, and what it holds. Without a softmax, peak and total stay 0 and 1."""
    query = rows.load(rows_at(inputs.query, own.b, own.h, own.q, static.wide), own.exists, static.qk_width)
    unit = 1.0
    if static.float8 != "" and query[0].dtype == tl.bfloat16:
        query, unit = float8.in_float16(query)
    zeros = tl.zeros((static.outer,), tl.float32)
    peak, total = (zeros + float("-inf"), zeros) if static.softmax else (zeros, zeros + 1)
    sums = float8.zeros_in_pairs(static) if static.pairs_values else rows.zeros(static.outer, static.v_width)
    pattern = pattern_of(call.dropout, own.b * call.heads + own.h, static)
    return (peak, total, sums), (inputs, call, own, query, unit, pattern)


@triton.jit
def _attend(
    inputs: Operands,
    results: Results,
    call: Call,
    own: Queries,
    listed: TileList,
    split: tl.tensor,
    static: tl.constexpr,
) -> None:
    state, held = begin(inputs, call, own, static)
    if static.subtile < static.inner:
        state = sweep_subtiles(meet_keys, state, held, listed, call.kv_len, static)
    else:
        state = sweep(meet_keys, state, held, listed, call.kv_len, static)
    finish(results, call, own, state, split, static)


@triton.jit
def finish(results: Results, call: Call, own: Queries, state: tl.tuple, split: tl.tensor, static: tl.constexpr) -> None:
    peak, total, weighted = state
    if static.pairs_values:
        weighted = float8.in_column_order(weighted)
    peak, total = peak[:, None] * (static.mods.factor(call.captures, call.scale) * LN2), total[:, None]
    if static.has_mask:
        is_live, is_full = bits_at(call.blocks, own.b, own.h, own.q, tl.zeros((), tl.int32), static)
        total = tl.where(is_full & ~is_live, float("nan"), total)  # the row's list had an entry past the grid
    b = split * call.batch + own.b
    factor = conclude(results, statistics_at(call, b, own.h, own.q), own.h, own.exists, peak, total)
    out = [tl.where(total == 0, 0.0, part) for part in rows.scaled(weighted, regained(factor, call.dropout, static))]
    rows.store(rows_at(results.out, b, own.h, own.q, static.wide), own.exists, out, static.v_width)


@triton.jit
def _keep(statistic: Statistic, row: tl.tensor, values: tl.tensor, exists: tl.tensor) -> None:
    if statistic.start >= 0:
        tl.store(statistic.data + statistic.start + row, values, exists)


@triton.jit
def conclude(
    results: Results, row: tl.tensor, h: tl.tensor, exists: tl.tensor, peak: tl.tensor, total: tl.tensor
) -> tl.tensor:
    """Stores the rows' statistics, and returns the factor that turns their weighted sums into their outputs.

    `total` is the sum of `exp(score - peak)`. It carries a NaN, which a maximum drops.
    """
    _keep(results.max_scores, row, tl.where(total == total, peak, total), exists)
    sink = tl.load(results.sinks + h, results.has_sinks != 0, other=float("-inf"))
    _, shift, shrink = raised(peak, sink)
    total = total * shrink + tl.exp(sink - shift)
    _keep(results.lse, row, tl.where(results.splits > 1, 0.0, shift) + tl.log(total), exists)
    return shrink / total


@triton.jit
def raised(peak: tl.tensor, other: tl.tensor) -> tl.tuple:
    """Returns the greater of two peaks, the shift for scores under it, and how sums under the first one shrink."""
    new_peak = tl.maximum(peak, other)
    shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
    return new_peak, shift, tl.where(peak == shift, 1.0, tl.exp(peak - shift))  # a fused product would not cancel


@triton.jit
def statistics_at(call: Call, b: tl.tensor, h: tl.tensor, q: tl.tensor) -> tl.tensor:
    return (b.to(tl.int64) * call.heads + h) * call.q_len + q


@triton.jit
def own_queries(call: Call, static: tl.constexpr) -> tl.tuple:
    """Returns this program's rows, and the list of keys for `sweep`."""
    if static.entry_size:
        return own_token(tl.program_id(0), call, static)
    else:
        return _own_run(call, static)


@triton.jit
def _own_run(call: Call, static: tl.constexpr) -> tl.tuple:
    """A tile of one head's queries. The last tiles start first: under most masks they see the most."""
    tiles = tl.cdiv(call.q_len, static.outer)
    turn, owner = own_tile(tiles)
    tile, b, h = tiles - 1 - turn, owner // call.heads, owner % call.heads
    q = tile * static.outer + tl.arange(0, static.outer)[:, None]
    own = Queries(b, h // call.group, h, tl.minimum(q, call.q_len - 1), q < call.q_len)
    return own, tile_list_of(call, b, h, tile, call.kv_len, static)


@triton.jit
def own_token(place: tl.tensor, call: Call, static: tl.constexpr) -> tl.tuple:
    """A tile of one token's heads. Its other tiles, and then the next tokens, run beside it and find its keys in L2."""
    tiles: tl.constexpr = tiles_in(static.sharers, static.outer)
    q, head = place // tiles % call.q_len, place // tiles // call.q_len * static.sharers
    b, first = head // call.heads, head % call.heads
    lanes = place % tiles * static.outer + tl.arange(0, static.outer)[:, None]
    own = Queries(b, first // call.group, first + tl.minimum(lanes, static.sharers - 1), q, lanes < static.sharers)
    return own, entries_of(call, b, first, q, static)


@triton.jit
def attend(inputs: Operands, results: Results, call: Call, static: tl.constexpr) -> None:
    own, listed = own_queries(call, static)
    _attend(inputs, results, call, own, listed, 0, static)


@triton.jit
def attend_to_entries(inputs: Operands, results: Results, call: Call, static: tl.constexpr) -> None:
    """Attends from a token to one split of its entries."""
    if static.starts_early:
        tl.extra.cuda.gdc_wait()
    split = tl.program_id(0) % results.splits
    own, whole = own_token(tl.program_id(0) // results.splits, call, static)
    _attend(inputs, results, call, own, split_of(whole, split, results.splits, static), split, static)


@triton.jit
def attend_to_split(inputs: Operands, results: Results, call: Call, static: tl.constexpr) -> None:
    """Attends from a tile of queries, with the heads that share their keys side by side, to one split of the keys."""
    if static.starts_early:
        tl.extra.cuda.gdc_wait()
    height, kv_heads = call.q_len * call.group, call.heads // call.group
    tiles = tl.cdiv(height, static.outer)
    tile, owner = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    kv_head, split, b = owner % kv_heads, owner // kv_heads % results.splits, owner // kv_heads // results.splits
    lanes = tile * static.outer + tl.arange(0, static.outer)[:, None]
    h, q = kv_head * call.group + lanes % call.group, tl.minimum(lanes // call.group, call.q_len - 1)

    row = tile * static.outer // (call.group * static.scheduled_queries) if static.scheduled_queries else 0
    whole = tile_list_of(call, b, kv_head, row, call.kv_len, static)
    live = whole.bounds[KINDS]
    entries_in_tile: tl.constexpr = static.inner // static.subtile
    per_split = tl.cdiv(live, results.splits * entries_in_tile) * entries_in_tile
    first, last = tl.minimum(split * per_split, live), tl.minimum((split + 1) * per_split, live)
    listed = TileList(whole.entries, [tl.minimum(tl.maximum(bound, first), last) for bound in whole.bounds])
    _attend(inputs, results, call, Queries(b, kv_head, h, q, lanes < height), listed, split, static)
