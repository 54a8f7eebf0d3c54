"""Chooses what suits a mask that is finer than the usual tiles: smaller ones, and perhaps another order of tokens."""

import math

from ...compiler.ir.graph import Axis, walk
from ...compiler.passes.bias_matrix import bias_matrix_of
from ...compiler.passes.positions import position_part
from ...sparsity.tile_counts import USUAL_TILE, TileCount
from ...sparsity.tile_map import Pair
from ...sparsity.token_order import PATCH
from .. import retiling
from ..spec import Spec
from .config import BackwardConfig, ForwardConfig, Operands, QueryConfig
from .mask_bits import MIN_SHARERS, tile_sharers

_SMALL, _TALL, _WIDE = (64, 64), (128, 64), (64, 128)
# The time of a score in each tile, by the widest head size that it holds for. Most were measured on an H200.
_Costs = dict[int, dict[Pair, float]]
_FORWARD_COSTS: _Costs = {
    64: {USUAL_TILE: 1, _SMALL: 1.15},
    128: {USUAL_TILE: 1, _TALL: 1.24, _SMALL: 1.22},
    256: {_TALL: 1, _SMALL: 1.4},
}
_BACKWARD_COSTS: _Costs = {64: {USUAL_TILE: 1, _SMALL: 1.4}, 128: {_WIDE: 1, _SMALL: 1.4}, 256: {_SMALL: 1}}
_QUANTIZED_COST = 0.85
_FEW_KEYS = 256  # live in a row. Clearing and rounding its sums of dQ then takes longer than a second kernel would
_ORDER_COST = 1.1  # so that an order is taken only if it clearly wins


def cheapest_count(spec: Spec, may_quantize: bool = False) -> TileCount | None:
    """Returns the tiles and the order in which the pass should be quickest, if its mask has been counted."""
    by_width = _FORWARD_COSTS if spec.upstream is None else _BACKWARD_COSTS
    costs = next(costs for widest, costs in by_width.items() if _width(spec) <= widest)
    if may_quantize:
        costs = costs | {USUAL_TILE: _QUANTIZED_COST}
    counts = [x for x in retiling.counts_for(spec) if x.tile in costs and (x.order is None or _may_reorder(spec))]
    if spec.upstream is not None and _may_have_two_kernels(spec):
        counts = [x for x in counts if _has_few_keys(spec, x)] or counts
    return min(counts, key=lambda x: x.live * costs[x.tile] * (_ORDER_COST if x.order else 1), default=None)


def _width(spec: Spec) -> int:
    return max(spec.query.shape[3], spec.value.shape[3])


def _has_few_keys(spec: Spec, count: TileCount) -> bool:
    return count.tile == _SMALL and count.live * spec.extents[3] <= _FEW_KEYS


def _may_have_two_kernels(spec: Spec) -> bool:
    return spec.trained is not None and not spec.trained.slots and _width(spec) <= 128


def _may_reorder(spec: Spec) -> bool:
    """Dropout's draws, and the tiles of a bias, come in runs of positions. And without mask bits an order is slow."""
    program, (batch, heads, *_) = spec.program, spec.extents
    has_table = any(node.op == "load" and Axis.DIAGONAL in node.reads for node in walk(program.score))
    is_shared = batch * heads >= MIN_SHARERS * math.prod(spec.mask_slices or ())
    return is_shared and not (spec.has_dropout or spec.table_width or has_table or bias_matrix_of(program) is not None)


def tile_of(spec: Spec) -> Pair | None:
    """Returns the tiles that the mask asks for, if it asks for any."""
    if spec.tile_counts:
        return spec.tile_counts[0].tile
    visible, sizes = spec.program.visible, spec.settings.block_size
    if sizes is None or min(spec.extents[2:]) <= 128:
        return None
    # A mask that was created from such a mod would have a count if small tiles were to gain. Lists may hold anything.
    is_known = spec.settings.unbuilt and visible.reads & Axis.POSITION and position_part(visible) is visible
    tile = tuple(PATCH if size < 128 else 128 for size in sizes)
    return None if is_known or tile == USUAL_TILE else (tile[0], tile[1])


def forward_config(spec: Spec, operands: Operands, usual: ForwardConfig) -> ForwardConfig | None:
    tile, width = tile_of(spec), max(operands.qk_width, operands.v_width)
    if tile is None:
        return None
    queries, keys = tile[0], tile[1] if operands.v_width <= 128 else 64
    config = ForwardConfig(queries, keys, True, usual.max_hoisted, query_stages=2 if width <= 128 else 1)
    if queries == 128:
        return config
    heads = tile_sharers(spec)
    if heads % 4 == 0 and usual.tile_queries > 128 and keys == 64 and not (operands.drops or operands.bias_itemsize):
        return config._replace(tile_heads=4, overlaps_values=False, stages=4)  # if three warpgroups fit, four do
    return config._replace(tile_heads=2) if heads % 2 == 0 else config._replace(blocks=2 if width <= 128 else 1)


def has_two_kernels(spec: Spec) -> bool:
    """Whether dQ is better found by a kernel of its own. Small tiles have too few scores to repay wide sums."""
    if not _may_have_two_kernels(spec) or tile_of(spec) != _SMALL:
        return False
    return _width(spec) > 64 or any(_has_few_keys(spec, count) for count in spec.tile_counts)


def backward_config(spec: Spec, operands: Operands, usual: BackwardConfig) -> BackwardConfig | None:
    tile, width = tile_of(spec), max(operands.qk_width, operands.v_width)
    if tile is None or width > 128:
        return None if tile is None else usual
    if tile[1] == 128:
        return usual._replace(tile_queries=tile[0] if width <= 64 else 64)
    if width <= 64 or not operands.sums_queries:
        return BackwardConfig(64, 64, usual.max_hoisted, blocks=2)
    return BackwardConfig(64, 64, max_hoisted=0, stages=3)


def query_config(spec: Spec, operands: Operands, usual: QueryConfig) -> QueryConfig | None:
    if tile_of(spec) != _SMALL or max(operands.qk_width, operands.v_width) > 128:
        return None
    return QueryConfig(64, usual.max_hoisted, tile_queries=64, blocks=2)
