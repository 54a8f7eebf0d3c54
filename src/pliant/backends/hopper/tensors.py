"""Tensors as the copy engine needs them."""

import struct

import torch
from torch import Tensor

from ...runtime import cuda


def is_addressable(x: Tensor) -> bool:
    """Whether rows are contiguous and start on 16 bytes. Any other strides will do, zero too."""
    (batch, heads, length, _), (batch_stride, head_stride, row_stride, step) = x.shape, x.stride()
    strides = (batch > 1 and batch_stride) | (heads > 1 and head_stride) | (length > 1 and row_stride)
    return step == 1 and not strides % 8 and not x.data_ptr() % 16


def addressable(x: Tensor) -> Tensor:
    return x if is_addressable(x) else x.clone(memory_format=torch.contiguous_format)


def writable(x: Tensor) -> Tensor:
    """`x`, or a stand-in to be `copied_back`."""
    return x if x.stride(3) == 1 else torch.empty_like(x, memory_format=torch.contiguous_format)


def copied_back(x: Tensor, written: Tensor) -> Tensor:
    return x if written is x else x.copy_(written)


def tensor_map(x: Tensor, rows: int) -> bytes:
    return cuda.tensor_map(x.data_ptr(), x.shape, x.stride(), rows)


def rows_argument(x: Tensor) -> bytes:
    """query_sums.cuh's `Rows`."""
    batch_stride, head_stride, row_stride, _ = x.stride()
    return struct.pack("5q", x.data_ptr(), batch_stride // 8, head_stride // 8, row_stride // 8, x.shape[3] // 8)
