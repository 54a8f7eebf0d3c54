"""Attention in Triton, for NVIDIA, AMD and Intel GPUs."""

import functools
import importlib
from typing import Any

import torch

from ...errors import ToolchainError
from ..problem import SHORT_QUERY, Forward, Gradients, Listing, Problem, Upstream

NAME = "triton"

_DEVICE_TYPES = ("cuda", "xpu")  # ROCm's devices are called cuda too
_DTYPES = torch.bfloat16, torch.float16, torch.float32
_MAX_WIDTH = 576


def unsupported(problem: Problem) -> str | None:
    query = problem.query
    widths = query.shape[3], problem.value.shape[3]
    if query.device.type not in _DEVICE_TYPES:
        return f"it needs a GPU, and the tensors are on {query.device}"
    if query.dtype not in _DTYPES:
        return f"it runs bfloat16, float16 and float32, and not {query.dtype}"
    if max(widths) > _MAX_WIDTH:
        return f"its head sizes end at {_MAX_WIDTH}, and these are {widths}"
    return None


def is_decoding(problem: Problem) -> bool:
    """Whether the queries are too few to fill the card, or a tile, by themselves."""
    return problem.query.shape[2] <= SHORT_QUERY


@functools.cache
def passes() -> Any:
    """Importing Triton takes a third of a second, which a call that runs elsewhere need not pay."""
    try:
        return importlib.import_module(f"{__name__}.launches")
    except ImportError as error:
        raise ToolchainError(f"Triton cannot be imported ({error}); install a GPU build of PyTorch") from error


def plan_forward(problem: Problem) -> Forward:
    return passes().plan_decoding(problem) if is_decoding(problem) else passes().forward


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    return passes().backward(problem, upstream)


def listing(problem: Problem) -> Listing:
    return passes().listing(problem)
