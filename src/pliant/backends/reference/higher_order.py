"""Derivatives of any order, by autograd, for one tile of queries at a time.

Attention is a sum over those tiles, and so is each of its derivatives. Only one term's graph is alive at once, so
memory is linear in the length.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...compiler.binding import Mods, bind
from ...compiler.ir.evaluator import Evaluator
from ...compiler.ir.graph import Node
from ..differentiation import Differentiation, Step
from ..spec import Inputs, Settings
from .index_grid import grid_for
from .passes import modified
from .softmax import attend_rows
from .tile_grid import Tile, TileGrid

Term = Callable[[Sequence[Any]], Sequence[Tensor]]


def differentiate(settings: Settings, inputs: Inputs, how: Differentiation, seeds: Sequence[Tensor]) -> list[Tensor]:
    grid, (tensors, rest) = grid_for(settings, inputs), inputs.split()
    given = [None if x is None else x.detach() for x in (*tensors[: how.inputs], *seeds)]
    totals: list[Any] = []
    for rows in grid.rows() or [slice(0, grid.q_len)]:
        term: Term = functools.partial(_attend, settings, grid, rows, tensors[how.inputs :], rest)
        for step in how.steps:
            term = functools.partial(_pushed_forward if step.seeded is None else _pulled_back, term, step)
        with torch.enable_grad():
            terms = [x.detach() for x in term(given)]
        totals = totals or [torch.zeros_like(x, dtype=torch.promote_types(x.dtype, grid.dtype)) for x in terms]
        for total, x in zip(totals, terms, strict=True):
            total += x
    return [total.to(x.dtype) for total, x in zip(totals, terms, strict=True)]


def _attend(
    settings: Settings, grid: TileGrid, rows: slice, constants: Sequence[Tensor], rest: Any, tensors: Sequence[Any]
) -> list[Tensor]:
    """Returns the output and lse, with zeros outside `rows`. The `constants` are further captures."""
    inputs = Inputs.joined((*tensors, *constants), rest)
    mods = bind(inputs.trace, grid.extents)
    modify = lambda scores, tile: modified(_WhereVisible(mods, tile, scores), mods.program, tile)
    out, lse, _ = attend_rows(settings, grid, rows, inputs, modify)
    margins = rows.start, grid.q_len - rows.stop
    return [pad(out.to(inputs.query.dtype), (0, 0, *margins)), pad(lse, margins)]


class _WhereVisible(Evaluator):
    """Lets derivatives reach the score and the captures from visible positions alone. Elsewhere they may be NaN."""

    def __init__(self, mods: Mods, tile: Tile, scores: Tensor) -> None:
        super().__init__(tile.inputs(scores), mods.captures, mods.parameters, scores.device)
        self.seen = tile.full | (tile.live & mods.evaluator(scores.device, self.inputs)(mods.program.visible))

    def _evaluate(self, node: Node, args: list[Tensor]) -> Tensor:
        x = super()._evaluate(node, args)
        return torch.where(self.seen, x, x.detach()) if node.op in ("input", "load") and x.requires_grad else x


def _pulled_back(term: Term, step: Step, tensors: Sequence[Any]) -> list[Tensor]:
    assert step.seeded is not None
    inputs, seeds = _tracked(tensors, step.sources, len(step.seeded))
    results = term(inputs)
    return _gradients([results[place] for place in step.seeded], [inputs[place] for place in step.sources], seeds)


def _pushed_forward(term: Term, step: Step, tensors: Sequence[Any]) -> list[Tensor]:
    """Differentiates a gradient by its seeds. Forward mode itself could not be nested in the caller's."""
    inputs, tangents = _tracked(tensors, step.sources, len(step.sources))
    results = term(inputs)
    seeds = [torch.zeros_like(x, requires_grad=True) for x in results]
    return _gradients(_gradients(results, [inputs[place] for place in step.sources], seeds), seeds, tangents)


def _tracked(tensors: Sequence[Any], sources: Sequence[int], seeds: int) -> tuple[list[Any], Sequence[Tensor]]:
    """Splits off the seeds, and gives each source a node of its own in the graph."""
    inputs = list(tensors[: len(tensors) - seeds])
    for place in sources:
        x = inputs[place]
        inputs[place] = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
    return inputs, tensors[len(inputs) :]


def _gradients(results: Sequence[Tensor], sources: Sequence[Tensor], seeds: Sequence[Tensor]) -> list[Tensor]:
    pairs = [(x, seed) for x, seed in zip(results, seeds, strict=True) if x.requires_grad]
    if not pairs:
        return [torch.zeros_like(x) for x in sources]
    ends, grads = zip(*pairs, strict=True)
    return list(torch.autograd.grad(ends, sources, grads, create_graph=True, materialize_grads=True))
