"""The forward pass over tiles, in operations that autograd can follow."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..spec import Inputs, Outputs, Settings, weights_shape
from ..tensor_spec import empty_in_order_of
from .dropout import factors
from .index_grid import grid_for
from .tile_grid import Tile, TileGrid

Modify = Callable[[Tensor, Tile], Tensor]  # from a tile's scaled scores to its final ones, `-inf` where hidden


def hide(scores: Tensor, visible: Tensor, poisoned: Tensor, tile: Tile) -> Tensor:
    """Applies a tile's blocks, and in its partial blocks the mask mod's results."""
    scores = torch.where(tile.full | (tile.live & visible), scores, -math.inf)
    return torch.where(tile.broken | (tile.partial & poisoned), math.nan, scores)


def weights_of(scores: Tensor, lse: Tensor | None) -> Tensor:
    """Takes final scores, and their rows' lse as a column (`+inf` in a row that weighs nothing), or None if there is no
    softmax.
    """
    weights = scores if lse is None else (scores - lse).exp()
    return torch.where(scores.isneginf(), 0, weights)


def dropped(x: Tensor, inputs: Inputs, tile: Tile) -> Tensor:
    return x if inputs.seeds is None else x * factors(inputs.seeds, inputs.dropout_p, tile, x.dtype)


def attend(settings: Settings, inputs: Inputs, modify: Modify) -> Outputs:
    query, grid = inputs.query, grid_for(settings, inputs)
    out = empty_in_order_of(query, (*query.shape[:3], inputs.value.shape[-1]))
    lse, peak = (query.new_empty(query.shape[:3], dtype=grid.dtype) for _ in range(2))
    for rows in grid.rows():
        for whole, part in zip((out, lse, peak), attend_rows(settings, grid, rows, inputs, modify), strict=True):
            whole[:, :, rows] = part  # type: ignore[assignment]
    return Outputs(out, lse, peak)


def attend_rows(settings: Settings, grid: TileGrid, rows: slice, inputs: Inputs, modify: Modify) -> Outputs:
    zeros = inputs.query.new_zeros((*inputs.query[:, :, rows].shape[:3], 1), dtype=grid.dtype)
    with torch.autocast(grid.device.type, enabled=False):
        return (_with_softmax if settings.softmax else _without_softmax)(
            grid, inputs, _scores(grid, rows, inputs, modify), zeros
        )


def weigh(settings: Settings, inputs: Inputs, modify: Modify, lse: Tensor) -> Tensor:
    grid = grid_for(settings, inputs)
    shape = weights_shape(settings.weights, grid.extents, None if inputs.mask is None else inputs.mask.shape)
    total = lse.new_zeros(shape, dtype=torch.float32)
    with torch.autocast(grid.device.type, enabled=False):
        for rows in grid.rows():
            for tile, scores in _scores(grid, rows, inputs, modify):
                grid.add_weights(total, settings.weights, rows, tile, weights_of(scores, lse[:, :, rows, None]).float())
    return total


def _scores(grid: TileGrid, rows: slice, inputs: Inputs, modify: Modify) -> Iterator[tuple[Tile, Tensor]]:
    for tile in grid.tiles_of(rows):
        raw = grid.product(inputs.query[:, :, rows], grid.take(inputs.key, tile).mT) * inputs.scale
        yield tile, modify(raw, tile).expand_as(raw)


def _without_softmax(grid: TileGrid, inputs: Inputs, tiles: Iterator[tuple[Tile, Tensor]], zeros: Tensor) -> Outputs:
    out = zeros.expand(-1, -1, -1, inputs.value.shape[-1])
    for tile, scores in tiles:
        out = out + grid.product(dropped(weights_of(scores, None), inputs, tile), grid.take(inputs.value, tile))
    return Outputs(out, zeros[..., 0], zeros[..., 0])


def _with_softmax(grid: TileGrid, inputs: Inputs, tiles: Iterator[tuple[Tile, Tensor]], zeros: Tensor) -> Outputs:
    peak, total, weighted = zeros - math.inf, zeros, zeros.expand(-1, -1, -1, inputs.value.shape[-1])
    for tile, scores in tiles:
        old_peak, peak = peak, torch.maximum(peak, scores.detach().amax(-1, keepdim=True))
        shift = peak.masked_fill(peak.isneginf(), 0)
        weights, shrink = (scores - shift).exp(), (old_peak - shift).exp()
        total = total * shrink + weights.sum(-1, keepdim=True)
        weighted = weighted * shrink + grid.product(dropped(weights, inputs, tile), grid.take(inputs.value, tile))
    top, sinks = peak, inputs.sinks
    if sinks is not None:
        top = torch.maximum(peak, sinks.detach()[:, None, None])
        shift = top.masked_fill(top.isneginf(), 0)
        shrink = (peak - shift).exp()
        total, weighted = total * shrink + (sinks[:, None, None] - shift).exp(), weighted * shrink
    total = total.masked_fill(top.isneginf(), 1)
    return Outputs((weighted / total).masked_fill(peak.isneginf(), 0), (top + total.log())[..., 0], peak[..., 0])
