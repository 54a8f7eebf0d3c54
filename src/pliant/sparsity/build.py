"""Chooses what builds a mask's planes."""

import importlib

from torch import Tensor

from ..compiler.dense import DenseMod
from ..compiler.ir.graph import Axis
from ..compiler.ir.program import Extents
from ..errors import ToolchainError, debugging, warn_once
from ..runtime.cuda import is_nvidia
from . import cuda_kernels, torch_builder
from .summaries import Geometry
from .tile_map import Pair, clipped, empty_planes

_BUILDERS = {"cpu": "cpu_builder", "cuda": "triton_builder", "xpu": "triton_builder"}  # imported when needed


def planes_of(mask: DenseMod, extents: Extents, block_size: Pair) -> Tensor:
    """Returns flat planes, with a batch size and heads of 1 where the mod does not read them."""
    reads, (batch, heads, q_len, kv_len) = mask.reads(), extents
    slices = batch if Axis.BATCH in reads else 1, heads if Axis.HEAD in reads else 1
    sizes = clipped(block_size, (q_len + 1, kv_len + 1))
    return build_planes(mask, Geometry(slices, (q_len, kv_len), sizes, mask.device)).flatten(2)


def build_planes(mask: DenseMod, geometry: Geometry) -> Tensor:
    device = geometry.device
    if 0 in geometry.extents:
        return empty_planes(geometry.slices, geometry.grid, device)
    if mask.trace is not None and not (mask.mods.program.can_fail and debugging()):
        try:
            if is_nvidia(device):
                return cuda_kernels.build_planes(mask.mods, geometry)
            if device.type in _BUILDERS:
                return importlib.import_module(f"{__package__}.{_BUILDERS[device.type]}").build_planes(mask, geometry)
        except ToolchainError as error:
            warn_once(f"masks are built by slow PyTorch operations, because {error}")
    return torch_builder.build_planes(mask, geometry)
