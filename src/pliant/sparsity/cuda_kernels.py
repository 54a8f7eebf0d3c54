"""Makes planes on an NVIDIA GPU, with no synchronisation."""

import functools
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler.block_bounds import block_bounds
from ..compiler.graph import Axis
from ..compiler.program import Mods, Program
from ..compiler.render_c import CUDA_HEADERS, pack_captures
from ..runtime import cuda
from ..runtime.files import read_files
from ..runtime.nvrtc import Source
from .mask_header import render_mask, render_terms
from .summaries import Geometry
from .tile_map import Pair, ceil_div, empty_planes

_WARPS = 4


def _source(name: str, generated: dict[str, str], architecture: str) -> Source:
    return Source(name, read_files(*CUDA_HEADERS, Path(__file__).with_name(name)) | generated, architecture)


def build_source(program: Program, architecture: str) -> Source:
    return _source("build.cu", {"mask.h": render_mask(program), "terms.h": render_terms(program)}, architecture)


def pack_source(architecture: str) -> Source:
    return _source("pack.cu", {}, architecture)


@functools.lru_cache(maxsize=1024)
def _build_kernels(program: Program, index: int) -> tuple[cuda.Kernel, cuda.Kernel]:
    module = cuda.Module(build_source(program, cuda.architecture(index)))
    return module.kernel("summarise", 32 * _WARPS), module.kernel("build", 32 * _WARPS)


@functools.cache
def _pack_kernel(index: int) -> cuda.Kernel:
    return cuda.Module(pack_source(cuda.architecture(index))).kernel("pack", 32 * _WARPS)


class _Summary(NamedTuple):
    """A term's minima or maxima: a capture that lies in a buffer with all the others, and has no tensor of its own."""

    offset: int  # in bytes
    sizes_and_strides: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def _summaries(program: Program, slices: Pair, grid: Pair) -> tuple[tuple[_Summary, ...], int]:
    """Each summary, and the size of their buffer in bytes."""
    summaries, size = [], 0
    for term in block_bounds(program).terms:
        by_batch, by_head, blocks = Axis.BATCH in term.reads, Axis.HEAD in term.reads, grid[Axis.KEY in term.reads]
        per_entry = blocks * (slices[1] if by_head else 1)
        for _ in range(2):
            summaries.append(_Summary(size, (*slices, blocks, per_entry * by_batch, blocks * by_head, 1)))
            size += 8 * ceil_div(term.dtype.itemsize * per_entry * (slices[0] if by_batch else 1), 8)
    return tuple(summaries), size


def build_planes(mods: Mods, geometry: Geometry) -> Tensor:
    (slices, lengths, block_size, device), grid = geometry, geometry.grid
    planes, count = empty_planes(slices, grid, device), slices[0] * slices[1]
    words = planes.shape[3]
    sizes = struct.pack("2q8i", planes.data_ptr(), count, slices[1], *grid, words, *lengths, *block_size)
    summaries, size = _summaries(mods.program, slices, grid)
    buffer = torch.empty(size, dtype=torch.uint8, device=device) if size else planes
    start = buffer.data_ptr()
    others = [word for offset, rest in summaries for word in (start + offset, *rest)]
    captures = pack_captures(mods.captures, mods.parameters, others)
    with cuda.Stream(device) as stream:
        summarise, build = _build_kernels(mods.program, stream.index)
        if summaries:
            summarise.launch(stream, ceil_div(count * sum(grid), _WARPS), sizes, captures)
        build.launch(stream, ceil_div(count * grid[0] * words, _WARPS), sizes, captures)
    return planes


def pack_lists(lists: Sequence[tuple[Tensor, Tensor]], grid: Pair) -> Tensor:
    """`lists` is the partial list and perhaps the full one, as (counts, indices) with the grid's rows."""
    tensors = [x if x.dtype in (torch.int32, torch.int64) else x.long() for blocks in lists for x in blocks]
    batch, heads = (max(x.shape[d] for x in tensors) for d in (0, 1))
    planes = empty_planes((batch, heads), grid, tensors[0].device)
    if planes.numel():
        rows = math.prod(planes.shape[:3])
        packing = struct.pack("7q", planes.data_ptr(), rows, heads, *grid, planes.shape[3], len(lists))
        with cuda.Stream(planes.device) as stream:
            _pack_kernel(stream.index).launch(
                stream, ceil_div(rows, _WARPS), packing, _list_argument(*tensors[:2]), _list_argument(*tensors[-2:])
            )
    return planes


def _list_argument(counts: Tensor, indices: Tensor) -> bytes:
    fields: list[int] = []
    for x in counts, indices:
        strides = [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]
        fields += (x.data_ptr(), x.dtype == torch.int64, *[*strides, 0][:4])
    return struct.pack("13q", *fields, indices.shape[3])
