"""Tensors as the copy engine needs them."""

import functools
import struct

import torch
from torch import Tensor

from ...runtime import cuda
from ..problem import Dropout


@functools.lru_cache(maxsize=1024)
def _has_aligned_rows(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    return strides[3] == 1 and all(
        size == 1 or stride % 8 == 0 for size, stride in zip(shape[:3], strides, strict=False)
    )


def is_addressable(x: Tensor) -> bool:
    """Whether its rows are contiguous and start on 16 bytes. Any other strides will do, zero too."""
    return not x.data_ptr() % 16 and _has_aligned_rows(x.shape, x.stride())


def addressable(x: Tensor) -> Tensor:
    return x if is_addressable(x) else x.clone(memory_format=torch.contiguous_format)


def writable(x: Tensor) -> Tensor:
    """`x`, or a stand-in to be `copied_back`."""
    return x if x.stride(3) == 1 else torch.empty_like(x, memory_format=torch.contiguous_format)


def copied_back(x: Tensor, written: Tensor) -> Tensor:
    return x if written is x else x.copy_(written)


def box_of(x: Tensor, rows: int) -> tuple[torch.Size, tuple[int, ...], int]:
    """All of a tensor map but the address."""
    return x.shape, x.stride(), rows


def tensor_map(x: Tensor, rows: int) -> bytes:
    return cuda.tensor_map(x.data_ptr(), *box_of(x, rows))


def pointer_to(x: Tensor | None) -> bytes:
    return struct.pack("q", 0 if x is None else x.data_ptr())


def dropout_argument(dropout: Dropout | None) -> bytes:
    """dropout.cuh's `Dropout`."""
    return bytes(16) if dropout is None else struct.pack("qIf", dropout.seeds.data_ptr(), *dropout[1:])


def rows_argument(x: Tensor) -> bytes:
    """statistics.cuh's `Rows`."""
    batch_stride, head_stride, row_stride, _ = x.stride()
    return struct.pack("5q", x.data_ptr(), batch_stride // 8, head_stride // 8, row_stride // 8, x.shape[3] // 8)
