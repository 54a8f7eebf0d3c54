"""Decides whether a mask is evaluated into bits once for all the heads that share it, and into how many."""

import functools
from typing import NamedTuple

from ...compiler.graph import FALSE, Axis
from ...compiler.program import Program
from ..problem import Problem
from .config import Config, loads_by_position, varying_operations

_MIN_SHARERS = 3
_MAX_STENCILS = 2**24  # of a slice: as far as plan.cu numbers them


class StencilBudget(NamedTuple):
    """Stencils cost a launch and a buffer."""

    min_tiles: int  # of a call, with those that are skipped
    memory: float  # as a share of the query's


_FOR_MATRICES = StencilBudget(2**11, 1)  # any tile of a matrix may be partial
_FOR_COSTLY_MASKS = StencilBudget(2**11, 1 / 4)
_FOR_LARGE_CALLS = StencilBudget(2**15, 1 / 8)


@functools.lru_cache(maxsize=1024)
def stencil_budget(program: Program, tile_queries: int) -> StencilBudget | None:
    """If the mask takes much longer to evaluate than to read as bits. A stencil has no bits for poison."""
    varying = varying_operations(program.visible)
    if program.poisoned is not FALSE or not varying:
        return None
    if any(node.op == "load" and (Axis.QUERY | Axis.KEY) in node.reads for node in varying):
        return _FOR_MATRICES
    if len(varying) > 8:
        return _FOR_COSTLY_MASKS
    # Tall tiles straddle the usual blocks, and so must look those up. Any load delays the products.
    return _FOR_LARGE_CALLS if tile_queries > 128 or loads_by_position(program.visible) else None


def uses_stencils(program: Program, config: Config) -> bool:
    return stencil_budget(program, config.tile_queries) is not None


def stencil_shape(problem: Problem, tile_queries: int, all_tiles: int, stencil_bytes: int) -> tuple[int, int, int]:
    """The batch entries and heads whose visibility differs, and the stencils that each has room for, if any pay."""
    (batch, heads, *_), program = problem.query.shape, problem.mods.program
    budget = stencil_budget(program, tile_queries)
    if budget is None or problem.tiles is None or batch * heads * all_tiles < budget.min_tiles:
        return 0, 0, 0
    own_batch = batch if Axis.BATCH in program.visible.reads else problem.tiles.planes.shape[0]
    own_heads = heads if Axis.HEAD in program.visible.reads else problem.tiles.planes.shape[1]
    if batch * heads < _MIN_SHARERS * own_batch * own_heads:
        return 0, 0, 0
    room = int(budget.memory * problem.query.nbytes) // (own_batch * own_heads * stencil_bytes)
    return own_batch, own_heads, min(all_tiles, room, _MAX_STENCILS)
