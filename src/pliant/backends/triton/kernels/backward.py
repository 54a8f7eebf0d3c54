"""Two kernels that each rebuild the weights: one owns queries, and the other keys, so neither needs an atomic.

Where an index mask's entries are too narrow to make a tile of keys, the first may leave every sum to `listed_keys.py`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ....runtime.triton_launcher import AlignedPointer, Int32, Pointer
from . import rows
from .dropout import pattern_of, regained, thinned
from .forward import Operands, Queries, own_queries, statistics_at, values_of
from .listed_keys import lanes_of, own_list
from .normaliser import centred, shift_of, through_weights, weights_of, where_shown
from .rows import SPAN, View, rows_at
from .scatter import add_amounts, amounts_of
from .sweep import Call, Position, Tile, TileList, keys_in, logits_of, own_keys, sweep, sweep_queries


class Incoming(NamedTuple):
    """What the forward pass and autograd give. The statistics are contiguous."""

    out: View
    grad_out: View
    lse: Pointer
    grad_lse: Pointer
    has_grad_lse: Int32


class RowTerms(NamedTuple):
    """Two numbers for each query. The first kernel leaves them to the second in float32 `[B, H, spans, SPAN]`."""

    shift: AlignedPointer  # a weight is `exp2(logit * factor - shift)`
    delta: AlignedPointer  # the weighted mean of the weights' gradients, less the gradient of the lse


class KeyGradients(NamedTuple):
    key: View
    value: View
    batch: Int32  # 1, if the keys broadcast


@triton.jit
def _terms_at(terms: RowTerms, call: Call, b: tl.tensor, h: tl.tensor, q: tl.tensor) -> RowTerms:
    first = (b.to(tl.int64) * call.heads + h) * tl.cdiv(call.q_len, SPAN) * SPAN
    return RowTerms(terms.shift + first + q, terms.delta + first + q)


@triton.jit
def through_mod(
    grad: tl.tensor, products: tl.tensor, logits: tl.tensor, call: Call, at: Position, static: tl.constexpr
) -> tl.tensor:
    """Returns the gradient of `q . k`, but for `gain`, a factor that is the same throughout the call and is applied
    last.
    """
    if static.is_linear:
        return grad
    else:
        slopes = static.mods.slope(call.captures, *at, products, call.scale, grad)
        return where_shown(logits, slopes)  # elsewhere, a mod's derivative may be anything, NaN too


@triton.jit
def rebuild(held: tl.tuple, tile: Tile, kind: tl.constexpr, static: tl.constexpr) -> tl.tuple:
    """Returns the weights of some queries for one tile of keys, and their gradients."""
    inputs, call, own, query, grad_out, shift, pattern = held
    kv, exists = tile.positions[:, None], tile.exists[:, None]
    key = rows.load(rows_at(inputs.key, own.b, own.kv_head, kv, static.wide), exists, static.qk_width)
    value = values_of(inputs, own, key, kv, exists, static)
    at = Position(own.b, own.h, own.q, tile.positions[None, :])
    products = rows.all_pairs(query, key, static)
    logits = logits_of(products, call, at, tile, kind, static)
    weights = weights_of(logits, shift, call, static)
    grad_weights = thinned(rows.all_pairs(grad_out, value, static), pattern, at, static)
    return key, at, products, logits, weights, regained(grad_weights, call.dropout, static)


@triton.jit
def _add_to_mean(mean: tl.tensor, held: tl.tuple, tile: Tile, kind: tl.constexpr, static: tl.constexpr) -> tl.tensor:
    _, _, _, _, weights, grad_weights = rebuild(held, tile, kind, static)
    return mean + tl.sum(weights * grad_weights, 1)


@triton.jit
def _mean_gradient(incoming: Incoming, held: tl.tuple, listed: TileList, static: tl.constexpr) -> tl.tensor:
    """Returns delta, the weighted mean of the weights' gradients in each row. It equals `out . grad_out`.

    But `out` has been rounded. That error is the same along a row, so it would pile up in the gradient of a capture.
    """
    _, call, own, _, grad_out, _, _ = held
    if len(static.scatters) > 0 and grad_out[0].dtype != tl.float32 and static.has_all_keys:
        return sweep(_add_to_mean, tl.zeros((static.outer,), tl.float32), held, listed, call.kv_len, static)[:, None]
    else:
        return mean_from_output(incoming, own, grad_out, static)


@triton.jit
def mean_from_output(incoming: Incoming, own: Queries, grad_out: tl.tuple, static: tl.constexpr) -> tl.tensor:
    out = rows.load(rows_at(incoming.out, own.b, own.h, own.q, static.wide), own.exists, static.v_width)
    mean = tl.zeros((static.outer,), tl.float32)
    for part in tl.static_range(len(out)):
        mean += tl.sum(out[part].to(tl.float32) * grad_out[part].to(tl.float32), 1)
    return mean[:, None]


@triton.jit
def row_terms(incoming: Incoming, call: Call, own: Queries) -> tl.tuple:
    """Returns each query's shift, which is infinite if it has no gradient, and the gradient of its lse."""
    row = statistics_at(call, own.b, own.h, own.q)
    shift = shift_of(tl.load(incoming.lse + row, own.exists, other=float("-inf")))
    return shift, tl.load(incoming.grad_lse + row, incoming.has_grad_lse != 0, other=0.0)


