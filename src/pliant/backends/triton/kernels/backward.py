"""Two kernels that each rebuild the weights: one owns queries, and the other keys, so neither needs an atomic."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ....runtime.triton_launcher import AlignedPointer, Int32, Pointer
from . import rows
from .dropout import pattern_of, regained, thinned
from .forward import Inputs, own_queries, statistics_at
from .rows import SPAN, View, rows_at
from .scatter import scatter
from .sweep import Call, Position, Route, Tile, logits_of, own_tile, route_of, sweep

LOG2E = tl.constexpr(math.log2(math.e))


class Seeds(NamedTuple):
    """What the forward pass and autograd give. The statistics are contiguous."""

    out: View
    grad_out: View
    lse: Pointer
    grad_lse: Pointer
    has_grad_lse: Int32


class RowTerms(NamedTuple):
    """Two numbers for each query. The first kernel leaves them to the second in float32 `[B, H, spans, SPAN]`."""

    shift: AlignedPointer  # a weight is `exp2(logit * factor - shift)`
    expected: AlignedPointer  # the weighted mean of the weights' gradients, less the gradient of the lse


class KeyGradients(NamedTuple):
    key: View
    value: View
    batch: Int32  # 1, if the keys broadcast


@triton.jit
def _terms_at(terms: RowTerms, call: Call, b: tl.tensor, h: tl.tensor, q: tl.tensor) -> RowTerms:
    first = (b.to(tl.int64) * call.heads + h) * tl.cdiv(call.q_len, SPAN) * SPAN
    return RowTerms(terms.shift + first + q, terms.expected + first + q)


@triton.jit
def _weights(logits: tl.tensor, shift: tl.tensor, call: Call, spec: tl.constexpr) -> tl.tensor:
    return tl.exp2(logits * spec.mods.factor(call.captures, call.scale) - shift)


@triton.jit
def _through_mod(
    grad: tl.tensor, products: tl.tensor, logits: tl.tensor, call: Call, at: Position, spec: tl.constexpr
) -> tl.tensor:
    """The gradient of `q . k`, but for `gain`, a factor that is the same throughout the call and is applied last."""
    if spec.is_linear:
        return grad
    else:
        slopes = spec.mods.slope(call.captures, *at, products, call.scale, grad)
        return tl.where(logits == float("-inf"), 0.0, slopes)  # there, a mod's derivative may be anything, NaN too


@triton.jit
def _against_keys(held: tl.tuple, tile: Tile, kind: tl.constexpr, spec: tl.constexpr) -> tl.tuple:
    inputs, call, own, query, grad_out, shift, pattern = held
    kv, exists = tile.positions[:, None], tile.exists[:, None]
    key = rows.load(rows_at(inputs.key, own.b, own.kv_head, kv, spec.wide), exists, spec.qk_width)
    value = rows.load(rows_at(inputs.value, own.b, own.kv_head, kv, spec.wide), exists, spec.v_width)
    at = Position(own.b, own.h, own.q, tile.positions[None, :])
    products = rows.all_pairs(query, key, spec)
    logits = logits_of(products, call, at, tile, kind, spec)
    weights = _weights(logits, shift, call, spec)
    grad_weights = thinned(rows.all_pairs(grad_out, value, spec), pattern, at, spec)
    return key, at, products, logits, weights, regained(grad_weights, call.dropout, spec)


@triton.jit
def _add_to_mean(mean: tl.tensor, held: tl.tuple, tile: Tile, kind: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    _, _, _, _, weights, grad_weights = _against_keys(held, tile, kind, spec)
    return mean + tl.sum(weights * grad_weights, 1)


@triton.jit
def _mean_gradient(seeds: Seeds, held: tl.tuple, route: Route, spec: tl.constexpr) -> tl.tensor:
    """The weighted mean of the weights' gradients in each row. It equals `out . grad_out`.

    But `out` has been rounded. That error is the same along a row, so it would pile up in the gradient of a capture.
    """
    _, call, own, _, grad_out, _, _ = held
    mean = tl.zeros((spec.outer,), tl.float32)
    if len(spec.scatters) > 0 and grad_out[0].dtype != tl.float32:
        mean = sweep(_add_to_mean, mean, held, route, call.kv_len, spec)
    else:
        out = rows.load(rows_at(seeds.out, own.b, own.h, own.q, spec.wide), own.exists, spec.v_width)
        for part in tl.static_range(len(out)):
            mean += tl.sum(out[part].to(tl.float32) * grad_out[part].to(tl.float32), 1)
    return mean[:, None]


@triton.jit
def _meet_keys(sums: tl.tuple, held: tl.tuple, tile: Tile, kind: tl.constexpr, spec: tl.constexpr) -> tl.tuple:
    rebuilding, call, own, expected, totals = held
    key, at, products, logits, weights, grad_weights = _against_keys(rebuilding, tile, kind, spec)
    grad = weights * (grad_weights - expected)
    for index in tl.static_range(len(spec.scatters)):
        scatter(totals, grad, own.exists & (logits != float("-inf")), products, call, at, tile.start, index, spec)
    return rows.add_weighted(sums, _through_mod(grad, products, logits, call, at, spec), key, spec)


@triton.jit
def query_gradients(
    inputs: Inputs, seeds: Seeds, terms: RowTerms, grad_query: View, totals: tl.tuple, call: Call, spec: tl.constexpr
) -> None:
    """Also fills `terms`, and adds to `totals`, the gradients of the captures."""
    own, route = own_queries(call, spec)
    query = rows.load(rows_at(inputs.query, own.b, own.h, own.q, spec.wide), own.exists, spec.qk_width)
    grad_out = rows.load(rows_at(seeds.grad_out, own.b, own.h, own.q, spec.wide), own.exists, spec.v_width)
    row = statistics_at(call, own.b, own.h, own.q)
    lse, grad_lse = tl.load(seeds.lse + row), tl.load(seeds.grad_lse + row, seeds.has_grad_lse != 0, other=0.0)
    margin = tl.where(tl.abs(lse) > 2.0**24, tl.abs(lse) * 2.0**-21, 0.0)  # so coarse an lse could let weights overflow
    shift = tl.where(lse == float("-inf"), float("inf"), (lse + margin) * LOG2E)
    rebuilding = inputs, call, own, query, grad_out, shift, pattern_of(call.dropout, own.b * call.heads + own.h, spec)
    expected = _mean_gradient(seeds, rebuilding, route, spec) - grad_lse
    kept = _terms_at(terms, call, own.b, own.h, own.q)
    tl.store(kept.shift, shift, own.exists)
    tl.store(kept.expected, expected, own.exists)

    held = rebuilding, call, own, expected, totals
    sums = sweep(_meet_keys, rows.zeros(spec.outer, spec.qk_width), held, route, call.kv_len, spec)
    sums = rows.scaled(sums, spec.mods.gain(call.captures, call.scale))
    rows.store(rows_at(grad_query, own.b, own.h, own.q, spec.wide), own.exists, sums, spec.qk_width)


@triton.jit
def _meet_queries(sums: tl.tuple, held: tl.tuple, tile: Tile, kind: tl.constexpr, spec: tl.constexpr) -> tl.tuple:
    """The scores are transposed, a row for each key, so that they feed both sums as they are."""
    by_key, by_value = sums
    inputs, seeds, terms, call, b, h, kv, key, value, pattern = held
    q, exists = tile.positions[:, None], tile.exists[:, None]
    query = rows.load(rows_at(inputs.query, b, h, q, spec.wide), exists, spec.qk_width)
    grad_out = rows.load(rows_at(seeds.grad_out, b, h, q, spec.wide), exists, spec.v_width)
    kept = _terms_at(terms, call, b, h, tile.start + tl.arange(0, spec.inner))
    at = Position(b, h, tile.positions[None, :], kv)

    products = rows.all_pairs(key, query, spec)
    logits = logits_of(products, call, at, tile, kind, spec)
    weights = _weights(logits, tl.load(kept.shift, tile.exists, other=0.0)[None, :], call, spec)
    grad_weights = regained(thinned(rows.all_pairs(value, grad_out, spec), pattern, at, spec), call.dropout, spec)
    grad = weights * (grad_weights - tl.load(kept.expected, tile.exists, other=0.0)[None, :])
    by_value = rows.add_weighted(by_value, thinned(weights, pattern, at, spec), grad_out, spec)
    return rows.add_weighted(by_key, _through_mod(grad, products, logits, call, at, spec), query, spec), by_value


@triton.jit
def _sum_over_readers(
    inputs: Inputs, seeds: Seeds, terms: RowTerms, call: Call, own: tl.tuple, spec: tl.constexpr
) -> tl.tuple:
    """Over every head and batch entry that reads these keys."""
    first_b, entries, kv_head, tile, kv, key, value = own
    sums = rows.zeros(spec.outer, spec.qk_width), rows.zeros(spec.outer, spec.v_width)
    for reader in range(entries * call.group):
        b, h = first_b + reader // call.group, kv_head * call.group + reader % call.group
        held = inputs, seeds, terms, call, b, h, kv, key, value, pattern_of(call.dropout, b * call.heads + h, spec)
        sums = sweep(_meet_queries, sums, held, route_of(call, b, h, tile, call.q_len, spec), call.q_len, spec)
    return sums


@triton.jit
def key_gradients(
    inputs: Inputs, seeds: Seeds, terms: RowTerms, grads: KeyGradients, call: Call, spec: tl.constexpr
) -> None:
    tile, owner = own_tile(tl.cdiv(call.kv_len, spec.outer))
    b, kv_head = owner // (call.heads // call.group), owner % (call.heads // call.group)
    kv = tile * spec.outer + tl.arange(0, spec.outer)[:, None]
    exists = kv < call.kv_len
    key = rows.load(rows_at(inputs.key, b, kv_head, kv, spec.wide), exists, spec.qk_width)
    value = rows.load(rows_at(inputs.value, b, kv_head, kv, spec.wide), exists, spec.v_width)

    own = b, call.batch // grads.batch, kv_head, tile, tl.minimum(kv, call.kv_len - 1), key, value
    by_key, by_value = _sum_over_readers(inputs, seeds, terms, call, own, spec)
    by_value = [regained(part, call.dropout, spec) for part in by_value]
    rows.store(rows_at(grads.value, b, kv_head, kv, spec.wide), exists, by_value, spec.v_width)
    if spec.twice:  # the compiler drops the unused sum from each sweep, so that the registers hold one at a time
        by_key, by_value = _sum_over_readers(inputs, seeds, terms, call, own, spec)
    by_key = rows.scaled(by_key, spec.mods.gain(call.captures, call.scale))
    rows.store(rows_at(grads.key, b, kv_head, kv, spec.wide), exists, by_key, spec.qk_width)
