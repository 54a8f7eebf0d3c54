"""The tilings of a `Variation`. Most are those of a usual kernel that holds as much."""

import itertools

from ...runtime.triton_launcher import Chip
from . import tilings
from .kernels.rows import part_edges
from .tilings import LIGHT_MODS, LONGEST_SIDE, Role, Tiling, Work
from .variation import Variation

_NO_VALUES = 16  # the narrowest width that a tile can have
_WGMMA_ROWS = 64
_TILE_REGISTERS = 192  # of a thread, which leaves some for addresses and mods
_WIDE = 512  # columns, from which a backward pass would spill with `_WGMMA_ROWS` of them gathered
_NO_MODS, _HEAVY_MODS = 4, 64  # operations on each score
_WEIGHING = Tiling(128, 64, 4, 3)
_SMALLEST = Tiling(16, 16, 4, 1)


def fitting(work: Work, variation: Variation, chip: Chip, heft: int, trains_captures: bool) -> list[Tiling]:
    """Returns the tilings that should fit, likeliest first."""
    like = _usual_work(work, variation)
    usual = [x for x in tilings.ranked(like, chip, heft, trains_captures) if tilings.fits(x, like, chip)]
    if variation.weights == "key" and _weighs_on_hopper(work, chip, heft) and not variation.entry_size:
        return list(dict.fromkeys([_WEIGHING, *usual]))
    if like == work and not variation.entry_size:
        first = _serving(work, variation, heft) if _has_wgmma(work.itemsize, chip) and heft < _HEAVY_MODS else []
        return list(dict.fromkeys([*first, *usual]))
    first = _gathering(work, variation, chip) if variation.entry_size else []
    usual = [x for x in usual if x.inner <= 64]  # an address for each lane takes registers that no estimate counts
    return list(dict.fromkeys([*first, *usual, _SMALLEST]))  # an estimate by likeness may rule out too much


def decoding_shape(rows: int, width: int, itemsize: int, chip: Chip) -> tuple[int, int]:
    """Returns the tallest tile for rows that share their keys, and how many such programs fill a multiprocessor."""
    tallest, has_wgmma = max(16, 1 << (rows - 1).bit_length()), _has_wgmma(itemsize, chip)
    if has_wgmma and tallest >= LONGEST_SIDE and width <= 128:
        return LONGEST_SIDE, 1 if width > 64 else 2
    return min(tallest, _WGMMA_ROWS), 1 if has_wgmma and tallest >= _WGMMA_ROWS and width >= _WIDE else 2


def multiplying_shape(sharers: int, width: int, itemsize: int, chip: Chip) -> tuple[Tiling, int]:
    """Returns the tiling of `multiply_factor`, and the columns that a program takes."""
    has_room = chip.target.backend == "cuda" and chip.target.arch >= 80 and itemsize == 2
    heads, columns = (max(16, 1 << (size - 1).bit_length()) for size in (sharers, width))
    if not has_room:
        return Tiling(min(heads, 32), 32, 4, 1), min(columns, 64)
    stages, widest = (3, 128) if _has_wgmma(itemsize, chip) else (2, 64)
    return Tiling(min(heads, LONGEST_SIDE), 64, 8 if heads >= LONGEST_SIDE else 4, stages), min(columns, widest)


def transposes(tiling: Tiling, work: Work, variation: Variation, chip: Chip) -> bool:
    """Whether products are turned, so that the gathered side gives `wgmma` its rows.

    The columns of the sums are then rows too, which lets two warpgroups share them.
    """
    is_short = tiling.outer < _WGMMA_ROWS or tiling.warps > 4
    return _gathers_for_wgmma(work, variation, chip) and is_short and tiling.inner >= _WGMMA_ROWS


