"""Kernels in which a program keeps one tile of positions, while batch entries or heads stream past it.

What the mods load without reading that axis is loaded once, and its gradient is summed in registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ....runtime.triton_launcher import Int32
from . import rows
from .backward import Incoming, mean_from_output, rebuild, row_terms, through_mod
from .dropout import pattern_of, regained, thinned
from .forward import Operands, Queries, Results, begin, finish, meet_keys
from .rows import View, rows_at
from .scatter import add_amounts, amounts_of
from .schedule import RAGGED, bits_at
from .sweep import Call, Position, Tile


class Share(NamedTuple):
    """A program's part of a call. Of `b` and `h`, the one that streams counts on from `first`."""

    first: tl.tensor
    steps: tl.tensor
    fixed: tl.tensor
    q: tl.tensor  # a column, which past the end repeats the last
    has_query: tl.tensor
    keys: Tile


class Streaming(NamedTuple):
    steps: Int32  # that a program takes


@triton.jit
def _own_share(call: Call, streaming: Streaming, static: tl.constexpr) -> Share:
    """Returns this program's tile and steps. The tiles of one slice start together, and so share its rows in L2."""
    q_tiles, kv_tiles = tl.cdiv(call.q_len, static.outer), tl.cdiv(call.kv_len, static.inner)
    tile, owner = tl.program_id(0) % (q_tiles * kv_tiles), tl.program_id(0) // (q_tiles * kv_tiles)
    streamed, fixed = (call.heads, call.batch) if static.streams_heads else (call.batch, call.heads)
    first, start = owner // fixed * streaming.steps, tile % kv_tiles * static.inner
    q, kv = tile // kv_tiles * static.outer + tl.arange(0, static.outer)[:, None], start + tl.arange(0, static.inner)
    keys = Tile(tl.minimum(kv, call.kv_len - 1), kv < call.kv_len, tl.full((), True, tl.int1), start)
    steps = tl.minimum(streaming.steps, streamed - first)
    return Share(first, steps, owner % fixed, tl.minimum(q, call.q_len - 1), q < call.q_len, keys)


