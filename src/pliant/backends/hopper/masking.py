"""Restates a mask in a kernel's tiles, on the device, and packs patch.cuh's `Masking`."""

import functools
import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ...compiler.graph import Axis
from ...compiler.render_c import pack_captures
from ...runtime import cuda, nvrtc
from ...sparsity import kept
from ...sparsity.tile_map import TileMap, ceil_div
from ..problem import Problem
from .config import stencil_budget
from .source import plan_source

_WARPS = 4
_LINE_BYTES = 16
_BITS_BYTES = 8
_STENCILS = struct.Struct("q3i4x")
_NO_STENCILS = bytes(_STENCILS.size)
_STENCIL_MIN_SHARERS = 3
_STENCIL_BLOCKS = 4096
_MAX_STENCILS = 2**24  # of a slice: as far as plan.cu numbers them


class Tiling(NamedTuple):
    queries: int
    keys: int
    lines_are_keys: bool

    def grid(self, q_len: int, kv_len: int) -> tuple[int, int]:
        """Lines, and tiles in a line."""
        q_tiles, kv_tiles = ceil_div(q_len, self.queries), ceil_div(kv_len, self.keys)
        return (kv_tiles, q_tiles) if self.lines_are_keys else (q_tiles, kv_tiles)


class Masking(NamedTuple):
    argument: bytes
    buffers: tuple[Tensor | None, ...]  # what `argument` points into, to be held until the launch


def masking_for(problem: Problem, tiling: Tiling, cut_stencils: cuda.Kernel | None, stream: cuda.Stream) -> Masking:
    captures, tiles = pack_captures(problem.mods.captures, problem.mods.parameters), problem.tiles
    if tiles is None:
        lengths = problem.query.shape[2], problem.key.shape[2]
        return Masking(struct.pack("16x2i16x16x2i", *lengths, *tiling.grid(*lengths)) + _NO_STENCILS + captures, ())
    plan = _cached_plan(tiles, tiling, stream)
    stencil_bytes = _BITS_BYTES * cut_stencils.threads if cut_stencils else 0  # it has the consumers' threads
    batch, heads, capacity = _stencil_shape(problem, tiles, tiling, stencil_bytes) if cut_stencils else (0, 0, 0)
    if cut_stencils is None or not capacity:
        return Masking(plan.argument + _NO_STENCILS + captures, plan.buffers)

    stencils = problem.query.new_empty(batch * heads * capacity * stencil_bytes, dtype=torch.uint8)
    argument = plan.argument + _STENCILS.pack(stencils.data_ptr(), *_steps(batch, heads), capacity) + captures
    lines, tiles_per_line = tiling.grid(*tiles.lengths)
    blocks_per_line = min(tiles_per_line, ceil_div(_STENCIL_BLOCKS, batch * heads * lines))
    blocks = batch * heads * lines * blocks_per_line
    cut_stencils.launch(stream, blocks, argument, struct.pack("2i", heads, blocks_per_line))
    return Masking(argument, (*plan.buffers, stencils))


def _stencil_shape(problem: Problem, tiles: TileMap, tiling: Tiling, stencil_bytes: int) -> tuple[int, int, int]:
    """The batch entries and heads whose visibility differs, and the stencils that each has room for, if any pay."""
    (batch, heads, *_), program = problem.query.shape, problem.mods.program
    budget, all_tiles = stencil_budget(program, tiling.queries), math.prod(tiling.grid(*tiles.lengths))
    own_batch = batch if Axis.BATCH in program.visible.reads else tiles.planes.shape[0]
    own_heads = heads if Axis.HEAD in program.visible.reads else tiles.planes.shape[1]
    is_shared = batch * heads >= _STENCIL_MIN_SHARERS * own_batch * own_heads
    if budget is None or not is_shared or batch * heads * all_tiles < budget.min_tiles:
        return 0, 0, 0
    room = int(budget.memory * problem.query.nbytes) // (own_batch * own_heads * stencil_bytes)
    return own_batch, own_heads, min(all_tiles, room, _MAX_STENCILS)


def _steps(batch: int, heads: int) -> tuple[int, int]:
    return heads if batch > 1 else 0, int(heads > 1)


def _cached_plan(tiles: TileMap, tiling: Tiling, stream: cuda.Stream) -> Masking:
    derived, key = kept.derived(tiles, stream.handle, stream.is_capturing), (tiling, stream.handle)
    return derived.get(key) or derived.setdefault(key, _make_plan(tiles, tiling, stream))


@functools.cache
def expect_plans() -> None:
    nvrtc.compile_ahead(plan_source())


@functools.cache
def _plan_kernels(index: int) -> tuple[cuda.Kernel, cuda.Kernel]:
    module = cuda.Module(plan_source())
    return module.kernel("classify", 32 * _WARPS), module.kernel("rank", 32 * _WARPS)


def _make_plan(tiles: TileMap, tiling: Tiling, stream: cuda.Stream) -> Masking:
    """plan.cuh's `Blocks` and `Plan`."""
    batch, heads, rows, words, _ = tiles.planes.shape
    lines, tiles_per_line = tiling.grid(*tiles.lengths)
    all_lines = batch * heads * lines
    buffer = tiles.planes.new_empty(all_lines * (2 * _LINE_BYTES + 8 * ceil_div(tiles_per_line, 32)), dtype=torch.uint8)
    order, unordered, kinds = (buffer.data_ptr() + part * all_lines * _LINE_BYTES for part in range(3))
    geometry = *_steps(batch, heads), *tiles.lengths, *tiles.block_size, rows, words
    blocks = struct.pack("q8i", tiles.planes.data_ptr(), *geometry)
    plan = struct.pack("2q2i", kinds, order, lines, tiles_per_line)
    task = struct.pack("2q3i4x", unordered, all_lines, *tiling)
    classify, rank = _plan_kernels(stream.index)
    classify.launch(stream, ceil_div(all_lines, _WARPS), blocks, plan, task)
    rank.launch(stream, ceil_div(all_lines, _WARPS), plan, task)
    return Masking(blocks + plan, (buffer,))
