"""Chooses what builds a mask's planes."""

import importlib

from torch import Tensor

from ..compiler.dense import DenseMod
from ..errors import ToolchainError, debugging, warn_once
from ..runtime.cuda import is_nvidia
from . import cuda_kernels, torch_builder
from .summaries import Geometry
from .tile_map import empty_planes

_BUILDERS = {"cpu": "cpu_builder", "cuda": "triton_builder", "xpu": "triton_builder"}  # imported when needed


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
