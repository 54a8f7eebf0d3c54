"""Turns the NaN that poison leaves, on any back end, into an error that names its cause."""

from torch import Tensor

from ...compiler.faults import raise_if_poisoned
from ..problem import Problem
from .tiling import Tiling


def raise_for_poisoned_rows(problem: Problem, lse: Tensor) -> None:
    """Returns quietly if the NaNs have another cause, such as a NaN in the query."""
    suspects = lse.isnan()
    if not suspects.any():
        return
    tiling, mods = Tiling(problem.query, problem.key, problem.tiles), problem.mods
    for rows in tiling.rows():
        if suspects[:, :, rows].any():
            for tile in tiling.tiles_of(rows):
                scores = tiling.product(problem.query[:, :, rows], problem.key[:, :, tile.keys].mT) * problem.scale
                visible = mods.evaluator(tiling.device, tile.inputs(scores))(mods.program.visible)
                raise_if_poisoned(problem.trace, tile.inputs(scores), tile.partial, tile.full | (tile.live & visible))
