"""Attention for Hopper GPUs: TMA, wgmma and warp specialisation, in CUDA C++ that NVRTC compiles at run time."""

import torch

from ...runtime import cuda
from ..aligned import on_aligned_rows
from ..spec import Choose, Listing, Plan, Spec
from .backward import Backward, compile_ahead
from .config import MAX_MOD_SIZE, MAX_WIDTH, HeadsConfig, ResidentBiasConfig, size_of
from .forward import Forward
from .search import backward_search, forward_search

NAME = "hopper"


def unsupported(spec: Spec) -> str | None:
    if not cuda.is_nvidia(spec.device) or cuda.card(spec.device.index).capability != (9, 0):
        return "it needs a Hopper GPU"
    if spec.variations:
        return f"it has no kernel for {spec.variations[0]}"
    if spec.dtype not in (torch.bfloat16, torch.float16):
        return f"it needs bfloat16 or float16, not {spec.dtype}"
    for width in spec.query.shape[3], spec.value.shape[3]:
        if width % 8 or width > MAX_WIDTH:
            return f"it needs head sizes that are multiples of 8 up to {MAX_WIDTH}, not {width}"
    if (size := size_of(spec.program)) > MAX_MOD_SIZE:
        return f"mods of {size} operations take too long to compile, and its limit is {MAX_MOD_SIZE}"
    return None


@on_aligned_rows
def plan(spec: Spec, choose: Choose) -> Plan:
    if spec.upstream is not None:
        return Backward(spec, choose)
    if spec.trained is not None:
        compile_ahead(spec)
    return Forward(spec, choose)


def describe(spec: Spec) -> str:
    config = (forward_search if spec.upstream is None else backward_search)(spec).candidates()[0]
    tiles = f"tiles of {config.tile_queries} queries by {config.tile_keys} keys"
    if isinstance(config, ResidentBiasConfig):
        return f"{tiles}, with the bias kept in shared memory"
    return f"{tiles}, in blocks that own whole heads" if isinstance(config, HeadsConfig) else tiles


def listing(spec: Spec) -> Listing:
    return Listing(forward_search(spec).likeliest_source().files["mods.h"], ".cuh")
