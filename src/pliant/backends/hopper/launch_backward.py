"""Launches the backward kernels."""

import functools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime import cuda
from ...sparsity.tile_map import ceil_div
from .. import capture_sums
from ..problem import Gradients, Problem, Upstream
from .config import BackwardConfig, backward_configs
from .launch_queries import QUERY_PASS, query_gradient
from .masking import Walker, masking_for
from .schedule import schedule_for, ticket_for
from .search import Pass, Variant, compile_ahead, kernels_for, variant_of
from .source import backward_source
from .statistics import Statistics
from .tensors import addressable, copied_back, dropout_argument, pointer_to, rows_argument, tensor_map, writable

_L2_SHARE = 0.35  # for a section's queries, output gradients and sums
_MIN_WAVES = 4  # of work items, below which heads that share keys are not taken together


class _Kernels(NamedTuple):
    prepare: cuda.Kernel
    walker: Walker
    finish: cuda.Kernel | None  # unless dQ has a kernel of its own
    sum_width: int  # the floats in a row of query_sums.cuh's sums


@functools.lru_cache(maxsize=1024)
def _load(variant: Variant, config: BackwardConfig) -> _Kernels:
    program, operands, trained, _ = variant
    module = cuda.Module(backward_source(program, operands, config, trained))
    sum_width = 64 if config.tile_queries == 128 else 128 * ceil_div(operands.qk_width, 128)
    finish = module.kernel("finish", 4 * min(sum_width, 128)) if operands.sums_queries else None
    return _Kernels(module.kernel("prepare", 256), Walker.load(module, "backward", variant, config), finish, sum_width)


BACKWARD_PASS = Pass(backward_configs, backward_source, _load)


def expect_backward(problem: Problem) -> None:
    """If a backward pass may follow, its kernels compile beside those of the forward pass."""
    trained = tuple([slot for slot, capture in enumerate(problem.mods.captures) if capture.requires_grad])
    if trained or any(x.requires_grad for x in problem[:3]):
        variant = _variant(problem, trained)
        compile_ahead(BACKWARD_PASS, variant)
        if not variant.operands.sums_queries:
            compile_ahead(QUERY_PASS, variant._replace(extra=None))


def _variant(problem: Problem, trained: tuple[int, ...]) -> Variant:
    return variant_of(problem, trained, sums_queries=not torch.are_deterministic_algorithms_enabled())


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    upstream = upstream._replace(out=addressable(upstream.out), grad_out=addressable(upstream.grad_out))
    with cuda.Stream(problem.query.device) as stream:
        launch = functools.partial(_launch, problem, upstream, stream)
        return launch(kernels_for(BACKWARD_PASS, _variant(problem, upstream.trained), problem, launch))


def _launch(problem: Problem, upstream: Upstream, stream: cuda.Stream, kernels: _Kernels) -> Gradients:
    statistics, is_repeatable = Statistics(problem), kernels.finish is None
    sums = None if is_repeatable else statistics.buffer.new_empty((statistics.rows, kernels.sum_width))
    grad_sinks = statistics.prepare(kernels.prepare, problem, upstream, sums, stream)
    walk = functools.partial(_walk_keys, problem, upstream.grad_out, kernels, statistics, sums, stream)
    captures = [problem.mods.captures[slot] for slot in upstream.trained]
    (grad_key, grad_value), grad_captures = capture_sums.summed(captures, is_repeatable, walk)

    grad_query = torch.empty_like(problem.query)
    written = writable(grad_query)
    if kernels.finish is None:
        query_gradient(problem, upstream.grad_out, statistics, written, stream)
    else:
        kernels.finish.launch(stream, statistics.groups, statistics.argument, rows_argument(written), pointer_to(sums))
    return Gradients(copied_back(grad_query, written), grad_key, grad_value, grad_captures, grad_sinks)


def _walk_keys(
    problem: Problem,
    grad_out: Tensor,
    kernels: _Kernels,
    statistics: Statistics,
    sums: Tensor | None,
    stream: cuda.Stream,
    capture_totals: list[Tensor],
) -> tuple[Tensor, Tensor]:
    query, key, value = addressable(problem.query), addressable(problem.key), addressable(problem.value)
    (batch, heads, q_len, _), (kv_batch, kv_heads, kv_len, _) = query.shape, key.shape
    tiling, card = kernels.walker.tiling, cuda.card(stream.index)
    lines = tiling.grid(q_len, kv_len)[0]
    heads_per_item = _heads_per_item(problem, batch * heads * lines // (_MIN_WAVES * card.multiprocessors))
    parts = [_part_buffer(x, batch, heads // heads_per_item) for x in (problem.key, problem.value)]

    row_bytes = (4 if sums is None else 8) * kernels.sum_width
    cached_streams = int(_L2_SHARE * card.l2_bytes) // (q_len * row_bytes * heads_per_item)
    schedule = schedule_for(batch, heads, heads_per_item, lines, cached_streams, card)
    masking, ticket = masking_for(problem, kernels.walker, stream), ticket_for(stream)
    boxes = (query, tiling.queries), (key, tiling.keys), (value, tiling.keys), (grad_out, tiling.queries)
    maps = b"".join([tensor_map(*box) for box in (*boxes, (parts[0], 16), (parts[1], 16))])
    fields = [struct.pack("q", ticket.address), schedule.sizes, statistics.argument, dropout_argument(problem.dropout)]
    fields += struct.pack("2i", heads // kv_heads, kv_batch > 1), pointer_to(sums)
    fields += [pointer_to(total) for total in capture_totals] or [pointer_to(None)]
    kernels.walker.kernel.launch(stream, schedule.blocks, maps, b"".join(fields), masking.argument)
    return _sum_of_parts(parts[0], problem.key), _sum_of_parts(parts[1], problem.value)


def _heads_per_item(problem: Problem, most: int) -> int:
    """Heads that share their keys and their blocks can share an item, and sum dK and dV in its registers."""
    if problem.tiles is not None and problem.tiles.planes.shape[1] > 1:
        return 1
    group = problem.query.shape[1] // problem.key.shape[1]
    return next(heads for heads in range(max(min(group, most), 1), 0, -1) if group % heads == 0)


def _part_buffer(x: Tensor, batch: int, streams: int) -> Tensor:
    """Room for each stream's part of the gradient of `x`: the gradient itself, if no two streams share keys."""
    return (
        writable(torch.empty_like(x))
        if x.shape[:2] == (batch, streams)
        else x.new_empty((batch, streams, *x.shape[2:]))
    )


def _sum_of_parts(parts: Tensor, x: Tensor) -> Tensor:
    if parts.shape == x.shape:
        return parts if x.stride(3) == 1 else torch.empty_like(x).copy_(parts)
    grouped = parts.view(-1, x.shape[0], x.shape[1], parts.shape[1] // x.shape[1], *x.shape[2:])
    return torch.sum(grouped, (0, 3), out=torch.empty_like(x))
