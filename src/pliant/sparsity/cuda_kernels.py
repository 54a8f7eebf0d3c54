"""Makes planes and entries on an NVIDIA GPU, with no synchronisation."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler.binding import Mods
from ..compiler.ir.graph import Axis
from ..compiler.ir.program import Program
from ..compiler.passes.block_bounds import block_bounds
from ..compiler.render.c import CUDA_HEADERS, pack_captures
from ..runtime import cuda
from ..runtime.files import read_files
from ..runtime.nvrtc import Source
from ..runtime.structs import within, words
from .mask_header import render_mask, render_terms
from .summaries import Geometry
from .tile_map import Pair, TileMap, ceil_div, empty_planes

LONGEST_RUN = 4096  # as in blank_repeats.cu
_WARPS, _BLANKING_WARPS = 4, 16
_LISTS = "partial_counts", "partial_indices", "full_counts", "full_indices"


def _source(name: str, generated: dict[str, str], architecture: str) -> Source:
    return Source(name, read_files(*CUDA_HEADERS, Path(__file__).with_name(name)) | generated, architecture)


def build_source(program: Program, architecture: str) -> Source:
    return _source("build.cu", {"mask.h": render_mask(program), "terms.h": render_terms(program)}, architecture)


def fixed_source(name: str, architecture: str) -> Source:
    """Returns the source of `pack`, `retile` or `blank_repeats`, which know no mod."""
    return _source(f"{name}.cu", {}, architecture)


@functools.lru_cache(maxsize=1024)
def _build_kernels(program: Program, device: torch.device) -> tuple[cuda.Kernel, cuda.Kernel]:
    module = cuda.Module(build_source(program, cuda.architecture(device.index)), device)
    return module.kernel("summarise", 32 * _WARPS), module.kernel("build", 32 * _WARPS)


@functools.cache
def _fixed_kernel(name: str, device: torch.device, warps: int = _WARPS) -> cuda.Kernel:
    return cuda.Module(fixed_source(name, cuda.architecture(device.index)), device).kernel(name, 32 * warps)


class _Summary(NamedTuple):
    """A term's minima or maxima: a capture that lies in a buffer with all the others, and has no tensor of its own."""

    offset: int  # in bytes
    sizes_and_strides: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def _summaries(program: Program, slices: Pair, grid: Pair) -> tuple[tuple[_Summary, ...], int]:
    """Returns each summary, and the size of their buffer in bytes."""
    summaries, size = [], 0
    for term in block_bounds(program).terms:
        by_batch, by_head, blocks = Axis.BATCH in term.reads, Axis.HEAD in term.reads, grid[Axis.KEY in term.reads]
        per_entry = blocks * (slices[1] if by_head else 1)
        for _ in range(2):
            summaries.append(_Summary(size, (*slices, blocks, per_entry * by_batch, blocks * by_head, 1)))
            size += 8 * ceil_div(term.dtype.itemsize * per_entry * (slices[0] if by_batch else 1), 8)
    return tuple(summaries), size


def build_planes(mods: Mods, geometry: Geometry) -> Tensor:
    (slices, _, _, device), grid = geometry, geometry.grid
    summarise, build = _build_kernels(mods.program, device)
    planes, count = empty_planes(slices, grid, device), slices[0] * slices[1]
    summaries, size = _summaries(mods.program, slices, grid)
    buffer = torch.empty(size, dtype=torch.uint8, device=device) if size else planes
    start = buffer.data_ptr()
    others = [word for offset, rest in summaries for word in (start + offset, *rest)]
    values = within("g", planes=planes.data_ptr(), slices=count, **geometry.members())
    values["captures"] = pack_captures(mods.captures, mods.parameters, others)
    with cuda.Stream(device) as stream:
        if summaries:
            summarise.launch(stream, ceil_div(count * sum(grid), _WARPS), values)
        build.launch(stream, ceil_div(count * grid[0] * planes.shape[3], _WARPS), values)
    return planes


def pack_lists(lists: Sequence[tuple[Tensor, Tensor]], grid: Pair) -> Tensor:
    """Returns the planes of block lists.

    `lists` is the partial list and perhaps the full one, as (counts, indices) with the grid's rows.
    """
    tensors = [x if x.dtype in (torch.int32, torch.int64) else x.long() for blocks in lists for x in blocks]
    batch, heads = (max(x.shape[d] for x in tensors) for d in (0, 1))
    planes, rows = empty_planes((batch, heads), grid, tensors[0].device), batch * heads * grid[0]
    if planes.numel():
        sizes = {"heads": heads, "rows": grid[0], "columns": grid[1], "words": planes.shape[3], "lists": len(lists)}
        values = within("p", planes=planes.data_ptr(), rows_in_all=rows, **sizes)
        for name, x in zip(_LISTS, (*tensors[:2], *tensors[-2:]), strict=True):
            strides = words([stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)])
            values |= within(
                name, data=x.data_ptr(), is_wide=x.dtype == torch.int64, width=x.shape[-1], strides=strides
            )
        with cuda.Stream(planes.device) as stream:
            _fixed_kernel("pack", planes.device).launch(stream, ceil_div(rows, _WARPS), values)
    return planes


def retile(given: TileMap, of_mod: TileMap, is_whole_mod: bool, tokens: Tensor | None) -> TileMap:
    """Returns the `given` mask in the blocks of `of_mod`. retile.cu describes the arguments."""
    device = given.planes.device
    made = TileMap(empty_planes(given.slices, of_mod.grid, device), of_mod.lengths, of_mod.block_size)
    pointers = {"of_mod": of_mod.planes.data_ptr(), "tokens": 0 if tokens is None else tokens.data_ptr()}
    values = within(
        "r", **pointers, columns=made.grid[1], mod_slices=math.prod(of_mod.slices), is_whole_mod=is_whole_mod
    )
    for name, tiles in ("given", given), ("made", made):
        (rows, row_words), (q_size, kv_size) = tiles.planes.shape[2:4], tiles.block_size
        values |= within(name, data=tiles.planes.data_ptr(), rows=rows, words=row_words, q_size=q_size, kv_size=kv_size)
    with cuda.Stream(device) as stream:
        _fixed_kernel("retile", device).launch(stream, made.planes.shape[:3].numel(), values)
    return made


def blank_repeats(entries: Tensor) -> Tensor:
    """Works in place, on contiguous lists of at most `LONGEST_RUN` entries."""
    total, count, device = entries.numel(), entries.shape[-1], entries.device
    run = LONGEST_RUN // count * count
    values = within("lists", entries=entries.data_ptr(), total=total, count=count, run=run)
    with cuda.Stream(device) as stream:
        _fixed_kernel("blank_repeats", device, _BLANKING_WARPS).launch(stream, ceil_div(total, run), values)
    return entries
