"""The forward and backward passes for compiled mods."""

import math

import torch
from torch import Tensor

from ...compiler.derivative import Scatter, differentiate
from ...compiler.program import Program
from ...compiler.render_torch import Evaluator
from ..problem import Gradients, Outputs, Problem, Upstream
from ..sinks import expected_gradients, gradient_of_sinks
from .dropout import factors
from .softmax import Weighing, attend, hide
from .tiling import Tile, Tiling


def _modified(evaluate: Evaluator, program: Program, tile: Tile) -> Tensor:
    return hide(evaluate(program.score), evaluate(program.visible), evaluate(program.poisoned), tile)


def forward(problem: Problem) -> Outputs:
    tiling, mods = Tiling(problem.query, problem.key, problem.tiles), problem.mods

    def modify(scores: Tensor, tile: Tile) -> Tensor:
        return _modified(mods.evaluator(tiling.device, tile.inputs(scores)), mods.program, tile)

    outputs = attend(tiling, *problem[:3], Weighing(problem.scale, modify, problem.dropout, problem.sinks))
    return outputs if problem.wants_max else outputs._replace(max_scores=None)


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    sums = _Sums(problem, upstream)
    with torch.autocast(problem.query.device.type, enabled=False):
        for rows in sums.tiling.rows():
            sums.add_rows(rows)
    grad_query, grad_key, grad_value = (total.to(problem.query.dtype) for total in (sums.query, sums.key, sums.value))
    captures = tuple(total.to(problem.mods.captures[slot].dtype) for slot, total in sums.captures.items())
    return Gradients(grad_query, grad_key, grad_value, captures, sums.sinks)


class _Sums:
    """The gradients, as they grow tile by tile."""

    def __init__(self, problem: Problem, upstream: Upstream) -> None:
        self.problem, self.upstream = problem, upstream
        self.tiling = Tiling(problem.query, problem.key, problem.tiles)
        self.derivative = differentiate(problem.mods.program.score, upstream.trained)
        self.query, self.key, self.value = (torch.zeros_like(x, dtype=self.tiling.dtype) for x in problem[:3])
        captures = problem.mods.captures
        self.captures = {
            slot: self.query.new_zeros(
                captures[slot].shape, dtype=torch.promote_types(captures[slot].dtype, self.query.dtype)
            )
            for slot in upstream.trained
        }
        self.sinks = self.query.new_zeros(self.tiling.heads) if upstream.trains_sinks else None

    def add_rows(self, rows: slice) -> None:
        upstream, dtype = self.upstream, self.tiling.dtype
        grad_out, lse = upstream.grad_out[:, :, rows].to(dtype), upstream.lse[:, :, rows, None]
        expected = expected_gradients(upstream, rows)
        if self.sinks is not None and self.problem.sinks is not None:
            self.sinks += gradient_of_sinks(self.problem.sinks, lse[..., 0], expected)
        for tile in self.tiling.tiles_of(rows):
            self._add_tile(rows, tile, grad_out, lse.masked_fill(lse.isneginf(), math.inf), expected[..., None])

    def _add_tile(self, rows: slice, tile: Tile, grad_out: Tensor, lse: Tensor, expected: Tensor) -> None:
        problem, tiling = self.problem, self.tiling
        query, key, value = problem.query[:, :, rows], problem.key[:, :, tile.keys], problem.value[:, :, tile.keys]
        evaluate = problem.mods.evaluator(tiling.device, tile.inputs(tiling.product(query, key.mT) * problem.scale))
        scores = _modified(evaluate, problem.mods.program, tile)
        seen = ~scores.isneginf()  # elsewhere a mod's derivative may be anything, NaN too
        weights = torch.where(seen, (scores - lse).exp(), 0)
        kept, grad_weights = weights, tiling.product(grad_out, value.mT)
        if problem.dropout is not None:
            factor = factors(problem.dropout, tile, tiling.dtype)
            kept, grad_weights = weights * factor, grad_weights * factor
        evaluate.inputs["grad"] = grad = weights * (grad_weights - expected)
        grad_raw = torch.where(seen, evaluate(self.derivative.score) * problem.scale, 0).expand_as(grad)

        self.query[:, :, rows] += tiling.product(grad_raw, key)
        self.key[:, :, tile.keys] += (tiling.grouped(grad_raw).mT @ tiling.grouped(query)).sum_to_size(key.shape)
        by_value = tiling.grouped(kept.expand_as(grad)).mT @ tiling.grouped(grad_out)
        self.value[:, :, tile.keys] += by_value.sum_to_size(value.shape)
        for scatter in self.derivative.scatters:
            self._scatter(scatter, evaluate, torch.where(seen, evaluate(scatter.amount), 0).expand_as(grad))

    def _scatter(self, scatter: Scatter, evaluate: Evaluator, amounts: Tensor) -> None:
        total = self.captures[scatter.slot]
        offsets = amounts.new_zeros((), dtype=torch.int64)
        for index, stride in zip(scatter.load.args, total.stride(), strict=True):
            offsets = offsets + evaluate(index).long() * stride
        total.view(-1).index_add_(0, offsets.flatten(), amounts.sum_to_size(offsets.shape).flatten().to(total.dtype))
