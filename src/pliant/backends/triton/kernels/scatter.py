"""Adds a tile's share to the gradient of a capture. What goes to one element is summed on the chip first."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ... import capture_sums
from .sweep import Call, Position

_FIXED_POINT = tl.constexpr(capture_sums.FIXED_POINT)


@triton.jit
def _add(total: tl.tensor, offsets: tl.tensor, amounts: tl.tensor) -> None:
    offsets = tl.broadcast_to(offsets, amounts.shape)
    if total.dtype.element_ty == tl.int64:
        _add_repeatably(total + 2 * offsets.to(tl.int64), amounts)
    else:
        tl.atomic_add(total + offsets, amounts, amounts != 0, sem="relaxed")


@triton.jit
def _add_repeatably(pairs: tl.tensor, amounts: tl.tensor) -> None:
    """Adds in fixed point, as `capture_sums` describes."""
    bits = tl.abs(amounts).to(tl.int32, bitcast=True).to(tl.int64)
    peak = tl.maximum(tl.atomic_max(pairs, bits, bits != 0, sem="relaxed"), bits)
    scale = (-(peak >> 23) + _FIXED_POINT + 1023 << 52).to(tl.float64, bitcast=True)
    scaled = libdevice.nearbyint(amounts.to(tl.float64) * scale)
    tl.atomic_add(pairs + 1, scaled.to(tl.int64), bits != 0, sem="relaxed")


@triton.jit
def _add_diagonals(
    total: tl.tensor, amounts: tl.tensor, call: Call, at: Position, start: tl.tensor, offset: tl.constexpr
) -> None:
    """Adds up each diagonal of a tile that is at least as tall as it is wide."""
    height: tl.constexpr = amounts.shape[0]
    lanes, columns = tl.arange(0, height)[:, None], tl.arange(0, amounts.shape[1])[None, :]
    below = tl.min(at.q) - start + lanes
    diagonals = tl.minimum(tl.maximum(tl.join(below, below - height), 1 - call.kv_len), call.q_len - 1)
    offsets = offset(call.captures, at.b, at.h, diagonals, tl.zeros((), tl.int32), None, None)
    first = tl.min(offsets)
    if first == tl.max(offsets):  # as in most tiles of a clamped or bucketed distance
        _add(total, first, tl.sum(amounts))
    else:
        # Rotating each column up by its index lays every diagonal along a row: one below the main one, one above.
        rotated = tl.gather(amounts, (lanes + columns) % height, 0)
        wraps = lanes + columns >= height
        lower, upper = tl.where(wraps, 0.0, rotated), tl.where(wraps, rotated, 0.0)
        _add(total, offsets, tl.join(tl.sum(lower, 1, keep_dims=True), tl.sum(upper, 1, keep_dims=True)))


@triton.jit
def amounts_of(
    grad: tl.tensor,
    seen: tl.tensor,
    products: tl.tensor,
    call: Call,
    at: Position,
    index: tl.constexpr,
    static: tl.constexpr,
) -> tl.tensor:
    """Returns what each score adds to the element that one load reads."""
    target: tl.constexpr = static.scatters[index]
    return tl.where(seen, target.amount(call.captures, *at, products, call.scale, grad), 0.0).to(tl.float32)


@triton.jit
def add_amounts(
    totals: tl.tuple,
    amounts: tl.tensor,
    products: tl.tensor,
    call: Call,
    at: Position,
    start: tl.tensor,
    index: tl.constexpr,
    static: tl.constexpr,
) -> None:
    """Adds a tile to a capture's gradient.

    The tile has a row for each query, and its first column is the key at `start`. Under an index mask neither holds,
    and no target is `by_diagonal`.
    """
    target: tl.constexpr = static.scatters[index]
    total = totals[target.total]
    if target.by_diagonal:
        _add_diagonals(total, amounts, call, at, start, target.offset)
    else:
        if not target.by_key:
            amounts = tl.sum(amounts, 1, keep_dims=True)
        if not target.by_row:
            amounts = tl.sum(amounts, 0, keep_dims=True)
        _add(total, target.offset(call.captures, *at, products, call.scale), amounts)
