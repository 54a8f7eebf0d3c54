"""Lays out each pass's `Job`, and runs it."""

import math
import struct

import torch
from torch import Tensor

from ...compiler.graph import Axis
from ...compiler.render_c import pack_captures
from ...runtime import threads
from ..problem import Gradients, Outputs, Problem, Upstream, empty_in_order_of, score_type
from ..sinks import expected_gradients, gradient_of_sinks
from . import sources
from .plan import PITCH, Plan, Shape, backward_plan, forward_plan, padded, useful_threads

_COPIES_BUDGET = 2**30  # bytes for the threads' copies of the captures' gradients; past it, fewer threads work


def forward(problem: Problem) -> Outputs:
    query, shape, real = problem.query, _shape(problem), score_type(problem.query.dtype)
    team = useful_threads(shape, torch.get_num_threads())
    plan = forward_plan(shape, team)
    bands = shape.batch * shape.kv_heads * plan.bands

    out, lse = empty_in_order_of(query, shape.value_width), query.new_empty(query.shape[:3], dtype=real)
    max_scores = torch.empty_like(lse) if problem.wants_max else None
    states = bands * plan.parts * plan.strips_per_band
    partials = lse.new_empty(states, 2 + padded(shape.value_width), PITCH) if plan.parts > 1 else None
    arguments = (
        _pack_problem(problem, shape, plan)
        + _words(*_tensor(out), *map(_address, (lse, max_scores, problem.sinks, partials)))
        + pack_captures(problem.mods.captures, problem.mods.parameters)
    )
    attend, merge = sources.forward_pass(query.dtype)
    threads.run(attend, bands * plan.parts, arguments, team)
    if plan.parts > 1:
        threads.run(merge, bands, arguments, team)
    return Outputs(out, lse, max_scores)


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    shape, captures = _shape(problem), [problem.mods.captures[slot] for slot in upstream.trained]
    derivative = sources.derivative(problem.mods.program, upstream.trained)
    shares_keys = problem.key.shape[0] < shape.batch
    batch_span, head_span = _spans(shape, shares_keys, derivative.trained)
    units = shape.batch // batch_span * shape.kv_heads // head_span
    team = useful_threads(shape, torch.get_num_threads())
    plan, rounds = backward_plan(shape, units, team)
    splits = plan.parts // rounds
    tasks, capture_sums = _capture_sums(captures, derivative.trained, units * plan.parts, team)

    grads = torch.empty_like(problem.query), torch.empty_like(problem.key), torch.empty_like(problem.value)
    lse, grad_lse = (x if x is None else x.contiguous() for x in (upstream.lse, upstream.grad_lse))
    sums = _lasting_sums(problem, shape, plan, splits)
    arguments = (
        _pack_problem(problem, shape, plan)
        + _words(*(word for x in (upstream.out, upstream.grad_out, *grads) for word in _tensor(x)))
        + _words(*map(_address, (lse, grad_lse, *sums)), derivative.function, derivative.scatters)
        + _words(rounds, shares_keys, batch_span, head_span)
        + pack_captures(problem.mods.captures, problem.mods.parameters)
        + _words(*(word for x in capture_sums for word in (x.data_ptr(), x.stride(0) if len(x) > 1 else 0)))
    )
    differentiate, merge = sources.backward_pass(problem.query.dtype)
    for number in range(rounds):
        threads.run(differentiate, tasks, _words(number) + arguments, team)
    if splits > 1:
        threads.run(merge, shape.batch * shape.kv_heads * plan.strips, _words(rounds) + arguments, team)
    totals = (x.sum(0) if len(x) > 1 else x[0] for x in capture_sums)
    gradients = Gradients(*grads, tuple(x.to(like.dtype) for x, like in zip(totals, captures, strict=True)))
    if problem.sinks is None or not upstream.trains_sinks:
        return gradients
    return gradients._replace(sinks=gradient_of_sinks(problem.sinks, upstream.lse, expected_gradients(upstream)))


def _spans(shape: Shape, shares_keys: bool, trained: tuple[sources.Trained, ...]) -> tuple[int, int]:
    """How many batch entries and key heads make a unit: those that add to one gradient must take turns."""
    apart = Axis.HEAD if shares_keys else Axis.BATCH | Axis.HEAD
    for capture in trained:
        if capture.is_matrix:
            apart &= capture.own_axes
    return 1 if Axis.BATCH in apart else shape.batch, 1 if Axis.HEAD in apart else shape.kv_heads


def _capture_sums(
    captures: list[Tensor], trained: tuple[sources.Trained, ...], pieces: int, team: int
) -> tuple[int, list[Tensor]]:
    """The number of tasks, and zeros `[copies, *shape]` for each capture."""
    pairs = list(zip(captures, trained, strict=True))
    size = sum(capture.numel() * how.dtype.itemsize for capture, how in pairs if not how.is_matrix)
    tasks = min(pieces, team, math.ceil(_COPIES_BUDGET / size)) if size else pieces
    return tasks, [x.new_zeros((1 if how.is_matrix else tasks, *x.shape), dtype=how.dtype) for x, how in pairs]


def _lasting_sums(problem: Problem, shape: Shape, plan: Plan, splits: int) -> list[Tensor | None]:
    """Room for the three gradients. With one part a task finishes its heads, in room of its own for one at a time."""
    if plan.parts == 1:
        return [None] * 3
    by_query = shape.batch, shape.kv_heads, plan.strips, splits, padded(shape.width), PITCH
    by_key = [(*x.shape[:3], padded(x.shape[3])) for x in (problem.key, problem.value)]
    return [problem.query.new_empty(size, dtype=score_type(problem.query.dtype)) for size in (by_query, *by_key)]


def _shape(problem: Problem) -> Shape:
    batch, heads, q_len, width = problem.query.shape
    _, kv_heads, kv_len, value_width = problem.value.shape
    return Shape(batch, kv_heads, heads // kv_heads, q_len, kv_len, width, value_width)


def _pack_problem(problem: Problem, shape: Shape, plan: Plan) -> bytes:
    program, tiles = problem.mods.program, problem.tiles
    if tiles is None:
        mask = [0, 0, 0, 0, shape.q_len, shape.kv_len, 0]
    else:
        address, *steps = _tensor(tiles.planes)[:4]
        mask = [address, *(step // 2 for step in steps), *tiles.block_size, sources.mask_function(program)]
    tensors = *_tensor(problem.query), *_tensor(problem.key), *_tensor(problem.value)
    score = sources.score_function(program, 2**-64 < problem.scale < 2**64)
    seeds, *rate = problem.dropout or (None, 0, 1.0)
    return struct.pack("22qd15qd", *tensors, *shape, problem.scale, *mask, score, *plan, _address(seeds), *rate)


def _tensor(x: Tensor) -> tuple[int, ...]:
    """A `struct Tensor`, whose first two dimensions broadcast."""
    (batch, heads, *_), (batch_step, head_step, *steps) = x.shape, x.stride()
    return x.data_ptr(), batch_step if batch > 1 else 0, head_step if heads > 1 else 0, *steps


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def _words(*values: int) -> bytes:
    return struct.pack(f"{len(values)}q", *values)
