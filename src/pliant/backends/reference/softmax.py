"""The online softmax over tiles, in operations that autograd can follow."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..problem import Dropout, Outputs, empty_in_order_of
from .dropout import factors
from .tiling import Tile, Tiling

Modify = Callable[[Tensor, Tile], Tensor]  # from a tile's scaled scores to its final ones, `-inf` where hidden


class Weighing(NamedTuple):
    """All that lies between the products of queries and keys, and the weights of the values."""

    scale: float
    modify: Modify
    dropout: Dropout | None
    sinks: Tensor | None


def hide(scores: Tensor, visible: Tensor, poisoned: Tensor, tile: Tile) -> Tensor:
    """Applies a tile's blocks, and in its partial blocks the mask mod's results."""
    scores = torch.where(tile.full | (tile.live & visible), scores, -math.inf)
    return torch.where(tile.broken | (tile.partial & poisoned), math.nan, scores)


def attend(tiling: Tiling, query: Tensor, key: Tensor, value: Tensor, weighing: Weighing) -> Outputs:
    out = empty_in_order_of(query, value.shape[-1])
    lse, peak = (query.new_empty(query.shape[:3], dtype=tiling.dtype) for _ in range(2))
    with torch.autocast(tiling.device.type, enabled=False):
        for rows in tiling.rows():
            results = _attend_rows(tiling, rows, query[:, :, rows], key, value, weighing)
            out[:, :, rows], lse[:, :, rows], peak[:, :, rows] = results
    return Outputs(out, lse, peak)


def _attend_rows(
    tiling: Tiling, rows: slice, query: Tensor, key: Tensor, value: Tensor, weighing: Weighing
) -> tuple[Tensor, Tensor, Tensor]:
    scale, modify, dropout, sinks = weighing
    peak = query.new_full((*query.shape[:3], 1), -math.inf, dtype=tiling.dtype)
    total, weighted = torch.zeros_like(peak), peak.new_zeros((*query.shape[:3], value.shape[-1]))
    for tile in tiling.tiles_of(rows):
        raw = tiling.product(query, key[:, :, tile.keys].mT) * scale
        scores = modify(raw, tile).expand_as(raw)
        old_peak, peak = peak, torch.maximum(peak, scores.detach().amax(-1, keepdim=True))
        shift = peak.masked_fill(peak.isneginf(), 0)
        weights, shrink = (scores - shift).exp(), (old_peak - shift).exp()
        total = total * shrink + weights.sum(-1, keepdim=True)
        if dropout is not None:
            weights = weights * factors(dropout, tile, tiling.dtype)
        weighted = weighted * shrink + tiling.product(weights, value[:, :, tile.keys])
    top = peak
    if sinks is not None:
        top = torch.maximum(peak, sinks.detach()[:, None, None])
        shift = top.masked_fill(top.isneginf(), 0)
        shrink = (peak - shift).exp()
        total, weighted = total * shrink + (sinks[:, None, None] - shift).exp(), weighted * shrink
    total = total.masked_fill(top.isneginf(), 1)
    return (weighted / total).masked_fill(peak.isneginf(), 0), (top + total.log())[..., 0], peak[..., 0]
