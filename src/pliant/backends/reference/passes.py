"""The passes for compiled mods. Derivatives rebuild each tile's weights from lse, and so take linear memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...compiler.ir.evaluator import Evaluator
from ...compiler.ir.program import Program
from ...compiler.passes.derivative import Scatter, differentiate
from ..sinks import deltas, gradient_of_sinks
from ..spec import Gradients, Inputs, Outputs, Spec, Tangents, Upstream, coarse_lse
from .index_grid import grid_for
from .softmax import Modify, attend, dropped, hide, weigh, weights_of
from .tile_grid import Tile, TileGrid


def modified(evaluate: Evaluator, program: Program, tile: Tile) -> Tensor:
    return hide(evaluate(program.score), evaluate(program.visible), evaluate(program.poisoned), tile)


def _modifier(spec: Spec, inputs: Inputs) -> Modify:
    mods = spec.mods(inputs)
    return lambda scores, tile: modified(mods.evaluator(spec.device, tile.inputs(scores)), mods.program, tile)


def forward(spec: Spec, inputs: Inputs) -> Outputs:
    return attend(spec.settings, inputs, _modifier(spec, inputs))


def weights(spec: Spec, inputs: Inputs, lse: Tensor) -> Tensor:
    return weigh(spec.settings, inputs, _modifier(spec, inputs), lse)


class _Rebuilt(NamedTuple):
    """A tile of the forward pass."""

    tile: Tile
    key: Tensor
    value: Tensor
    evaluate: Evaluator
    seen: Tensor  # elsewhere a mod's derivative may be anything, NaN too
    weights: Tensor


def _rebuilt(spec: Spec, grid: TileGrid, rows: slice, inputs: Inputs, lse: Tensor) -> Iterator[_Rebuilt]:
    mods, lse = spec.mods(inputs), lse[:, :, rows, None]
    shift = lse.masked_fill(lse < -coarse_lse(grid.dtype), math.inf) if spec.settings.softmax else None
    for tile in grid.tiles_of(rows):
        key, value = grid.take(inputs.key, tile), grid.take(inputs.value, tile)
        raw = grid.product(inputs.query[:, :, rows], key.mT) * inputs.scale
        evaluate = mods.evaluator(grid.device, tile.inputs(raw))
        scores = modified(evaluate, mods.program, tile).expand_as(raw)
        yield _Rebuilt(tile, key, value, evaluate, ~scores.isneginf(), weights_of(scores, shift))


def forward_mode(spec: Spec, inputs: Inputs, tangents: Tangents) -> tuple[Tensor, Tensor]:
    grid, of_out, of_lse = grid_for(spec.settings, inputs), spec.out.empty(inputs.query), torch.zeros_like(tangents.lse)
    with torch.autocast(grid.device.type, enabled=False):
        for rows in grid.rows():
            out = tangents.out[:, :, rows].to(grid.dtype)
            total = torch.zeros_like(out)
            for at in _rebuilt(spec, grid, rows, inputs, tangents.lse):
                moved = _tangent_of_scores(spec, grid, rows, inputs, tangents, at)
                if spec.settings.softmax:
                    moved = moved * at.weights
                    of_lse[:, :, rows] += moved.sum(-1)
                total += grid.product(dropped(moved, inputs, at.tile), at.value)
                if tangents.value is not None:
                    total += grid.product(dropped(at.weights, inputs, at.tile), grid.take(tangents.value, at.tile))
            of_out[:, :, rows] = total - out * of_lse[:, :, rows, None]
    return of_out, of_lse


def _tangent_of_scores(spec: Spec, grid: TileGrid, rows: slice, x: Inputs, tangents: Tangents, at: _Rebuilt) -> Tensor:
    assert spec.tangents is not None
    raw = torch.zeros_like(at.weights)
    if tangents.query is not None:
        raw += grid.product(tangents.query[:, :, rows], at.key.mT)
    if tangents.key is not None:
        raw += grid.product(x.query[:, :, rows], grid.take(tangents.key, at.tile).mT)
    at.evaluate.inputs["grad"] = raw * x.scale
    return torch.where(at.seen, at.evaluate(spec.tangents.score), 0)


def backward(spec: Spec, inputs: Inputs, upstream: Upstream) -> Gradients:
    sums = _Sums(spec, inputs, upstream)
    with torch.autocast(inputs.query.device.type, enabled=False):
        for rows in sums.grid.rows():
            sums.add_rows(rows)
    grad_query, grad_key, grad_value = (total.to(inputs.query.dtype) for total in (sums.query, sums.key, sums.value))
    captures = tuple(total.to(inputs.trace.captures[slot].dtype) for slot, total in sums.captures.items())
    return Gradients(grad_query, grad_key, grad_value, captures, sums.sinks)


class _Sums:
    """The gradients, as they grow tile by tile."""

    def __init__(self, spec: Spec, inputs: Inputs, upstream: Upstream) -> None:
        assert spec.trained is not None
        self.spec, self.inputs, self.upstream, self.grid = spec, inputs, upstream, grid_for(spec.settings, inputs)
        self.derivative = differentiate(spec.program.score, spec.trained.slots)
        self.query, self.key, self.value = (torch.zeros_like(x, dtype=self.grid.dtype) for x in inputs[:3])
        zeros_for = lambda x: x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, self.grid.dtype))
        self.captures = {slot: zeros_for(inputs.trace.captures[slot]) for slot in spec.trained.slots}
        self.sinks = self.query.new_zeros(self.grid.heads) if spec.trained.sinks else None

    def add_rows(self, rows: slice) -> None:
        upstream, delta = self.upstream, deltas(self.upstream, rows)
        if self.sinks is not None:
            self.sinks += gradient_of_sinks(self.inputs.sinks, upstream.lse[:, :, rows], delta)
        for at in _rebuilt(self.spec, self.grid, rows, self.inputs, upstream.lse):
            self._add_tile(rows, at, upstream.grad_out[:, :, rows], delta[..., None])

    def _add_tile(self, rows: slice, at: _Rebuilt, grad_out: Tensor, delta: Tensor) -> None:
        inputs, grid, (tile, key, value, evaluate, seen, weights) = self.inputs, self.grid, at
        grad = dropped(grid.product(grad_out, value.mT), inputs, tile)
        evaluate.inputs["grad"] = grad = weights * (grad - delta) if self.spec.settings.softmax else grad
        grad_raw = torch.where(seen, evaluate(self.derivative.score) * inputs.scale, 0)

        self.query[:, :, rows] += grid.product(grad_raw, key)
        grid.add_to_keys(self.key, tile, grad_raw, inputs.query[:, :, rows])
        grid.add_to_keys(self.value, tile, dropped(weights, inputs, tile), grad_out)
        for scatter in self.derivative.scatters:
            self._scatter(scatter, evaluate, torch.where(seen, evaluate(scatter.amount), 0))

    def _scatter(self, scatter: Scatter, evaluate: Evaluator, amounts: Tensor) -> None:
        total = self.captures[scatter.slot]
        offsets = amounts.new_zeros((), dtype=torch.int64)
        for index, stride in zip(scatter.load.args, total.stride(), strict=True):
            offsets = offsets + evaluate(index).long() * stride
        total.view(-1).index_add_(0, offsets.flatten(), amounts.sum_to_size(offsets.shape).flatten().to(total.dtype))
