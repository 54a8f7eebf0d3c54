"""The buffers to which GPU kernels add the gradients of captures, with atomics, in whatever order their blocks run.

Usually a buffer is float32, and the order shows in the last bits. Integer sums have no order, so for repeatable bits an
element is two int64s instead, `peak` and `sum`, and a kernel adds a float32 `x` like this:

    peak = max(peak, the bits of |x|)
    sum += round(x * 2 ** (FIXED_POINT - (peak >> 23)))

The kernel runs twice. The first run settles the peaks, so the second has one scale for each element, which keeps 30
bits below its largest term and leaves room for 2**32 terms.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

FIXED_POINT = 127 + 30
_NOT_FINITE = 255  # as a float32's exponent


def new_buffers(captures: Sequence[Tensor], is_repeatable: bool) -> list[Tensor]:
    if is_repeatable:
        return [x.new_zeros((*x.shape, 2), dtype=torch.int64) for x in captures]
    return [x.new_zeros(x.shape, dtype=torch.float32) for x in captures]


def summed(
    captures: Sequence[Tensor], is_repeatable: bool, launch: Callable[[list[Tensor]], Any]
) -> tuple[Tensor, ...]:
    """Returns the gradients that `launch(buffers)` adds up. For repeatable bits, its terms must repeat too."""
    buffers = new_buffers(captures, is_repeatable)
    if is_repeatable and buffers:
        launch(buffers)
        for pairs in buffers:
            pairs[..., 1].zero_()
    launch(buffers)
    totals = map(_as_floats, buffers) if is_repeatable else buffers
    return tuple([total.to(x.dtype) for total, x in zip(totals, captures, strict=True)])


def _as_floats(pairs: Tensor) -> Tensor:
    exponent = pairs[..., 0] >> 23
    unit = (exponent - FIXED_POINT + 1023 << 52).view(torch.float64)
    return (pairs[..., 1] * unit).masked_fill_(exponent == _NOT_FINITE, math.nan)
