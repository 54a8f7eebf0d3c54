"""`TensorSpec`: what a plan may know of a tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..torch_internals import check_has_memory

ALIGNMENT = 16  # bytes, which a GPU loads at once


def dimension_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Returns the dimensions, outermost first. The strides of an expanded tensor say nothing, so it is contiguous."""
    dimensions = list(range(len(shape)))
    if any(stride == 0 and size != 1 for size, stride in zip(shape, strides, strict=True)):
        return dimensions
    return sorted(dimensions, key=strides.__getitem__, reverse=True)


def empty_in_order_of(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns a dense tensor with the dimension order of `like`. Sizes may be symbolic."""
    return torch.empty_permuted(shape, dimension_order(like.shape, like.stride()), dtype=like.dtype, device=like.device)


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_aligned: bool = True  # whether its address is a multiple of ALIGNMENT

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, with 0 for each dimension of size 1, which then broadcasts."""
        return tuple([stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)])

    def dense(self, width: int | None = None) -> "TensorSpec":
        """Returns the layout of a new tensor in this dimension order, perhaps with another last size."""
        shape = self.shape if width is None else (*self.shape[:-1], width)
        return _in_order(shape, dimension_order(self.shape, self.strides))

    def empty(self, like: Tensor) -> Tensor:
        """Allocates a tensor of this layout, with the dtype and the device of `like`."""
        return like.new_empty_strided(self.shape, self.strides)


def contiguous(*shape: int) -> TensorSpec:
    return _in_order(shape, range(len(shape)))


def _in_order(shape: tuple[int, ...], order: Sequence[int]) -> TensorSpec:
    strides, size = [0] * len(shape), 1
    for dimension in reversed(order):
        strides[dimension], size = size, size * max(shape[dimension], 1)
    return TensorSpec(tuple(shape), tuple(strides))


def layout_of(x: Tensor) -> tuple[Any, ...]:
    """Returns the fields of its `TensorSpec`."""
    address = x.data_ptr()
    if address < 2**40:  # a tensor whose storage has been freed has its offset as its address
        check_has_memory(x)
    return x.shape, x.stride(), not address % ALIGNMENT
