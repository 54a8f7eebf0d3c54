"""Brings tensors into the one form that the kernels read and write: rows that are dense, and aligned to 16 bytes."""

import torch
from torch import Tensor

from ...runtime.triton_launcher import ALIGNMENT
from .kernels.rows import View
from .tilings import LONGEST_SIDE


def padded_width(tensor: Tensor) -> int:
    return tensor.shape[3] + -tensor.shape[3] % (ALIGNMENT // tensor.itemsize)


def is_usable(tensor: Tensor) -> bool:
    (batch, heads, length, width), strides = tensor.shape, tensor.stride()
    steps = width | strides[0] * (batch > 1) | strides[1] * (heads > 1) | strides[2] * (length > 1)
    return strides[3] == 1 and (steps * tensor.itemsize | tensor.data_ptr()) % ALIGNMENT == 0


def readable(tensor: Tensor) -> Tensor:
    """The tensor itself if it can be, and otherwise a copy that is padded with zeros."""
    if is_usable(tensor):
        return tensor
    copy = tensor.new_zeros((*tensor.shape[:3], padded_width(tensor)))
    copy[..., : tensor.shape[3]] = tensor
    return copy


def writable(result: Tensor) -> Tensor:
    """The tensor itself if it can be, and otherwise a stand-in, for `deliver`."""
    return result if is_usable(result) else result.new_empty((*result.shape[:3], padded_width(result)))


def deliver(written: Tensor, result: Tensor) -> Tensor:
    return result if written is result else result.copy_(written[..., : result.shape[3]])


def view_of(tensor: Tensor) -> View:
    """A batch of one broadcasts."""
    unit, (batch, head, row, _) = ALIGNMENT // tensor.itemsize, tensor.stride()
    return View(tensor, batch // unit if tensor.shape[0] > 1 else 0, head // unit, row // unit)


def any_is_wide(*tensors: Tensor) -> bool:
    """Whether an offset within one head may need 64 bits."""
    return any((x.shape[2] + LONGEST_SIDE) * x.stride(2) > torch.iinfo(torch.int32).max for x in tensors)
