"""Makes planes on an NVIDIA GPU, with no synchronisation."""

import functools
import math
import struct
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..compiler.block_bounds import block_bounds
from ..compiler.program import Mods, Program
from ..compiler.render_c import CUDA_HEADERS, pack_captures
from ..runtime import cuda
from ..runtime.files import read_files
from ..runtime.nvrtc import Source
from .mask_header import render_mask
from .summaries import Geometry, summarise
from .tile_map import Pair, ceil_div, empty_planes

_WARPS = 4


def _source(name: str, generated: dict[str, str], architecture: str) -> Source:
    return Source(name, read_files(*CUDA_HEADERS, Path(__file__).with_name(name)) | generated, architecture)


def build_source(program: Program, architecture: str) -> Source:
    return _source("build.cu", {"mask.h": render_mask(program)}, architecture)


def pack_source(architecture: str) -> Source:
    return _source("pack.cu", {}, architecture)


@functools.lru_cache(maxsize=1024)
def _build_kernel(program: Program, index: int) -> cuda.Kernel:
    return cuda.Module(build_source(program, cuda.architecture(index))).kernel("build", 32 * _WARPS)


@functools.cache
def _pack_kernel(index: int) -> cuda.Kernel:
    return cuda.Module(pack_source(cuda.architecture(index))).kernel("pack", 32 * _WARPS)


def build_planes(mods: Mods, geometry: Geometry) -> Tensor:
    planes = empty_planes(geometry.slices, geometry.grid, geometry.device)
    captures = mods.captures + summarise(block_bounds(mods.program), mods, geometry)
    words = planes.numel() // 2
    sizes = geometry.slices[1], *geometry.grid, planes.shape[3], *geometry.lengths, *geometry.block_size
    with cuda.Stream(geometry.device) as stream:
        _build_kernel(mods.program, stream.index).launch(
            stream,
            ceil_div(words, _WARPS),
            struct.pack("2q8i", planes.data_ptr(), words, *sizes),
            pack_captures(captures, mods.parameters),
        )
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