def pairs_values(tiling: Tiling, work: Work, variation: Variation) -> bool:
    """Whether float8 values are read in pairs. `wgmma` takes them from shared memory, which they reach widened."""
    halves_evenly = [2 * edge for edge in part_edges(work.v_width // 2)] == list(part_edges(work.v_width))
    is_own_operand = bool(variation.float8) and work.itemsize == 2 and not variation.value_is_key
    return is_own_operand and halves_evenly and tiling.outer < _WGMMA_ROWS and not variation.entry_size


def _usual_work(work: Work, variation: Variation) -> Work:
    if variation.weights:
        work = work._replace(role=Role.FORWARD, v_width=_NO_VALUES)
    if variation.is_forward_mode:
        work = work._replace(qk_width=2 * work.qk_width, v_width=2 * work.v_width)
    if variation.entry_size and work.tallest == _SMALLEST.outer:  # only decoding has tiles that are wider than tall
        work = work._replace(role=Role.DECODE)
    return work


def _has_wgmma(itemsize: int, chip: Chip) -> bool:
    return chip.target.arch == 90 and itemsize == 2


def _weighs_on_hopper(work: Work, chip: Chip, heft: int) -> bool:
    """Whether the scores of a `_WEIGHING` tile fit in the registers, as they do with no sums beside them."""
    is_light = heft <= LIGHT_MODS and work.columns[0] <= 128
    return _has_wgmma(work.itemsize, chip) and is_light and not work.straddles(_WEIGHING)


def _serving(work: Work, variation: Variation, heft: int) -> list[Tiling]:
    """Returns the tilings that go before the usual ones, on Hopper."""
    width = max(work.columns)
    if work.role is not Role.DECODE:  # more rows share the work of finding and widening a tile
        tall, is_stored = Tiling(128, 64, 8, 3), variation.page_size or variation.float8
        return [tall] if is_stored and width <= 128 and not work.straddles(tall) else []
    if work.tallest == LONGEST_SIDE and width <= 64:
        return [Tiling(128, 64, 4, 3)]
    if work.tallest == LONGEST_SIDE:  # 128 keys leave no register for a mod
        return [Tiling(128, 128 if heft <= _NO_MODS and not variation.float8 else 64, 8, 3)]
    if work.tallest == _WGMMA_ROWS and width >= _WIDE and variation.value_is_key:  # two warpgroups share the sums
        return [Tiling(64, 64, 8, 2), Tiling(64, 32, 8, 4)]
    if work.tallest < _WGMMA_ROWS and width <= 128 and variation.float8:  # as many bytes as in a usual tile
        return [Tiling(work.tallest, 128, 4, 3)]
    return []


def _gathers_for_wgmma(work: Work, variation: Variation, chip: Chip) -> bool:
    return variation.entry_size > 0 and _has_wgmma(work.itemsize, chip)


def _gathering(work: Work, variation: Variation, chip: Chip) -> list[Tiling]:
    is_backward = work.role in (Role.QUERY_GRADIENTS, Role.KEY_GRADIENTS) and not variation.weights
    if is_backward and max(work.columns) >= _WIDE and work.itemsize == 2 and chip.target.backend == "cuda":
        has_room = variation.adds_to_keys and variation.value_is_key and _has_wgmma(work.itemsize, chip)
        first = [Tiling(64, 32, 4, 2)] if has_room and work.tallest == _WGMMA_ROWS else []
        return [*first, Tiling(min(work.tallest, 32), 32, 8, 2)]
    if not _gathers_for_wgmma(work, variation, chip):
        return []
    is_latent = work.role is Role.DECODE and work.tallest == _WGMMA_ROWS and max(work.columns) >= _WIDE
    first = [Tiling(64, 32, 8, 3)] if is_latent and variation.value_is_key else []
    return [*first, *_gathering_on_hopper(work, variation, chip)]


def _gathering_on_hopper(work: Work, variation: Variation, chip: Chip) -> list[Tiling]:
    """The tallest tile gathers least. A token's list is short, so more programs serve it better than more stages."""
    held, gathered, summed = _columns(work, variation)
    depths = (3, 2) if work.role is Role.KEY_GRADIENTS else (2, 3)
    return [
        Tiling(outer, _WGMMA_ROWS, warps, stages)
        for outer, warps, stages in itertools.product((64, 32, 16), (4, 8), depths)
        if outer <= work.tallest
        and outer * (summed + 2 * _WGMMA_ROWS) <= _TILE_REGISTERS * warps * chip.target.warp_size
        and (outer * (held + _WGMMA_ROWS) + stages * _WGMMA_ROWS * gathered) * work.itemsize <= chip.shared_bytes
    ]


def _columns(work: Work, variation: Variation) -> tuple[int, int, int]:
    """Returns the total widths of the outer tile's operands, of the inner tile's, and of the sums."""
    qk, v = work.columns
    gathered = qk if variation.value_is_key else qk + v
    if variation.weights:
        return qk, qk, 0
    if variation.is_forward_mode:
        return qk + qk * variation.moves_query, gathered + qk * variation.moves_key + v * variation.moves_value, v
    if work.role is Role.DECODE:
        return qk, gathered, v
    if work.role is Role.KEY_GRADIENTS:
        return qk + v, gathered, qk + v
    return qk + v, gathered, 0 if variation.adds_to_keys else qk
