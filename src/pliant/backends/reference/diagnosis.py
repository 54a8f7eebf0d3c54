"""Turns the NaN that poison leaves, on any back end, into an error that names its cause."""

from torch import Tensor

from ...compiler.binding import bind
from ...compiler.faults import raise_if_poisoned
from ..spec import Inputs, Settings
from .index_grid import grid_for


def raise_for_poisoned_rows(settings: Settings, inputs: Inputs, lse: Tensor) -> None:
    """Returns quietly if the NaNs have another cause, such as a NaN in the query."""
    suspects = lse.isnan()
    if not suspects.any():
        return
    grid = grid_for(settings, inputs)
    mods = bind(inputs.trace, grid.extents)
    for rows in grid.rows():
        if suspects[:, :, rows].any():
            for tile in grid.tiles_of(rows):
                scores = grid.product(inputs.query[:, :, rows], grid.take(inputs.key, tile).mT) * inputs.scale
                visible = mods.evaluator(grid.device, tile.inputs(scores))(mods.program.visible)
                raise_if_poisoned(inputs.trace, tile.inputs(scores), tile.partial, tile.full | (tile.live & visible))
