"""The gradient of the sinks, in plain PyTorch. A sink carries no value, so it needs no pass over the keys."""

import math

from torch import Tensor

from .problem import Upstream


def expected_gradients(upstream: Upstream, rows: slice = slice(None)) -> Tensor:
    """`[B, Hq, rows]`: the term that the softmax's derivative takes from the gradient of each weight in a row."""
    expected = (upstream.grad_out[:, :, rows].to(upstream.lse.dtype) * upstream.out[:, :, rows]).sum(-1)
    return expected if upstream.grad_lse is None else expected - upstream.grad_lse[:, :, rows]


def gradient_of_sinks(sinks: Tensor, lse: Tensor, expected: Tensor) -> Tensor:
    weights = (sinks[:, None] - lse.masked_fill(lse.isneginf(), math.inf)).exp()
    return -(weights * expected).sum((0, 2))
