"""Tensors as the copy engine needs them."""

import functools
import struct

import torch
from torch import Tensor

from ...runtime import cuda


@functools.lru_cache(maxsize=1024)
def _has_aligned_rows(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    return strides[3] == 1 and all(
        size == 1 or stride % 8 == 0 for size, stride in zip(shape[:3], strides, strict=False)
    )


def addressable(x: Tensor) -> Tensor:
    """`x`, if its rows are contiguous and start on 16 bytes, or else a copy. Any other strides will do, zero too."""
    is_fine = not x.data_ptr() % 16 and _has_aligned_rows(x.shape, x.stride())
    return x if is_fine else x.clone(memory_format=torch.contiguous_format)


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
