"""Brings tensors into the one form that the kernels read and write: rows that are dense, and aligned to 16 bytes."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.triton_launcher import ALIGNMENT
from .kernels.forward import Results
from .kernels.rows import View
from .tilings import LONGEST_SIDE


def padded_width(tensor: Tensor) -> int:
    width = tensor.shape[3]
    return width + -width % (ALIGNMENT // tensor.itemsize)


@functools.lru_cache(maxsize=1024)
def _steps(shape: torch.Size, strides: tuple[int, ...], itemsize: int) -> tuple[int, ...] | None:
    """The strides of a `View`, if there can be one. A dimension of size one broadcasts."""
    steps = [stride * itemsize if size > 1 else 0 for size, stride in zip(shape[:3], strides, strict=False)]
    if strides[3] != 1 or any(step % ALIGNMENT for step in (*steps, shape[3] * itemsize)):
        return None
    return tuple(step // ALIGNMENT for step in steps)


def in_place(tensor: Tensor) -> View | None:
    steps = _steps(tensor.shape, tensor.stride(), tensor.itemsize)
    return None if steps is None or tensor.data_ptr() % ALIGNMENT else View(tensor, *steps)


def _padded(tensor: Tensor) -> Tensor:
    return tensor.new_zeros((*tensor.shape[:3], padded_width(tensor)))


def readable(tensor: Tensor) -> View:
    """Of the tensor itself if it can be, and otherwise of a copy."""
    if view := in_place(tensor):
        return view
    copy = _padded(tensor)
    copy[..., : tensor.shape[3]] = tensor
    return readable(copy)


def writable(result: Tensor) -> View:
    """Of the tensor itself if it can be, and otherwise of a stand-in, for `deliver`."""
    return in_place(result) or writable(_padded(result))


def deliver(written: View, result: Tensor) -> Tensor:
    return result if written.data is result else result.copy_(written.data[..., : result.shape[3]])


def new_results(out: View, shape: tuple[int, ...], wants_max: bool, sinks: Tensor | None, splits: int = 1) -> Results:
    """The lse stands in for absent sinks, and for unwanted maxima. As those, it serves a merge as well."""
    lse = torch.empty(shape, dtype=torch.float32, device=out.data.device)
    max_scores = torch.empty_like(lse) if wants_max else lse
    return Results(
        out, lse, max_scores, int(wants_max), lse if sinks is None else sinks, int(sinks is not None), splits
    )


def any_is_wide(views: Sequence[View], length: int, itemsize: int) -> bool:
    """Whether an offset within one head may need 64 bits."""
    return max([view.row for view in views]) * (ALIGNMENT // itemsize) * (length + LONGEST_SIDE) >= 2**31
