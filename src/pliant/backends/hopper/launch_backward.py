"""Launches the three backward kernels."""

import functools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime import cuda
from ...sparsity.tile_map import ceil_div
from ..problem import Gradients, Problem, Upstream
from .config import BackwardConfig, backward_configs, uses_stencils
from .masking import Tiling, masking_for
from .schedule import schedule_for
from .search import Pass, Variant, kernels_for
from .source import backward_source
from .tensors import addressable, copied_back, rows_argument, tensor_map, writable

_L2_SHARE = 0.35  # for a section's queries, output gradients and sums
_MIN_WAVES = 4  # of work items, below which heads that share keys are not taken together


class _Kernels(NamedTuple):
    tiling: Tiling
    prepare: cuda.Kernel
    backward: cuda.Kernel
    finish: cuda.Kernel
    cut_stencils: cuda.Kernel | None


@functools.lru_cache(maxsize=1024)
def _load(variant: Variant, config: BackwardConfig) -> _Kernels:
    program, operands, trained, _ = variant
    module = cuda.Module(backward_source(program, operands, config, trained))
    return _Kernels(
        Tiling(config.tile_queries, config.tile_keys, lines_are_keys=True),
        module.kernel("prepare", 256),
        module.kernel("backward", 384, config.shared_bytes(operands)),
        module.kernel("finish", 512),
        module.kernel("cut_stencils", 256) if uses_stencils(program) else None,
    )


_PASS = Pass(backward_configs, backward_source, _load)


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    upstream = upstream._replace(out=addressable(upstream.out), grad_out=addressable(upstream.grad_out))
    with cuda.Stream(problem.query.device) as stream:
        launch = functools.partial(_launch, problem, upstream, stream)
        return launch(kernels_for(_PASS, problem, upstream.trained, launch))


def _launch(problem: Problem, upstream: Upstream, stream: cuda.Stream, kernels: _Kernels) -> Gradients:
    tiles = _QueryTiles(problem, kernels.tiling.queries)
    tiles.prepare(kernels.prepare, upstream, stream)
    captures = [problem.mods.captures[slot] for slot in upstream.trained]
    capture_sums = [x.new_zeros(x.shape, dtype=torch.float32) for x in captures]
    grad_key, grad_value = _walk_keys(problem, upstream.grad_out, kernels, tiles, capture_sums, stream)
    grad_query = tiles.finish(kernels.finish, problem.query, stream)
    grad_captures = tuple(total.to(x.dtype) for total, x in zip(capture_sums, captures, strict=True))
    return Gradients(grad_query, grad_key, grad_value, grad_captures)


class _QueryTiles:
    """The buffers of query_sums.cuh."""

    def __init__(self, problem: Problem, tile_queries: int) -> None:
        batch, heads, q_len, width = problem.query.shape
        per_head, sum_floats = ceil_div(q_len, tile_queries), 64 * 128 * ceil_div(width, 128)
        self.count, self.bytes_per_head = batch * heads * per_head, per_head * sum_floats * 4
        self.buffer = problem.query.new_empty(self.count * (sum_floats + 2 * tile_queries), dtype=torch.float32)
        sums = self.buffer.data_ptr()
        statistics = sums + 4 * self.count * sum_floats
        self.argument = struct.pack("2q3if", statistics, sums, heads, q_len, per_head, problem.scale)

    def prepare(self, kernel: cuda.Kernel, upstream: Upstream, stream: cuda.Stream) -> None:
        statistics = [x if x is None else x.contiguous() for x in (upstream.lse, upstream.grad_lse)]
        pointers = struct.pack("2q", *(0 if x is None else x.data_ptr() for x in statistics))
        rows = rows_argument(upstream.out), rows_argument(upstream.grad_out)
        kernel.launch(stream, self.count, self.argument, *rows, pointers[:8], pointers[8:])

    def finish(self, kernel: cuda.Kernel, query: Tensor, stream: cuda.Stream) -> Tensor:
        grad_query = torch.empty_like(query)
        written = writable(grad_query)
        kernel.launch(stream, self.count, self.argument, rows_argument(written))
        return copied_back(grad_query, written)


def _walk_keys(
    problem: Problem,
    grad_out: Tensor,
    kernels: _Kernels,
    tiles: _QueryTiles,
    capture_sums: list[Tensor],
    stream: cuda.Stream,
) -> tuple[Tensor, Tensor]:
    query, key, value = addressable(problem.query), addressable(problem.key), addressable(problem.value)
    (batch, heads, q_len, _), (kv_batch, kv_heads, kv_len, _) = query.shape, key.shape
    tiling, card = kernels.tiling, cuda.card(stream.index)
    lines = tiling.grid(q_len, kv_len)[0]
    heads_per_item = _heads_per_item(problem, batch * heads * lines // (_MIN_WAVES * card.multiprocessors))
    parts = [_part_buffer(x, batch, heads // heads_per_item) for x in (problem.key, problem.value)]

    masking = masking_for(problem, tiling, kernels.cut_stencils, stream)
    cached_streams = int(_L2_SHARE * card.l2_bytes) // (2 * tiles.bytes_per_head * heads_per_item)
    schedule = schedule_for(batch, heads, heads_per_item, lines, cached_streams, stream)
    boxes = (query, tiling.queries), (key, tiling.keys), (value, tiling.keys), (grad_out, tiling.queries)
    maps = b"".join([tensor_map(*box) for box in (*boxes, (parts[0], 16), (parts[1], 16))])
    gradients = [total.data_ptr() for total in capture_sums] or [0]
    own = struct.pack(f"2i{len(gradients)}q", heads // kv_heads, kv_batch > 1, *gradients)
    kernels.backward.launch(stream, schedule.blocks, maps, schedule.argument + tiles.argument + own, masking.argument)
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
