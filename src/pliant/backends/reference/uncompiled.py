"""Attention with a mod that the compiler cannot trace. Autograd differentiates it, and keeps each live tile."""

import torch
from torch import Tensor

from ...compiler.dense import DenseMod
from ...compiler.tracer import Mod
from ...sparsity.tile_map import TileMap
from ..problem import Dropout, Outputs
from .softmax import Weighing, attend, hide
from .tiling import Tile, Tiling


def attend_uncompiled(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    score_mod: Mod | None,
    mask_mod: Mod | None,
    tiles: TileMap | None,
    dropout: Dropout | None,
    sinks: Tensor | None,
) -> Outputs:
    tiling = Tiling(query, key, tiles)
    extents = tiling.batch, tiling.heads, tiling.q_len, tiling.kv_len
    score = None if score_mod is None else DenseMod(score_mod, extents, query.device, tiling.dtype)
    mask = None if mask_mod is None else DenseMod(mask_mod, extents, query.device)

    def modify(scores: Tensor, tile: Tile) -> Tensor:
        visible, poisoned = (tile.live, ~tile.live) if mask is None else mask.visibility(tile.positions, tile.partial)
        if score is not None:
            seen = tile.full | (tile.live & visible)
            scores = score.score(torch.where(seen, scores, 0), tile.positions, seen)
        return hide(scores, visible, poisoned, tile)

    return attend(tiling, query, key, value, Weighing(scale, modify, dropout, sinks))
