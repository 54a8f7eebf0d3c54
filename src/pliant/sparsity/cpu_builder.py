"""Makes planes on a CPU, in C++."""

import functools
import math
from pathlib import Path

import torch
from torch import Tensor

from ..compiler.dense import DenseMod
from ..compiler.ir.program import Program
from ..compiler.passes.block_bounds import block_bounds
from ..compiler.render.c import HOST_HEADERS, pack_captures, render_constants
from ..runtime import host, threads
from ..runtime.files import read_files
from ..runtime.structs import Declarations, Layout
from . import torch_builder
from .mask_header import render_mask
from .summaries import Geometry, summarise
from .tile_map import WORD, empty_planes


def build_planes(mask: DenseMod, geometry: Geometry) -> Tensor:
    if not host.has_compiler():  # attention gives the one warning for both
        return torch_builder.build_planes(mask, geometry)
    mods, planes = mask.mods, empty_planes(geometry.slices, geometry.grid, geometry.device)
    saw_poison = planes.new_zeros((), dtype=torch.bool)
    q_size, kv_size = geometry.block_size
    word_size = min(WORD * kv_size, geometry.lengths[1])
    levels = geometry, geometry._replace(block_size=(q_size, word_size))
    summaries = [summarise(block_bounds(mods.program), mods, level) for level in levels]

    job = geometry.members() | {
        "planes": planes.data_ptr(),
        "saw_poison": saw_poison.data_ptr(),
        "word_size": word_size,
    }
    job["captures"], job["word_captures"] = (pack_captures(mods.captures + x, mods.parameters) for x in summaries)
    worker, layout = _builder(mods.program)
    threads.run(worker, math.prod(planes.shape[:3]), layout.pack(job), torch.get_num_threads())
    return torch_builder.build_planes(mask, geometry) if saw_poison else planes  # which raises, and names the cause


@functools.lru_cache(maxsize=1024)
def _builder(program: Program) -> tuple[int, Layout]:
    files = read_files(*HOST_HEADERS, threads.QUEUE_HEADER, Path(__file__).with_name("build.cpp"))
    files |= {"mask.h": render_mask(program) + render_constants({"CAN_FAIL": program.can_fail})}
    (worker,) = host.load(host.Source("build.cpp", files, fuses=False), "build")
    return worker, Declarations(files).members_of("Job", skipped=1)
