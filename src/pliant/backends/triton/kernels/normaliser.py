"""From logits to weights and back, in a row whose lse is known. Without a softmax, a logit is its own weight."""

import math

import torch
import triton
import triton.language as tl

from ...spec import coarse_lse
from .sweep import Call

_LOG2E = tl.constexpr(math.log2(math.e))
_COARSE_LSE = tl.constexpr(coarse_lse(torch.float32))


@triton.jit
def where_shown(logits: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(logits == float("-inf"), 0.0, x)


@triton.jit
def shift_of(lse: tl.tensor) -> tl.tensor:
    """Returns the shift for `weights_of`, which is infinite in a row that has no derivatives."""
    margin = tl.where(lse > _COARSE_LSE, lse * 2.0**-21, 0.0)  # or it could let weights overflow
    return tl.where(lse < -_COARSE_LSE, float("inf"), (lse + margin) * _LOG2E)


@triton.jit
def weights_of(logits: tl.tensor, shift: tl.tensor, call: Call, static: tl.constexpr) -> tl.tensor:
    if static.softmax:
        return tl.exp2(logits * static.mods.factor(call.captures, call.scale) - shift)
    else:
        return where_shown(logits, logits)


@triton.jit
def through_weights(x: tl.tensor, logits: tl.tensor, weights: tl.tensor, static: tl.constexpr) -> tl.tensor:
    """Multiplies by each weight's derivative by its own score, with the row's lse held still."""
    return weights * x if static.softmax else where_shown(logits, x)


@triton.jit
def centred(grad_weights: tl.tensor, delta: tl.tensor, static: tl.constexpr) -> tl.tensor:
    return grad_weights - delta if static.softmax else grad_weights
