"""Restates a mask in a kernel's tiles, on the device, and packs patch.cuh's `Masking`."""

import functools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ...compiler.render_c import pack_captures
from ...runtime import cuda, nvrtc
from ...sparsity import kept
from ...sparsity.tile_map import TileMap, ceil_div
from ..problem import Problem
from .config import BackwardConfig, Config
from .search import Variant
from .source import plan_source
from .stencils import stencil_shape, uses_stencils

_WARPS = 4
_LINE_BYTES = 16
_BITS_BYTES = 8  # of a stencil, for each consumer thread
_STENCILS = struct.Struct("q3i4x")
_NO_STENCILS = bytes(_STENCILS.size)
_STENCIL_BLOCKS = 4096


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


class Walker(NamedTuple):
    """A kernel that walks the tiles of a mask."""

    tiling: Tiling
    kernel: cuda.Kernel
    cut_stencils: cuda.Kernel | None

    @classmethod
    def load(cls, module: cuda.Module, name: str, variant: Variant, config: Config) -> "Walker":
        tiling = Tiling(config.tile_queries, config.tile_keys, lines_are_keys=isinstance(config, BackwardConfig))
        consumers = 256 if tiling.lines_are_keys else 2 * tiling.queries
        kernel = module.kernel(name, 128 + consumers, config.shared_bytes(variant.operands))
        has_stencils = uses_stencils(variant.program, config)
        return cls(tiling, kernel, module.kernel("cut_stencils", consumers) if has_stencils else None)


def masking_for(problem: Problem, walker: Walker, stream: cuda.Stream) -> Masking:
    (tiling, _, cut_stencils), tiles = walker, problem.tiles
    captures = pack_captures(problem.mods.captures, problem.mods.parameters)
    if tiles is None:
        lengths = problem.query.shape[2], problem.key.shape[2]
        return Masking(struct.pack("16x2i16x16x2i", *lengths, *tiling.grid(*lengths)) + _NO_STENCILS + captures, ())
    plan = _cached_plan(tiles, tiling, stream)
    plain = Masking(plan.argument + _NO_STENCILS + captures, plan.buffers)
    if cut_stencils is None:
        return plain

    (lines, tiles_per_line), stencil_bytes = tiling.grid(*tiles.lengths), _BITS_BYTES * cut_stencils.threads
    batch, heads, capacity = stencil_shape(problem, tiling.queries, lines * tiles_per_line, stencil_bytes)
    if not capacity:
        return plain
    stencils = problem.query.new_empty(batch * heads * capacity * stencil_bytes, dtype=torch.uint8)
    argument = plan.argument + _STENCILS.pack(stencils.data_ptr(), *_steps(batch, heads), capacity) + captures
    blocks_per_line = min(tiles_per_line, ceil_div(_STENCIL_BLOCKS, batch * heads * lines))
    blocks = batch * heads * lines * blocks_per_line
    cut_stencils.launch(stream, blocks, argument, struct.pack("2i", heads, blocks_per_line))
    return Masking(argument, (*plan.buffers, stencils))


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
