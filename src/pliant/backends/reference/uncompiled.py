"""Runs mods that the compiler cannot trace. Autograd differentiates them, and keeps each live tile."""

import torch
from torch import Tensor

from ...compiler.dense import DenseMod
from ...compiler.trace.tracer import Mod
from ..spec import Inputs
from .softmax import Modify, hide
from .tile_grid import Tile, TileGrid


def modifier(score_mod: Mod | None, mask_mod: Mod | None, inputs: Inputs) -> Modify:
    grid = TileGrid(inputs)
    score = None if score_mod is None else DenseMod(score_mod, grid.extents, grid.device, grid.dtype)
    mask = None if mask_mod is None else DenseMod(mask_mod, grid.extents, grid.device)

    def modify(scores: Tensor, tile: Tile) -> Tensor:
        visible, poisoned = (tile.live, ~tile.live) if mask is None else mask.visibility(tile.positions, tile.partial)
        if score is not None:
            seen = tile.full | (tile.live & visible)
            scores = score.score(torch.where(seen, scores, 0), tile.positions, seen)
        return hide(scores, visible, poisoned, tile)

    return modify
