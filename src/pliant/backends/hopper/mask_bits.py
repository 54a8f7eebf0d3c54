"""Decides whether a mask is evaluated into bits once for all the heads that share it, and into how many."""

import functools
import math
from typing import NamedTuple

from ...compiler.ir.graph import FALSE, Axis
from ...compiler.ir.program import Program
from ..spec import Spec
from .config import Config, HeadsConfig, consumers_of, heads_of, loads_by_position, varying_operations

BYTES_PER_THREAD = 8  # of a tile's bits
MIN_SHARERS = 3
_COUNT_MARGIN = 1.5  # for an estimate of the live tiles
_MAX_TILES = 2**24  # of a slice: as far as tile_lists.cu numbers them


class _Budget(NamedTuple):
    """Mask bits cost a launch and a buffer."""

    min_tiles: int  # of a call, with those that are skipped
    memory: float  # as a share of the query's


_FOR_MATRICES = _Budget(2**11, 1)  # any tile of a matrix may be partial
_FOR_COSTLY_MASKS = _Budget(2**11, 1 / 4)
_FOR_LARGE_CALLS = _Budget(2**15, 1 / 8)


@functools.lru_cache(maxsize=1024)
def _budget(program: Program, tile_queries: int) -> _Budget | None:
    """Returns None unless the mask takes much longer to evaluate than to read as bits, which cannot hold poison."""
    varying = varying_operations(program.visible)
    if program.poisoned is not FALSE or not varying:
        return None
    if any(node.op == "load" and (Axis.QUERY | Axis.KEY) in node.reads for node in varying):
        return _FOR_MATRICES
    if len(varying) > 8:
        return _FOR_COSTLY_MASKS
    # Tall tiles straddle the usual blocks, and so must look those up. Any load delays the products.
    return _FOR_LARGE_CALLS if tile_queries > 128 or loads_by_position(program.visible) else None


def uses_mask_bits(program: Program, config: Config) -> bool:
    # A few queries meet hardly any partial tiles, and with their heads packed, few others share those.
    is_unsuited = isinstance(config, HeadsConfig) or (heads_of(config) > 1 and config.tile_queries < 64)
    return _budget(program, config.tile_queries) is not None and not is_unsuited


def tile_sharers(spec: Spec) -> int:
    """Returns how many heads could share a tile, whose mask bits are found for the first of them alone."""
    return 1 if Axis.HEAD in spec.program.visible.reads else spec.sharers


def is_costly(program: Program) -> bool:
    return _budget(program, 0) in (_FOR_MATRICES, _FOR_COSTLY_MASKS)


def mask_bits_shape(spec: Spec, config: Config, tiles: int) -> tuple[int, int, int]:
    """Returns the batch entries and heads whose visibility differs, and the tiles that each has room for.

    All are 0 if bits would not pay. `tiles` is the number in one head.
    """
    (batch, heads, *_), reads = spec.extents, spec.program.visible.reads
    budget = _budget(spec.program, config.tile_queries) if uses_mask_bits(spec.program, config) else None
    if budget is None or spec.mask_slices is None or batch * heads * tiles < budget.min_tiles:
        return 0, 0, 0
    own_batch = batch if Axis.BATCH in reads else spec.mask_slices[0]
    own_heads = heads if Axis.HEAD in reads else spec.mask_slices[1]
    if batch * heads < MIN_SHARERS * own_batch * own_heads:
        return 0, 0, 0
    memory = int(budget.memory * math.prod(spec.query.shape) * spec.dtype.itemsize)
    room = memory // (own_batch * own_heads * BYTES_PER_THREAD * consumers_of(config))
    if spec.tile_counts:
        room = min(room, math.ceil(_COUNT_MARGIN * spec.tile_counts[0].live * tiles))
    return own_batch, own_heads, min(tiles, room, _MAX_TILES)
