"""Attention for Hopper GPUs: TMA, wgmma and warp specialisation, in CUDA C++ that NVRTC compiles at run time."""

import torch

from ...runtime import cuda
from ..problem import Problem
from .config import MAX_MOD_SIZE, MAX_WIDTH, size_of
from .launch_backward import backward
from .launch_forward import listing, plan_forward

__all__ = ["NAME", "backward", "listing", "plan_forward", "unsupported"]

NAME = "hopper"


def unsupported(problem: Problem) -> str | None:
    query = problem.query
    if not cuda.is_nvidia(query.device) or cuda.card(query.device.index).capability != (9, 0):
        return "it needs a Hopper GPU"
    if query.dtype not in (torch.bfloat16, torch.float16):
        return f"it needs bfloat16 or float16, not {query.dtype}"
    for width in query.shape[3], problem.value.shape[3]:
        if width % 8 or width > MAX_WIDTH:
            return f"it needs head sizes that are multiples of 8 up to {MAX_WIDTH}, not {width}"
    if (size := size_of(problem.mods.program)) > MAX_MOD_SIZE:
        return f"mods of {size} operations take too long to compile, and its limit is {MAX_MOD_SIZE}"
    return None
