"""The pattern that `backends/dropout.py` defines, drawn where it is used."""

from typing import NamedTuple

import triton
import triton.language as tl

from ....runtime.triton_launcher import Float32, Int64, Pointer

_ROUNDS = tl.constexpr(7)
_MULTIPLIER = tl.constexpr(0xD256D193)
_KEY_STEP = tl.constexpr(0x9E3779B9)


class Dropout(NamedTuple):
    seeds: Pointer
    keep_below: Int64
    gain: Float32


@triton.jit
def pattern_of(dropout: Dropout, head: tl.tensor, static: tl.constexpr) -> tl.tuple:
    """Loads a head's seeds. `head` counts through the whole batch. Without dropout, the result is a placeholder."""
    if static.has_dropout:
        seeds = dropout.seeds + 2 * head.to(tl.int64)
        return tl.load(seeds).to(tl.uint32), tl.load(seeds + 1).to(tl.uint32), dropout.keep_below.to(tl.uint32)
    else:
        return (head,)


@triton.jit
def _paired(positions: tl.tensor) -> tl.tuple:
    """`positions & ~8` and `positions & 8 != 0`, for a row or a column that is made of aligned runs of 16.

    Both lanes of a pair get the very same value, so the compiler evaluates what follows once for the two.
    """
    runs: tl.constexpr = positions.numel // 16
    first, _ = tl.split(tl.reshape(positions, (runs, 2, 8)).permute(0, 2, 1))
    twice = tl.reshape(tl.join(first, first).permute(0, 2, 1), positions.shape)
    lanes = tl.arange(0, positions.numel)
    return twice, ((lanes[None, :] if positions.shape[0] == 1 else lanes[:, None]) & 8) != 0


@triton.jit
def _is_kept(pattern: tl.tuple, q: tl.tensor, kv: tl.tensor, static: tl.constexpr) -> tl.tensor:
    key, salt, keep_below = pattern
    if len(key.shape) > 0:  # in decoding and under an index mask, the queries are of several heads
        first_q, is_second_q = q & ~8, (q & 8) != 0
    else:
        first_q, is_second_q = _paired(q)
    if static.entry_size % 16 != 0:  # gathered keys that are not aligned runs
        first_kv, is_second_kv = kv & ~8, (kv & 8) != 0
    else:
        first_kv, is_second_kv = _paired(kv)
    left, right = tl.broadcast(first_q.to(tl.uint32) + salt, first_kv.to(tl.uint32))
    for _ in tl.static_range(_ROUNDS):
        product = left.to(tl.uint64) * _MULTIPLIER
        left, right = (product >> 32).to(tl.uint32) ^ right ^ key, product.to(tl.uint32)
        key += _KEY_STEP
    word = tl.where(is_second_q, right, left)
    return tl.where(is_second_kv, word << 16 | word >> 16, word) < keep_below


@triton.jit
def thinned(tile: tl.tensor, pattern: tl.tuple, at: tl.tuple, static: tl.constexpr) -> tl.tensor:
    """Returns a tile with zeros for what is dropped.

    The rest is still to be `regained`, which is cheaper after a sum.
    """
    if not static.has_dropout:
        return tile
    elif static.softmax:
        return tl.where(_is_kept(pattern, at.q, at.kv, static), tile, 0.0)
    else:  # no total carries a NaN to the output, so it must survive being dropped
        return tile * _is_kept(pattern, at.q, at.kv, static).to(tile.dtype)


@triton.jit
def regained(x: tl.tensor, dropout: Dropout, static: tl.constexpr) -> tl.tensor:
    return x * dropout.gain if static.has_dropout else x