@triton.jit
def _slice(share: Share, step: tl.tensor, call: Call, static: tl.constexpr) -> tl.tuple:
    """Returns the queries of one step, and the positions of their scores."""
    b, h = (share.fixed, share.first + step) if static.streams_heads else (share.first + step, share.fixed)
    own = Queries(b, h // call.group, h, share.q, share.has_query)
    return own, Position(b, h, share.q, share.keys.positions[None, :])


@triton.jit
def _with_invariants(call: Call, at: Position, static: tl.constexpr) -> Call:
    captures = call.captures
    captures += (static.mods.invariants(call.captures, *at, call.scale),)
    sizes = call.batch, call.heads, call.group, call.q_len, call.kv_len
    return Call(*sizes, call.scale, captures, call.dropout, call.blocks, call.schedule)


@triton.jit
def _keys_of(share: Share, own: Queries, call: Call, static: tl.constexpr) -> Tile:
    """Returns the keys of one step, with their block looked up, since there is no schedule.

    A skipped block's keys count as not existing.
    """
    keys = share.keys
    if static.has_mask and not static.straddles:
        is_live, is_full = bits_at(call.blocks, own.b, own.h, tl.min(share.q), keys.start, static)
        keys = Tile(keys.positions, keys.exists & is_live, is_full, keys.start)
    return keys


@triton.jit
def attend_streaming(
    inputs: Operands, results: Results, streaming: Streaming, call: Call, static: tl.constexpr
) -> None:
    """Runs the forward pass for rows that fit in one tile."""
    share = _own_share(call, streaming, static)
    call = _with_invariants(call, _slice(share, 0, call, static)[1], static)
    for step in range(share.steps):
        own, _ = _slice(share, step, call, static)
        state, held = begin(inputs, call, own, static)
        finish(
            results, call, own, meet_keys(state, held, _keys_of(share, own, call, static), RAGGED, static), 0, static
        )


@triton.jit
def _store_product(
    into: View,
    own: Queries,
    at: tl.tuple,
    weights: tl.tensor,
    operand: tl.tuple,
    factor: tl.tensor,
    width: tl.constexpr,
    static: tl.constexpr,
) -> None:
    positions, exists = at
    product = rows.add_weighted(rows.zeros(weights.shape[0], width), weights, operand, static)
    rows.store(rows_at(into, own.b, own.h, positions, static.wide), exists, rows.scaled(product, factor), width)


@triton.jit
def streaming_gradients(
    inputs: Operands,
    incoming: Incoming,
    grads: Operands,
    totals: tl.tuple,
    streaming: Streaming,
    call: Call,
    static: tl.constexpr,
) -> None:
    """Adds to `totals`, the gradients of the captures. If the tile is the whole matrix, it also writes `grads`.

    Those of the keys and the values have a part for each query head and batch entry.
    """
    share = _own_share(call, streaming, static)
    _, first_at = _slice(share, 0, call, static)
    call = _with_invariants(call, first_at, static)
    sums = ()  # type: tl.tuple
    for _ in tl.static_range(len(static.scatters) + 1):  # one more, since a tuple must not be empty
        sums += (tl.zeros((static.outer, static.inner), tl.float32),)
    for step in range(share.steps):
        sums = _differentiate(inputs, incoming, grads, totals, sums, share, step, call, static)
    for index in tl.static_range(len(static.scatters)):
        if static.scatters[index].is_invariant:
            add_amounts(totals, sums[index], None, call, first_at, share.keys.start, index, static)


@triton.jit
def _differentiate(
    inputs: Operands,
    incoming: Incoming,
    grads: Operands,
    totals: tl.tuple,
    sums: tl.tuple,
    share: Share,
    step: tl.tensor,
    call: Call,
    static: tl.constexpr,
) -> tl.tuple:
    own, _ = _slice(share, step, call, static)
    query = rows.load(rows_at(inputs.query, own.b, own.h, own.q, static.wide), own.exists, static.qk_width)
    grad_out = rows.load(rows_at(incoming.grad_out, own.b, own.h, own.q, static.wide), own.exists, static.v_width)
    shift, grad_lse = row_terms(incoming, call, own)
    pattern = pattern_of(call.dropout, own.b * call.heads + own.h, static)
    held = inputs, call, own, query, grad_out, shift, pattern
    key, at, products, logits, weights, grad_weights = rebuild(held, _keys_of(share, own, call, static), RAGGED, static)
    if static.is_whole_matrix and static.has_all_keys:
        mean = tl.sum(weights * grad_weights, 1, keep_dims=True)
    else:
        mean = mean_from_output(incoming, own, grad_out, static)
    grad = weights * (grad_weights - (mean - grad_lse))

    if static.is_whole_matrix:
        raw = through_mod(grad, products, logits, call, at, static).to(query[0].dtype)
        kept, gain = thinned(weights, pattern, at, static).to(raw.dtype), static.mods.gain(call.captures, call.scale)
        keys = share.keys.positions[:, None], share.keys.exists[:, None]
        _store_product(
            grads.value,
            own,
            keys,
            tl.trans(kept),
            grad_out,
            regained(1.0, call.dropout, static),
            static.v_width,
            static,
        )
        _store_product(grads.key, own, keys, tl.trans(raw), query, gain, static.qk_width, static)
        _store_product(grads.query, own, (own.q, own.exists), raw, key, gain, static.qk_width, static)

    new_sums = ()  # type: tl.tuple
    for index in tl.static_range(len(static.scatters)):
        amounts = amounts_of(grad, own.exists & (logits != float("-inf")), products, call, at, index, static)
        if not static.scatters[index].is_invariant:
            add_amounts(totals, amounts, products, call, at, share.keys.start, index, static)
        new_sums += (sums[index] + amounts,)
    new_sums += (sums[len(static.scatters)],)
    return new_sums
