"""Makes planes with Triton, on any GPU, with no synchronisation."""

import functools

from torch import Tensor

from ..compiler.dense import DenseMod
from ..compiler.ir.program import Program
from ..compiler.passes.block_bounds import SPANS, block_bounds
from ..compiler.render.triton import POSITION, pack_captures, render_function, render_module, rounds_every_step
from ..errors import ToolchainError
from .summaries import Geometry, layouts_with_summaries, summarise
from .tile_map import empty_planes

try:
    from ..runtime.triton_launcher import Functions, Options, gpu_of
    from .triton_kernel import Grid, build
except ImportError as error:
    raise ToolchainError(f"Triton cannot be imported ({error})") from error


@functools.lru_cache(maxsize=1024)
def _rendered(program: Program) -> tuple[Functions, Options]:
    """Returns the mask and its block bounds, over the program's captures followed by the summaries."""
    bounds, layouts = block_bounds(program), layouts_with_summaries(program)
    sources = [
        render_function("visible", POSITION, program.visible, layouts),
        render_function("poisoned", POSITION, program.poisoned, layouts),
        render_function("ever", (*POSITION, *SPANS), bounds.ever, layouts),
        render_function("always", (*POSITION, *SPANS), bounds.always, layouts),
    ]
    may_fuse = not rounds_every_step(program.visible, program.poisoned)
    return Functions(render_module(sources)), Options(num_warps=1, enable_fp_fusion=may_fuse)


def build_planes(mask: DenseMod, geometry: Geometry) -> Tensor:
    mods, planes = mask.mods, empty_planes(geometry.slices, geometry.grid, geometry.device)
    functions, options = _rendered(mods.program)
    captures = pack_captures(mods.captures + summarise(block_bounds(mods.program), mods, geometry), mods.parameters)
    grid = Grid(geometry.slices[1], *geometry.grid, planes.shape[3], *geometry.lengths, *geometry.block_size)
    gpu_of(geometry.device).run(build, planes.numel() // 2, (planes, grid, captures, functions), mods.program, options)
    return planes