@triton.jit
def _meet_keys(sums: tl.tuple, held: tl.tuple, tile: Tile, kind: tl.constexpr, static: tl.constexpr) -> tl.tuple:
    rebuilding, call, own, delta, totals, starts = held
    key, at, products, logits, weights, grad_weights = rebuild(rebuilding, tile, kind, static)
    grad = through_weights(centred(grad_weights, delta, static), logits, weights, static)
    for index in tl.static_range(len(static.scatters)):
        amounts = amounts_of(grad, own.exists & (logits != float("-inf")), products, call, at, index, static)
        add_amounts(totals, amounts, products, call, at, tile.start, index, static)
    raw = through_mod(grad, products, logits, call, at, static)
    if static.adds_to_keys:
        factors, lanes = totals[len(totals) - 1], starts + lanes_of(tile, static)
        kept = regained(thinned(weights, rebuilding[len(rebuilding) - 1], at, static), call.dropout, static)
        tl.store(factors.grad_scores + lanes, raw * static.mods.gain(call.captures, call.scale), own.exists)
        tl.store(factors.weights + lanes, kept, own.exists)
        return sums
    else:
        return rows.add_weighted(sums, raw, key, static)


@triton.jit
def query_gradients(
    inputs: Operands,
    incoming: Incoming,
    terms: RowTerms,
    grad_query: View,
    totals: tl.tuple,
    call: Call,
    static: tl.constexpr,
) -> None:
    """Finds dQ or its `Factors`, and fills `terms`. `totals` has the captures' gradients, and then any `Factors`."""
    if static.adds_to_keys:
        own, listed, starts = own_list(totals[len(totals) - 1].run, tl.program_id(0), call, static)
    else:
        own, listed = own_queries(call, static)
        starts = 0
    query = rows.load(rows_at(inputs.query, own.b, own.h, own.q, static.wide), own.exists, static.qk_width)
    grad_out = rows.load(rows_at(incoming.grad_out, own.b, own.h, own.q, static.wide), own.exists, static.v_width)
    shift, grad_lse = row_terms(incoming, call, own)
    rebuilding = inputs, call, own, query, grad_out, shift, pattern_of(call.dropout, own.b * call.heads + own.h, static)
    delta = 0.0
    if static.softmax:
        delta = _mean_gradient(incoming, rebuilding, listed, static) - grad_lse
        kept = _terms_at(terms, call, own.b, own.h, own.q)
        tl.store(kept.shift, shift, own.exists)
        tl.store(kept.delta, delta, own.exists)

    held = rebuilding, call, own, delta, totals, starts
    sums = sweep(_meet_keys, rows.zeros(static.outer, static.qk_width), held, listed, call.kv_len, static)
    if not static.adds_to_keys:
        sums = rows.scaled(sums, static.mods.gain(call.captures, call.scale))
        rows.store(rows_at(grad_query, own.b, own.h, own.q, static.wide), own.exists, sums, static.qk_width)


@triton.jit
def _meet_queries(sums: tl.tuple, held: tl.tuple, tile: tl.tuple, kind: tl.constexpr, static: tl.constexpr) -> tl.tuple:
    """Adds one tile of queries to dK and dV.

    The scores are transposed, a row for each key, so that they feed both sums as they are. The tile is a `Tile`, or
    else `Gathered` from several tokens and heads.
    """
    by_key, by_value = sums
    inputs, incoming, terms, call, b, h, kv, key, value, pattern = held
    q, exists = tile.positions[:, None], tile.exists[:, None]
    head = h + tile.within[:, None] if static.entry_size else h
    query = rows.load(rows_at(inputs.query, b, head, q, static.wide), exists, static.qk_width)
    grad_out = rows.load(rows_at(incoming.grad_out, b, head, q, static.wide), exists, static.v_width)
    if static.entry_size:
        kept = _terms_at(terms, call, b, h + tile.within, tile.positions)
        at = Position(b, h + tile.within[None, :], tile.positions[None, :], kv)
        pattern = pattern_of(call.dropout, b * call.heads + at.h, static)
    else:
        kept = _terms_at(terms, call, b, h, tile.start + tl.arange(0, static.inner))
        at = Position(b, h, tile.positions[None, :], kv)

    products = rows.all_pairs(key, query, static)
    logits = logits_of(products, call, at, tile, kind, static)
    weights = weights_of(logits, tl.load(kept.shift, tile.exists, other=0.0)[None, :], call, static)
    grad_weights = regained(thinned(rows.all_pairs(value, grad_out, static), pattern, at, static), call.dropout, static)
    delta = tl.load(kept.delta, tile.exists, other=0.0)[None, :]
    grad = through_weights(centred(grad_weights, delta, static), logits, weights, static)
    by_value = rows.add_weighted(by_value, thinned(weights, pattern, at, static), grad_out, static)
    return rows.add_weighted(by_key, through_mod(grad, products, logits, call, at, static), query, static), by_value


@triton.jit
def _sum_over_readers(
    inputs: Operands, incoming: Incoming, terms: RowTerms, call: Call, own: tl.tuple, static: tl.constexpr
) -> tl.tuple:
    """Sums dK and dV over every head and batch entry that reads these keys."""
    first_b, entries, kv_head, tile, kv, key, value = own
    sums = rows.zeros(static.outer, static.qk_width), rows.zeros(static.outer, static.v_width)
    for reader in range(0, entries * call.group, static.sharers):
        b, h = first_b + reader // call.group, kv_head * call.group + reader % call.group
        held = inputs, incoming, terms, call, b, h, kv, key, value, pattern_of(call.dropout, b * call.heads + h, static)
        sums = sweep_queries(_meet_queries, sums, held, call, b, h, tile, static)
    return sums


@triton.jit
def key_gradients(
    inputs: Operands, incoming: Incoming, terms: RowTerms, grads: KeyGradients, call: Call, static: tl.constexpr
) -> None:
    tile, owner = own_keys(call, static)
    b, kv_head = owner // (call.heads // call.group), owner % (call.heads // call.group)
    kv, exists = keys_in(tile, call, static)
    key = rows.load(rows_at(inputs.key, b, kv_head, kv, static.wide), exists, static.qk_width)
    value = rows.load(rows_at(inputs.value, b, kv_head, kv, static.wide), exists, static.v_width)

    own = b, call.batch // grads.batch, kv_head, tile, tl.minimum(kv, call.kv_len - 1), key, value
    by_key, by_value = _sum_over_readers(inputs, incoming, terms, call, own, static)
    by_value = [regained(part, call.dropout, static) for part in by_value]
    rows.store(rows_at(grads.value, b, kv_head, kv, static.wide), exists, by_value, static.v_width)
    if static.twice:  # the compiler drops the unused sum from each sweep, so that the registers hold one at a time
        by_key, by_value = _sum_over_readers(inputs, incoming, terms, call, own, static)
    by_key = rows.scaled(by_key, static.mods.gain(call.captures, call.scale))
    rows.store(rows_at(grads.key, b, kv_head, kv, static.wide), exists, by_key, static.qk_width)
